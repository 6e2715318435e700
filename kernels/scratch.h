// The working memory of an attention task.
#pragma once

#include "common.h"

namespace paceline {
namespace {

inline int64_t chunks_of(int64_t count) { return divide_up(count, kLanes); }

// A block of columns, as all of a task's queries see it.
struct Outline {
    uint16_t wanted;  // a bit for each column that any of them may see
    bool is_open;     // all see all of it, and their masks add nothing
};

// Carves its parts out of one buffer. Columns are taken in blocks of sixteen.
struct Scratch {
    int64_t blocks, score_stride, key_width, value_width;
    size_t bytes = 0;
    float* queries;        // [query][key_width]
    float* scores;         // [query][block][lane], then the weights before they are normalised
    float* highest;        // [query][lane], of its scores
    uint16_t* in_any;      // [column], the bits that any mask has
    uint16_t* in_all;      // [column], and that all have
    Outline* outlines;     // [block]
    uint16_t* seen;        // [block][query], a bit for each column that counts
    double* inverse_sums;  // [query]
    double* sums;          // [query][value_width]
    float* keys;           // [chunk][quarter][4][lane], one block of one head
    double* values;        // [lane][value_width], one block of one head

    Scratch(const AttentionTask& task, char* buffer)
        : blocks(chunks_of(task.columns)),
          score_stride((blocks | 1) * kLanes),  // or all queries would share a few cache sets
          key_width(chunks_of(task.keys.head_size) * kLanes),
          value_width(chunks_of(task.values.head_size) * kLanes) {
        const auto carve = [&]<class T>(T*& part, int64_t count) {
            part = buffer ? reinterpret_cast<T*>(buffer + bytes) : nullptr;
            bytes += divide_up(count * sizeof(T), kCacheLine) * kCacheLine;
        };
        carve(queries, task.query_count * key_width);
        carve(scores, task.query_count * score_stride);
        carve(highest, task.query_count * kLanes);
        carve(in_any, blocks * kLanes);
        carve(in_all, blocks * kLanes);
        carve(outlines, blocks);
        carve(seen, task.query_count * blocks);
        carve(inverse_sums, task.query_count);
        carve(sums, task.query_count * value_width);
        carve(keys, kLanes * key_width);
        carve(values, kLanes * value_width);
    }
};

}  // namespace
}  // namespace paceline
