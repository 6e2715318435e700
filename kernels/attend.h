// Attention's arithmetic, with a result that does not depend on where a sequence's cells lie.
//
// A score depends only on its own query and cell, and the maximum over the cells that a query sees
// has no order. That leaves two sums:
//
// - Exponentials are rounded to whole multiples of 2^-26, and add up exactly.
// - Weighted values are added to a large double, whose last place is a fixed 2^-27. Each fused
//   multiply-add then adds its own term rounded to that grid, whatever came before it, unless the
//   term lies exactly between two grid points. None does: a weight is at most 1 and has its lowest
//   bit set, so it is an odd multiple of 2^-52 or less, and a cached value is an odd multiple of
//   2^22 or less, so that their product has a bit set below 2^-28.
#pragma once

#include <algorithm>

#include "common.h"

namespace paceline {
namespace {

constexpr float kMinusInfinity = -__builtin_inff();
constexpr float kWeightResolution = 0x1p26f;
constexpr double kGridAnchor = 0x1.8p25;  // far enough from both ends of its binade for any value
// In place of a weight of zero, whose lowest bit would make it subnormal and slow. It adds nothing.
constexpr float kNoWeight = 0x1p-64f;

inline int64_t chunks_of(int64_t count) { return divide_up(count, kLanes); }

// For x <= 0. Results too small to count as a weight are not accurate.
inline Floats exp(Floats x) {
    x = max(splat(-80.0f), x);
    const Ints exponent = round_to_ints(mul(x, splat(1.44269504f)));
    Floats rest = fma(to_floats(exponent), splat(-0.693359375f), x);
    rest = fma(to_floats(exponent), splat(2.12194440e-4f), rest);
    Floats series = splat(1.0f / 720);
    for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = fma(series, rest, splat(coefficient));
    }
    return mul(series, as_floats(shift_left<23>(add(exponent, splat(127)))));
}

inline Floats tanh(Floats x) {
    const Floats decay = exp(mul(abs(x), splat(-2.0f)));
    const Floats magnitude = div(add(splat(1.0f), negate(decay)), add(splat(1.0f), decay));
    return select(greater(splat(0.0f), x), negate(magnitude), magnitude);
}

inline Floats load_first_halves(const void* source, int64_t count) {
    if (count >= kLanes) return load_halves(source);
    uint16_t padded[kLanes] = {};
    std::memcpy(padded, source, count * sizeof(uint16_t));
    return load_halves(padded);
}

struct Q8Block {
    uint16_t scale;
    int8_t codes[32];
};

// Sixteen values of one head in one cell, or zeros beyond the head's size.
inline Floats load_chunk(const CacheView& cache, const char* row, int chunk) {
    if (cache.type == ggml::Type::F16) {
        return load_first_halves(row + chunk * sizeof(Halves), cache.head_size - chunk * kLanes);
    }
    const Q8Block& block = reinterpret_cast<const Q8Block*>(row)[chunk / 2];
    Halves scales;
    for (uint16_t& scale : scales) scale = block.scale;
    return mul(load_halves(scales), to_floats(load_bytes(block.codes + chunk % 2 * kLanes)));
}

template <class Body>
ALWAYS_INLINE inline void each_bit(uint32_t bits, Body body) {
    for (; bits; bits &= bits - 1) body(__builtin_ctz(bits));
}

// Carves a task's working memory out of one buffer. Columns are taken in blocks of sixteen.
struct Scratch {
    int64_t blocks, score_stride, key_width, value_width;
    size_t bytes = 0;
    float* queries;        // [query][key_width]
    float* scores;         // [query][block][lane], then the weights before they are normalised
    uint16_t* present;     // [block], a bit for each column that has a cell
    uint16_t* seen;        // [block][query], a bit for each column that counts
    double* inverse_sums;  // [query]
    double* sums;          // [query][value_width]
    float* keys;           // [lane][key_width], one block of one head
    double* values;        // [lane][value_width], likewise

    Scratch(const AttentionTask& task, char* buffer)
        : blocks(chunks_of(task.columns)),
          score_stride((blocks | 1) * kLanes),  // or all queries would share a few cache sets
          key_width(chunks_of(task.keys.head_size) * kLanes),
          value_width(chunks_of(task.values.head_size) * kLanes) {
        const auto carve = [&]<class T>(T*& part, int64_t count) {
            part = buffer ? reinterpret_cast<T*>(buffer + bytes) : nullptr;
            bytes += (count * sizeof(T) + kCacheLine - 1) / kCacheLine * kCacheLine;
        };
        carve(queries, task.query_count * key_width);
        carve(scores, task.query_count * score_stride);
        carve(present, blocks);
        carve(seen, task.query_count * blocks);
        carve(inverse_sums, task.query_count);
        carve(sums, task.query_count * value_width);
        carve(keys, kLanes * key_width);
        carve(values, kLanes * value_width);
    }
};

// Chunks is the head size in vectors, where keys and values are F16 of one common size; else 0.
template <int Chunks>
class Attention {
  public:
    Attention(const AttentionTask& task, char* buffer) : task_(task), scratch_(task, buffer) {}

    void run() {
        for (int q = 0; q < task_.query_count; ++q) prepare(q);
        find_seen();
        sweep(task_.keys, [&](auto... block) ALWAYS_INLINE { score_block(block...); });
        for (int q = 0; q < task_.query_count; ++q) weigh(q);
        sweep(task_.values, [&](auto... block) ALWAYS_INLINE { add_block(block...); });
        for (int q = 0; q < task_.query_count; ++q) finish(q);
    }

  private:
    // Queries that share the load of a key or a value, as far as there are registers for their
    // sums. Each number has code of its own, which for any head size is slow to compile.
    static constexpr int kKeyQueries = Chunks ? std::max(1, kValueSums / 2) : 1;
    static constexpr int kValueQueries = std::min(Chunks ? 4 : 2, kValueSums);

    // One head in each cell of a block, and as many rows of the next block to fetch meanwhile.
    struct Rows {
        const char* const* cells;
        size_t offset;
        const char* const* ahead;
    };

    const AttentionTask task_;
    const Scratch scratch_;

    int key_chunks() const { return Chunks ? Chunks : scratch_.key_width / kLanes; }
    int value_chunks() const { return Chunks ? Chunks : scratch_.value_width / kLanes; }
    uint16_t& seen(int q, int64_t block) const {
        return scratch_.seen[block * task_.query_count + q];
    }
    float* scores(int q, int64_t block) const {
        return scratch_.scores + q * scratch_.score_stride + block * kLanes;
    }
    Floats mask(int q, int64_t block) const {
        const uint16_t* row = task_.queries[q].mask;
        if (!row) return splat(0.0f);
        return load_first_halves(row + block * kLanes, task_.columns - block * kLanes);
    }
    // Fetching in step with the arithmetic lets the two overlap; a burst would stall it.
    ALWAYS_INLINE static Floats load(const CacheView& cache, Rows rows, int64_t lane, int64_t chunk,
                                     bool fetches_near) {
        const size_t offset = chunk * sizeof(Halves);
        if (offset % kCacheLine == 0) {
            const char* ahead = rows.ahead[lane] + offset;
            fetches_near ? prefetch_near(ahead) : prefetch(ahead);
        }
        const char* row = rows.cells[lane] + rows.offset;
        return Chunks ? load_halves(row + offset) : load_chunk(cache, row, chunk);
    }

    uint32_t columns_with_cells(int64_t block) const {
        const int64_t count = task_.columns - block * kLanes;
        if (count >= kLanes) {
            if (!task_.cells) return 0xffff;
            return greater(to_floats(load_ints(task_.cells + block * kLanes)), splat(-1.0f));
        }
        uint32_t bits = 0;
        for (int i = 0; i < count; ++i) {
            bits |= uint32_t{!task_.cells || task_.cells[block * kLanes + i] >= 0} << i;
        }
        return bits;
    }

    void prepare(int q) {
        float* padded = scratch_.queries + q * scratch_.key_width;
        const int64_t size = Chunks ? Chunks * kLanes : task_.keys.head_size;
        std::memcpy(padded, task_.queries[q].values, size * sizeof(float));
        std::fill(padded + size, padded + key_chunks() * kLanes, 0.0f);
        double* sums = scratch_.sums + q * scratch_.value_width;
        for (int c = 0; c < value_chunks(); ++c) store(sums + c * kLanes, splat(kGridAnchor));
    }

    void find_seen() {
        uint16_t* present = scratch_.present;
        for (int64_t block = 0; block < scratch_.blocks; ++block) {
            present[block] = columns_with_cells(block);
        }
        for (int q = 0; q < task_.query_count; ++q) {
            // A token's heads mostly share its mask.
            int alike = 0;
            while (task_.queries[alike].mask != task_.queries[q].mask) ++alike;
            for (int64_t block = 0; block < scratch_.blocks; ++block) {
                uint32_t bits = alike < q ? seen(alike, block) : present[block];
                if (bits && alike == q) bits &= greater(mask(q, block), splat(kMinusInfinity));
                seen(q, block) = bits;
            }
        }
    }

    uint32_t seen_by_any(int first, int last, int64_t block) const {
        uint32_t bits = 0;
        for (int q = first; q < last; ++q) bits |= seen(q, block);
        return bits;
    }

    // Goes through the cache once, in its own order: a block of cells at a time, head by head.
    template <class Visit>
    ALWAYS_INLINE void sweep(const CacheView& cache, Visit visit) {
        const int64_t first_head = task_.queries[0].kv_head;
        const int64_t last_head = task_.queries[task_.query_count - 1].kv_head;
        const char *cells[kLanes], *next_cells[kLanes], *ahead[kLanes];
        uint32_t next = find_cells(cache, 0, next_cells);
        for (int64_t block = 0; block < scratch_.blocks; ++block) {
            const uint32_t wanted = next;
            std::memcpy(cells, next_cells, sizeof cells);
            next = find_cells(cache, block + 1, next_cells);
            if (!wanted) continue;
            int64_t next_lane = 0, next_head = first_head;
            for (int first = 0, last = 0; first < task_.query_count; first = last) {
                const int64_t head = task_.queries[first].kv_head;
                while (last < task_.query_count && task_.queries[last].kv_head == head) ++last;
                // A cell's heads mostly lie side by side, and memory is fastest when read in runs.
                for (const char*& row : ahead) {
                    row = next_cells[next_lane] + next_head * cache.head_stride;
                    if (next_head++ == last_head) next_head = first_head, ++next_lane;
                }
                if (const uint32_t seen = seen_by_any(first, last, block)) {
                    visit(first, last, block, seen, Rows{cells, head * cache.head_stride, ahead});
                }
            }
        }
    }

    // Returns the columns of a block that any query sees. The others may have no cell, so they
    // stand in for one that has.
    uint32_t find_cells(const CacheView& cache, int64_t block, const char* (&cells)[kLanes]) const {
        const uint32_t wanted =
            block < scratch_.blocks ? seen_by_any(0, task_.query_count, block) : 0;
        for (int lane = 0; wanted && lane < kLanes; ++lane) {
            const int64_t column =
                block * kLanes + (wanted >> lane & 1 ? lane : __builtin_ctz(wanted));
            cells[lane] =
                cache.data + (task_.cells ? task_.cells[column] : column) * cache.cell_stride;
        }
        return wanted;
    }

    // Groups the queries that see any of a block. Those that must agree see the same columns of it.
    template <int Most, bool MustAgree, class Visit>
    ALWAYS_INLINE void each_group(int first, int last, int64_t block, Visit visit) const {
        for (int q = first, count; q < last; q += count) {
            const int most = std::min(Most, last - q);
            const auto joins = [&](uint16_t bits) ALWAYS_INLINE {
                return MustAgree ? bits == seen(q, block) : !bits == !seen(q, block);
            };
            for (count = 1; count < most && joins(seen(q + count, block));) ++count;
            if (!seen(q, block)) continue;
            with_count<Most>(count, [&](auto size) ALWAYS_INLINE { visit(q, size); });
        }
    }

    // A few queries read the cache itself, so that memory is busy while they compute. For more, it
    // pays to convert the block once.
    ALWAYS_INLINE void score_block(int first, int last, int64_t block, uint32_t, Rows rows) {
        const auto score_all = [&](auto key_at) ALWAYS_INLINE {
            each_group<kKeyQueries, false>(first, last, block, [&](int q, auto size) ALWAYS_INLINE {
                score<size>(q, block, key_at);
            });
        };
        const auto cached = [&](int64_t lane, int64_t chunk) ALWAYS_INLINE {
            return load(task_.keys, rows, lane, chunk, task_.fetches_near);
        };
        if (last - first <= kKeyQueries) return score_all(cached);
        const auto staged = [&](int64_t lane, int64_t chunk) ALWAYS_INLINE {
            return scratch_.keys + (lane * key_chunks() + chunk) * kLanes;
        };
        for (int lane = 0; lane < kLanes; ++lane) {
            for (int c = 0; c < key_chunks(); ++c) store(staged(lane, c), cached(lane, c));
        }
        score_all([&](int64_t lane, int64_t c)
                      ALWAYS_INLINE { return load_floats(staged(lane, c)); });
    }

    template <int Queries, class KeyAt>
    ALWAYS_INLINE void score(int first, int64_t block, KeyAt key_at) {
        const float* queries = scratch_.queries + first * key_chunks() * kLanes;
        Floats quarters[Queries][4];
        unroll<4>([&](int j) ALWAYS_INLINE {
            Floats dots[Queries][4];
            unroll<Queries * 4>([&](int i) ALWAYS_INLINE { dots[i / 4][i % 4] = splat(0.0f); });
            for (int c = 0; c < key_chunks(); ++c) {
                unroll<4>([&](int i) ALWAYS_INLINE {
                    const Floats key = key_at(4 * i + j, c);
                    unroll<Queries>([&](int q) ALWAYS_INLINE {
                        const Floats part = load_floats(queries + (q * key_chunks() + c) * kLanes);
                        dots[q][i] = fma(key, part, dots[q][i]);
                    });
                });
            }
            unroll<Queries>([&](int q) ALWAYS_INLINE { quarters[q][j] = fold_vectors(dots[q]); });
        });
        unroll<Queries>([&](int q) ALWAYS_INLINE {
            store_scores(first + q, block, fold_quarters(quarters[q]));
        });
    }

    ALWAYS_INLINE void store_scores(int q, int64_t block, Floats dots) {
        Floats result = mul(dots, splat(task_.scale));
        if (task_.soft_cap != 0) {
            result = mul(tanh(mul(result, splat(1 / task_.soft_cap))), splat(task_.soft_cap));
        }
        result = fma(mask(q, block), splat(task_.queries[q].mask_slope), result);
        store(scores(q, block), select(seen(q, block), result, splat(kMinusInfinity)));
    }

    // Turns scores into whole-numbered weights.
    void weigh(int q) {
        const Floats sink = splat(task_.queries[q].sink);
        Floats highest = sink;
        for (int64_t block = 0; block < scratch_.blocks; ++block) {
            if (seen(q, block)) highest = max(highest, load_floats(scores(q, block)));
        }
        const Floats shift = splat(-max_of(highest));
        const auto weights_of = [&](Floats scores) ALWAYS_INLINE {
            return to_floats(round_to_ints(mul(exp(add(scores, shift)), splat(kWeightResolution))));
        };
        Doubles totals = to_doubles(select(1, weights_of(sink), splat(0.0f)));
        for (int64_t block = 0; block < scratch_.blocks; ++block) {
            if (!seen(q, block)) continue;
            const Floats weights = weights_of(load_floats(scores(q, block)));
            store(scores(q, block), max(splat(kNoWeight), weights));
            totals = add(totals, to_doubles(weights));
        }
        double lanes[kLanes], total = 0;
        store(lanes, totals);
        for (const double lane : lanes) total += lane;
        scratch_.inverse_sums[q] = 1 / total;
    }

    ALWAYS_INLINE void add_block(int first, int last, int64_t block, uint32_t wanted, Rows rows) {
        const auto add_all = [&](auto value_at) ALWAYS_INLINE {
            each_group<kValueQueries, true>(
                first, last, block,
                [&](int q, auto size) ALWAYS_INLINE { add_values<size>(q, block, value_at); });
        };
        const auto cached = [&](int64_t lane, int64_t chunk) ALWAYS_INLINE {
            return to_doubles(load(task_.values, rows, lane, chunk, task_.fetches_near));
        };
        if (last - first <= kValueQueries) return add_all(cached);
        const auto staged = [&](int64_t lane, int64_t chunk) ALWAYS_INLINE {
            return scratch_.values + (lane * value_chunks() + chunk) * kLanes;
        };
        each_bit(wanted, [&](int64_t lane) ALWAYS_INLINE {
            for (int c = 0; c < value_chunks(); ++c) store(staged(lane, c), cached(lane, c));
        });
        add_all([&](int64_t lane, int64_t c)
                    ALWAYS_INLINE { return load_doubles(staged(lane, c)); });
    }

    template <int Queries, class ValueAt>
    ALWAYS_INLINE void add_values(int64_t q, int64_t block, ValueAt value_at) {
        double weights[Queries][kLanes];
        unroll<Queries>([&](int i) ALWAYS_INLINE {
            store(weights[i], set_lowest_bit(mul(to_doubles(load_floats(scores(q + i, block))),
                                                 splat(scratch_.inverse_sums[q + i]))));
        });
        const auto add_chunks = [&](int64_t first, auto count) ALWAYS_INLINE {
            const auto target = [&](int i) ALWAYS_INLINE {
                return scratch_.sums +
                       ((q + i / count) * value_chunks() + first + i % count) * kLanes;
            };
            Doubles sums[Queries * count];
            unroll<Queries * count>([&](int i)
                                        ALWAYS_INLINE { sums[i] = load_doubles(target(i)); });
            each_bit(seen(q, block), [&](int64_t lane) ALWAYS_INLINE {
                unroll<count>([&](int c) ALWAYS_INLINE {
                    const Doubles value = value_at(lane, first + c);
                    unroll<Queries>([&](int i) ALWAYS_INLINE {
                        Doubles& sum = sums[i * count + c];
                        sum = fma(value, splat(weights[i][lane]), sum);
                    });
                });
            });
            unroll<Queries * count>([&](int i) ALWAYS_INLINE { store(target(i), sums[i]); });
        };
        constexpr int kCount = std::min(4, kValueSums / Queries);
        int chunk = 0;
        for (; chunk + kCount <= value_chunks(); chunk += kCount) {
            add_chunks(chunk, std::integral_constant<int, kCount>{});
        }
        for (; chunk < value_chunks(); ++chunk) add_chunks(chunk, std::integral_constant<int, 1>{});
    }

    void finish(int q) {
        const double* sums = scratch_.sums + q * scratch_.value_width;
        float* output = task_.queries[q].output;
        for (int i = 0, size = task_.values.head_size; i < size; ++i) {
            output[i] = static_cast<float>(sums[i] - kGridAnchor);
        }
    }
};

void attend(const AttentionTask& task, char* scratch) {
    const bool plain = task.keys.type == ggml::Type::F16 && task.values.type == ggml::Type::F16 &&
                       task.keys.head_size == task.values.head_size;
    if (plain && task.keys.head_size == 64) return Attention<4>(task, scratch).run();
    if (plain && task.keys.head_size == 128) return Attention<8>(task, scratch).run();
    Attention<0>(task, scratch).run();
}

}  // namespace
}  // namespace paceline
