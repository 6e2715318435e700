// The matrix product's arithmetic: a block of a few panels against a few tokens.
//
// Within a block a token's sum is an exact integer, and blocks are added in order with one fused
// multiply-add for each scale. So the result is the same whatever the tile or the instruction set.
#pragma once

#include "activations.h"
#include "weights.h"

namespace paceline {
namespace {

inline Ints splat_word(const void* source) {
    int32_t word;
    std::memcpy(&word, source, sizeof word);
    return splat(word);
}

// Unless the instruction set has a quicker way to take a quad from memory.
template <class Byte>
ALWAYS_INLINE inline Ints dot_bytes(Ints partial, Ints codes, const Byte* quad) {
    return dot_bytes(partial, codes, splat_word(quad));
}

// Unpacks each vector as it is needed.
struct Packed {
    ALWAYS_INLINE static void on_step() {}
    template <class Unpack>
    ALWAYS_INLINE static Ints vector(int, int, Unpack unpack) {
        return unpack();
    }
};

// A Source has `on_step()`, to spread prefetches among the arithmetic, and `vector(panel, index,
// unpack)`, which gives a block's quad or column: from `unpack()`, or from where it has kept it.
template <class Block, int Panels, int Tokens, class Source>
class BlockProduct {
  public:
    using Shape = Weights<Block>;
    using Token = Activations<Block>;

    ALWAYS_INLINE BlockProduct(const Weights<Block>* weights, const Token* tokens, Source source)
        : weights_(weights), tokens_(tokens), source_(source) {}

    // Calls `put(token, panel, total)` with each of the new totals.
    template <class Put>
    ALWAYS_INLINE void add_to(const Floats (*totals)[Panels], Put put) {
        if constexpr (requires { Token::floats; }) {
            add_floats(totals, put);
        } else {
            add_codes(totals, put);
        }
    }

  private:
    template <class, int, int, class>
    friend class BlockProduct;
    using Sums = Ints[Panels][Tokens];

    // A run's sum nearly always fits in 16 bits, where one instruction scales it and adds it.
    static constexpr bool kHopesForShorts =
        kScalesShorts && requires { requires Token::kMayBeShort; };

    const Weights<Block>* weights_;
    const Token* tokens_;
    Source source_;

    template <class Body>
    ALWAYS_INLINE static void each(Body body) {
        unroll<Panels * Tokens>([&](int i) ALWAYS_INLINE { body(i % Panels, i / Panels); });
    }

    // Calls `body(p, t, vector)` for every sum, with one load of each panel's vector.
    template <class VectorAt, class Body>
    ALWAYS_INLINE static void each_with(VectorAt vector_at, Body body) {
        decltype(vector_at(0)) vectors[Panels];
        unroll<Panels>([&](int p) ALWAYS_INLINE {
            vectors[p] = vector_at(p);
            if constexpr (Panels > 1) vectors[p] = held(vectors[p]);
        });
        each([&](int p, int t) ALWAYS_INLINE { body(p, t, vectors[p]); });
    }

    template <class Put>
    ALWAYS_INLINE void add_floats(const Floats (*totals)[Panels], Put put) {
        source_.on_step();
        // A sum of its own for each block lets the CPU work on several blocks at once.
        Floats sums[Panels][Tokens];
        each([&](int p, int t) ALWAYS_INLINE { sums[p][t] = splat(0.0f); });
        unroll<Block::kValues>([&](int i) ALWAYS_INLINE {
            const auto column = [&](int p) ALWAYS_INLINE {
                const auto unpack = [&]() ALWAYS_INLINE { return as_ints(weights_[p].column(i)); };
                return as_floats(source_.vector(p, i, unpack));
            };
            each_with(column, [&](int p, int t, Floats weights) ALWAYS_INLINE {
                sums[p][t] = fma(weights, splat(tokens_[t].floats[i]), sums[p][t]);
            });
        });
        each([&](int p, int t) ALWAYS_INLINE { put(t, p, add(totals[t][p], sums[p][t])); });
    }

    template <class Put>
    ALWAYS_INLINE void add_codes(const Floats (*totals)[Panels], Put put) {
        Sums sums, mins;
        add_steps<kNarrowSums || kHopesForShorts>(sums);
        if constexpr (kHopesForShorts) redo_unless_short(sums);
        if constexpr (Shape::kMinPairs > 0) add_mins(mins);
        Floats token_scales[Tokens];
        unroll<Tokens>([&](int t) ALWAYS_INLINE { token_scales[t] = splat(tokens_[t].scale); });
        unroll<Panels>([&](int p) ALWAYS_INLINE {
            Floats results[Tokens];
            const auto add_scaled = [&](const Sums& terms, Floats scale) ALWAYS_INLINE {
                unroll<Tokens>([&](int t) ALWAYS_INLINE {
                    const Floats both = mul(scale, token_scales[t]);
                    results[t] = fma(to_floats(terms[p][t]), both, results[t]);
                });
            };
            unroll<Tokens>([&](int t) ALWAYS_INLINE { results[t] = totals[t][p]; });
            if constexpr (Shape::kMinPairs > 0) add_scaled(mins, held(weights_[p].min_scale));
            add_scaled(sums, held(weights_[p].scale));
            unroll<Tokens>([&](int t) ALWAYS_INLINE { put(t, p, results[t]); });
        });
    }

    // Rare, and kept out of the steps' loop, where a branch would push the sums out of registers.
    ALWAYS_INLINE void redo_unless_short(Sums& sums) {
        bool are_short = true;
        unroll<Tokens>([&](int t) ALWAYS_INLINE { are_short &= tokens_[t].has_short_sums; });
        if (are_short) [[likely]]
            return;
        Ints redone[Panels * Tokens][1][1];
#pragma GCC unroll 1
        for (int i = 0; i < Panels * Tokens; ++i) {
            BlockProduct<Block, 1, 1, Packed> one(weights_ + i % Panels, tokens_ + i / Panels, {});
            one.template add_steps<false>(redone[i]);
        }
        each([&](int p, int t) ALWAYS_INLINE { sums[p][t] = redone[t * Panels + p][0][0]; });
    }

    template <bool AsShorts>
    ALWAYS_INLINE void add_steps(Sums& sums) {
        each([&](int p, int t) ALWAYS_INLINE { sums[p][t] = empty_sum(); });
#pragma GCC unroll 1  // unrolled, the loop outgrows the CPU's cache of decoded instructions
        for (int step = 0; step < Shape::kSteps; ++step) {
            source_.on_step();
            unroll<Shape::kRuns>([&](auto run) ALWAYS_INLINE {
                // Loading the bytes again is cheaper than keeping all of their splats on the stack.
                if constexpr (run > 0 && Shape::kRunQuads == kStepQuads) asm("" : "+r"(tokens_));
                Sums partials;
                add_run<run>(partials, step);
                scale_run<AsShorts>(sums, partials, step, run);
            });
        }
    }

    // The inner loop: a run's quads of weights against every token's bytes.
    template <int Run>
    ALWAYS_INLINE void add_run(Sums& partials, int step) {
        each([&](int p, int t) ALWAYS_INLINE { partials[p][t] = tokens_[t].start(step, Run); });
        unroll<Shape::kRunQuads>([&](auto i) ALWAYS_INLINE {
            constexpr int kIndex = Run * Shape::kRunQuads + i;
            const auto quad = [&](int p) ALWAYS_INLINE {
                return source_.vector(
                    p, step * Shape::kRuns * Shape::kRunQuads + kIndex,
                    [&]() ALWAYS_INLINE { return weights_[p].template quad<Run, i>(step); });
            };
            each_with(quad, [&](int p, int t, Ints codes) ALWAYS_INLINE {
                const int8_t* bytes =
                    tokens_[t].bytes + step * kStepValues + kIndex % kStepQuads * 4;
                partials[p][t] = Panels == 1 ? dot_bytes(partials[p][t], codes, bytes)
                                             : dot_bytes(partials[p][t], codes, splat_word(bytes));
            });
        });
    }

    template <bool AsShorts>
    ALWAYS_INLINE void scale_run(Sums& sums, const Sums& partials, int step, int run) {
        const auto factor = [&](int p) ALWAYS_INLINE { return weights_[p].factor(step, run); };
        if constexpr (AsShorts) {
            each_with(factor, [&](int p, int t, Ints shorts) ALWAYS_INLINE {
                sums[p][t] = dot_shorts(sums[p][t], partials[p][t], shorts);
            });
        } else if constexpr (Shape::kSteps == 1) {
            each([&](int p, int t) ALWAYS_INLINE { sums[p][t] = partials[p][t]; });
        } else {
            each_with(factor, [&](int p, int t, Ints whole) ALWAYS_INLINE {
                if constexpr (kHopesForShorts) whole = spread_byte<0>(whole);
                sums[p][t] = add(sums[p][t], mul(partials[p][t], whole));
            });
        }
    }

    ALWAYS_INLINE void add_mins(Sums& mins) {
        each([&](int p, int t) ALWAYS_INLINE { mins[p][t] = empty_sum(); });
        unroll<Shape::kMinPairs>([&](int i) ALWAYS_INLINE {
            const auto pair = [&](int p) ALWAYS_INLINE { return weights_[p].mins[i]; };
            each_with(pair, [&](int p, int t, Ints shorts) ALWAYS_INLINE {
                mins[p][t] = dot_shorts(mins[p][t], shorts, splat_word(tokens_[t].sums + 2 * i));
            });
        });
    }
};

template <int Tokens, int Panels, class Block, class Source>
ALWAYS_INLINE inline void add_block(Floats (&totals)[Tokens][Panels], const Weights<Block>* weights,
                                    const Activations<Block>* tokens, Source source) {
    BlockProduct<Block, Panels, Tokens, Source>(weights, tokens, source)
        .add_to(totals, [&](int t, int p, Floats total) ALWAYS_INLINE { totals[t][p] = total; });
}

template <int Panels>
ALWAYS_INLINE inline void store_totals(const Tile& tile, int token,
                                       const Floats (&totals)[Panels]) {
    unroll<Panels>([&](int p) ALWAYS_INLINE {
        if (const int rows = tile.rows - p * kLanes; p == 0 || rows > 0) {
            store_first(tile.outputs[token] + tile.first_row + p * kLanes, totals[p], rows);
        }
    });
}

}  // namespace
}  // namespace paceline
