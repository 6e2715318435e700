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

#include "exponential.h"
#include "sight.h"

namespace paceline {
namespace {

constexpr int kWeightBits = 26;
constexpr double kGridAnchor = 0x1.8p25;  // far enough from both ends of its binade for any value
// In place of a weight of zero, whose lowest bit would make it subnormal and slow. It adds nothing.
constexpr float kNoWeight = 0x1p-64f;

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
ALWAYS_INLINE inline void each_bit(uint64_t bits, Body body) {
    for (; bits; bits &= bits - 1) body(static_cast<unsigned>(__builtin_ctzll(bits)));
}

// Chunks is the head size in vectors, where keys and values are F16 of one common size; else 0.
template <int Chunks>
class Attention {
  public:
    Attention(const AttentionTask& task, char* buffer) : task_(task), scratch_(task, buffer) {}

    void run() {
        sight().find();
        for (int q = 0; q < task_.query_count; ++q) prepare(q);
        sweep(task_.keys, [&](auto... block) ALWAYS_INLINE { score_block(block...); });
        for (int q = 0; q < task_.query_count; ++q) {
            weigh(q);
            start_sums(q);
        }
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

    ALWAYS_INLINE Sight sight() const { return {task_, scratch_}; }
    int key_chunks() const { return Chunks ? Chunks : scratch_.key_width / kLanes; }
    int value_chunks() const { return Chunks ? Chunks : scratch_.value_width / kLanes; }
    float* scores(int q, int64_t block) const {
        return scratch_.scores + q * scratch_.score_stride + block * kLanes;
    }
    float* highest(int q) const { return scratch_.highest + q * kLanes; }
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

    void prepare(int q) {
        float* padded = scratch_.queries + q * scratch_.key_width;
        const int64_t size = Chunks ? Chunks * kLanes : task_.keys.head_size;
        std::memcpy(padded, task_.queries[q].values, size * sizeof(float));
        std::fill(padded + size, padded + key_chunks() * kLanes, 0.0f);
        store(highest(q), splat(task_.queries[q].sink));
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
            for (int first = 0; first < task_.query_count; first += task_.head_queries) {
                // A cell's heads mostly lie side by side, and memory is fastest when read in runs.
                for (const char*& row : ahead) {
                    row = next_cells[next_lane] + next_head * cache.head_stride;
                    if (next_head++ == last_head) next_head = first_head, ++next_lane;
                }
                const size_t offset = task_.queries[first].kv_head * cache.head_stride;
                visit(first, first + task_.head_queries, block, wanted, Rows{cells, offset, ahead});
            }
        }
    }

    // Returns the columns of a block that any query may see. The others may have no cell, so they
    // stand in for one that has.
    uint32_t find_cells(const CacheView& cache, int64_t block, const char* (&cells)[kLanes]) const {
        const uint32_t wanted = block < scratch_.blocks ? sight().outline(block).wanted : 0;
        for (int lane = 0; wanted && lane < kLanes; ++lane) {
            const int64_t column =
                block * kLanes + (wanted >> lane & 1 ? lane : __builtin_ctz(wanted));
            cells[lane] =
                cache.data + (task_.cells ? task_.cells[column] : column) * cache.cell_stride;
        }
        return wanted;
    }

    // A few queries read the cache itself, so that memory is busy while they compute. For more, it
    // pays to convert the block once.
    ALWAYS_INLINE void score_block(int first, int last, int64_t block, uint32_t, Rows rows) {
        const auto cached = [&](int64_t lane, int64_t chunk) ALWAYS_INLINE {
            return load(task_.keys, rows, lane, chunk, task_.fetches_near);
        };
        if (last - first <= kKeyQueries) {
            return sight().template each_group<kKeyQueries, false>(
                first, last, block,
                [&](int q, auto size) ALWAYS_INLINE { score<size>(q, block, cached); });
        }
        for (int j = 0; j < 4; ++j) {
            for (int c = 0; c < key_chunks(); ++c) {
                Floats keys[4];
                unroll<4>([&](int i) ALWAYS_INLINE { keys[i] = cached(4 * i + j, c); });
                swap_quarters(keys);
                unroll<4>([&](int i) ALWAYS_INLINE { store(staged_keys(i, c, j), keys[i]); });
            }
        }
        sight().template each_group<kKeyQueries, false>(
            first, last, block,
            [&](int q, auto size) ALWAYS_INLINE { score_staged<size>(q, block); });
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

    // The vector that has that quarter of the chunk from cells j, j + 4, j + 8 and j + 12.
    float* staged_keys(int quarter, int64_t chunk, int j) const {
        return scratch_.keys + ((chunk * 4 + quarter) * 4 + j) * kLanes;
    }

    // The same sums in the same order, but what `fold_vectors` would add already shares a lane.
    template <int Queries>
    ALWAYS_INLINE void score_staged(int first, int64_t block) {
        const int chunks = key_chunks();
        const float* queries = scratch_.queries + first * chunks * kLanes;
        const auto each = [](auto body) ALWAYS_INLINE {
            unroll<Queries * 4>([&](int i) ALWAYS_INLINE { body(i / 4, i % 4); });
        };
        const auto gather = [&](auto& sums, const auto& earlier) ALWAYS_INLINE {
            each([&](int q, int j) ALWAYS_INLINE { sums[q][j] = add(earlier[q][j], sums[q][j]); });
        };
        constexpr int kQuarters[] = {0, 2, 1, 3};  // they add up as (0 + 2) + (1 + 3)
        Floats dots[4][Queries][4];                // by turn
        unroll<4>([&](int turn) ALWAYS_INLINE {
            const int quarter = kQuarters[turn];
            auto& sums = dots[turn];
            each([&](int q, int j) ALWAYS_INLINE { sums[q][j] = splat(0.0f); });
#pragma GCC unroll 1
            for (int c = 0; c < chunks; ++c) {
                Floats keys[4];
                unroll<4>([&](int j) ALWAYS_INLINE {
                    keys[j] = held(load_floats(staged_keys(quarter, c, j)));
                });
                each([&](int q, int j) ALWAYS_INLINE {
                    const Floats part =
                        splat_quarter(queries + (q * chunks + c) * kLanes + 4 * quarter);
                    sums[q][j] = fma(keys[j], part, sums[q][j]);
                });
            }
            if (turn % 2) gather(sums, dots[turn - 1]);
        });
        gather(dots[3], dots[1]);
        unroll<Queries>([&](int q) ALWAYS_INLINE {
            store_scores(first + q, block, fold_quarters(dots[3][q]));
        });
    }

    ALWAYS_INLINE void store_scores(int q, int64_t block, Floats dots) {
        Floats result = mul(dots, splat(task_.scale));
        if (task_.soft_cap != 0) {
            result = mul(tanh(mul(result, splat(1 / task_.soft_cap))), splat(task_.soft_cap));
        }
        if (!sight().outline(block).is_open) {
            result = fma(sight().mask(q, block), splat(task_.queries[q].mask_slope), result);
            result = select(sight().seen(q, block), result, splat(kMinusInfinity));
        }
        store(scores(q, block), result);
        store(highest(q), max(load_floats(highest(q)), result));
    }

    // Turns scores into whole-numbered weights.
    void weigh(int q) {
        constexpr int kBlocksThatFit = (1 << (32 - kWeightBits)) - 1;  // in a lane's sum
        const Floats shift = splat(-max_of(load_floats(highest(q))));
        const auto weights_of = [&](Floats scores) ALWAYS_INLINE {
            return round_to_ints(exp<kWeightBits>(add(scores, shift)));
        };
        int64_t total = 0;
        if (const float sink = task_.queries[q].sink; sink != kMinusInfinity) {
            total = sum_of(weights_of(splat(sink))) / kLanes;
        }
        for (int64_t first = 0; first < scratch_.blocks; first += kBlocksThatFit) {
            Ints totals = splat(0);
            const int64_t end = std::min(first + kBlocksThatFit, scratch_.blocks);
            for (int64_t block = first; block < end; ++block) {
                if (!sight().seen(q, block)) continue;
                const Ints weights = weights_of(load_floats(scores(q, block)));
                store(scores(q, block), max(splat(kNoWeight), to_floats(weights)));
                totals = add(totals, weights);
            }
            // The lanes are unsigned, and only their halves have sums that fit.
            total += (int64_t{sum_of(shift_right<16>(totals))} << 16) +
                     sum_of(bit_and(totals, splat(0xffff)));
        }
        scratch_.inverse_sums[q] = 1.0 / total;
    }

    void start_sums(int q) {
        double* sums = scratch_.sums + q * scratch_.value_width;
        for (int c = 0; c < value_chunks(); ++c) store(sums + c * kLanes, splat(kGridAnchor));
        fetch_floats(task_.queries[q].output, value_chunks() * kLanes);
    }

    ALWAYS_INLINE void add_block(int first, int last, int64_t block, uint32_t wanted, Rows rows) {
        const auto add_all = [&](auto value_at) ALWAYS_INLINE {
            sight().template each_group<kValueQueries, true>(
                first, last, block,
                [&](int q, auto size) ALWAYS_INLINE { add_values<size>(q, block, value_at); });
        };
        const auto cached = [&](int64_t lane, int64_t chunk) ALWAYS_INLINE {
            return to_doubles(load(task_.values, rows, lane, chunk, task_.fetches_near));
        };
        if (last - first <= kValueQueries) return add_all(cached);
        double* values = scratch_.values;
        const auto staged = [&](int64_t lane, int64_t chunk) ALWAYS_INLINE {
            return values + chunk * kLanes + lane * value_chunks() * kLanes;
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
            double* corner = scratch_.sums + (q * value_chunks() + first) * kLanes;
            const auto target = [&](int i) ALWAYS_INLINE {
                return corner + (i / count * value_chunks() + i % count) * kLanes;
            };
            Doubles sums[Queries * count];
            unroll<Queries * count>([&](int i)
                                        ALWAYS_INLINE { sums[i] = load_doubles(target(i)); });
            each_bit(sight().seen(q, block), [&](int64_t lane) ALWAYS_INLINE {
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
