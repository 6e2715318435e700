// What an instruction set provides: the arithmetic, without any choice of who computes what.
#pragma once

#include <string_view>

#include "formats.h"

namespace paceline {

inline constexpr int kMaxTileTokens = 8;
inline constexpr int kFewTokens = 5;  // the most in a tile, where a CPU is short of loads
inline constexpr int kMaxBatchTokens = 256;
inline constexpr int kCacheLine = 64;
// A Zen 3 core reads three long runs about a tenth faster than one, but short ones more slowly.
inline constexpr int kStreams = 3;

// Static, like all that the variants compile: see variant.cpp.
static constexpr int64_t divide_up(int64_t value, int64_t unit) {
    return (value + unit - 1) / unit;
}

// Weights to fetch during a tile, in kStreams runs side by side.
struct Prefetch {
    const char* start;
    size_t pace;        // bytes that each run moves on by, for each cache line of the panel
    size_t stream_gap;  // between the runs' starts, or zero to make them one
    bool bypasses_cache;
};

// One panel against a few tokens, or `batch_panels` against a batch, which ignores `prefetch`.
struct Tile {
    const char* panel;
    int64_t blocks;
    int tokens;
    const char* activations;  // [block][token]
    float* const* outputs;    // one row for each token
    int64_t first_row;
    int rows;
    Prefetch prefetch;
};

struct ProductKernel {
    ggml::Type type;
    size_t activation_bytes;  // of one token and block
    void (*quantize)(const float* values, int64_t count, char* activations, size_t block_stride);
    void (*multiply[kMaxTileTokens])(const Tile&);  // by number of tokens, less one
    void (*multiply_batch)(const Tile&);
};

// One head of one token.
struct Query {
    const float* values;
    const uint16_t* mask;  // null if it sees every column
    float* output;
    int64_t kv_head;
    float mask_slope;
    float sink;  // minus infinity if there is none
};

struct CacheView {
    ggml::Type type;
    const char* data;
    size_t cell_stride, head_stride;
    int head_size;
};

// Queries that read the same columns, ordered by KV head.
struct AttentionTask {
    const Query* queries;
    int query_count, head_queries;  // in all, and of each KV head
    CacheView keys, values;
    const int32_t* cells;  // the cell of each column, or null if column i is cell i
    int64_t columns;
    float scale;
    float soft_cap;     // zero if there is none
    bool fetches_near;  // into the first-level cache
};

struct Variant {
    int tile_tokens, batch_panels;
    const ProductKernel* (*product)(ggml::Type type);
    size_t (*attention_scratch)(const AttentionTask& task);
    void (*attend)(const AttentionTask& task, char* scratch);
    void (*normalize)(const float* values, int64_t count, float epsilon, float* output);
    // The machine's limits, for benchmarks. Results only keep the work from being optimised away.
    int32_t (*read_memory)(const char* data, size_t bytes, int streams, bool bypasses_cache);
    int32_t (*multiply_bytes)(int64_t multiply_adds);
};

// Null if this build or this CPU lacks the instruction set.
const Variant* find_variant(std::string_view name);

}  // namespace paceline
