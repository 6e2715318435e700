// The matrix product's arithmetic: one or two panels against a tile of tokens.
//
// Within a block a token's sum is an exact integer, and blocks are added in order with one fused
// multiply-add for each scale. So the result is the same whatever the tile or the instruction set.
#pragma once

#include "activations.h"
#include "unpack.h"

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

inline Ints add_scaled(Ints sum, Ints partial, Ints factor) {
    if constexpr (kNarrowSums) return dot_shorts(sum, partial, factor);
    return add(sum, mul(partial, factor));
}

template <int Factor>
inline Ints add_scaled(Ints sum, Ints partial) {
    if constexpr (!kNarrowSums && Factor == 1) return add(sum, partial);
    return add_scaled(sum, partial, splat(kNarrowSums ? Factor * 0x10001 : Factor));
}

// Fetches weights ahead, a little at every step, so that memory never waits for the arithmetic.
struct Prefetcher {
    Prefetch ahead;

    template <size_t Bytes>
    ALWAYS_INLINE void cover() {
        constexpr int kLines = (Bytes - 1) / (kStreams * kCacheLine) + 1;
        const size_t advance = Bytes * ahead.pace / kCacheLine;
        const size_t gap = ahead.stream_gap ? ahead.stream_gap : advance / kStreams;
        const auto line = [&](int i) ALWAYS_INLINE {
            return ahead.start + i / kLines * gap + i % kLines * kCacheLine;
        };
        if (ahead.bypasses_cache) {
            unroll<kStreams * kLines>([&](int i) ALWAYS_INLINE { prefetch_once(line(i)); });
        } else {
            unroll<kStreams * kLines>([&](int i) ALWAYS_INLINE { prefetch(line(i)); });
        }
        ahead.start += advance;
    }
};

// The sums of a few panels with a few tokens. `blocks[p]` is the block that panel p has come to.
template <int Panels, int Tokens>
struct Accumulator {
    using Sums = Ints[Panels][Tokens];
    template <class Block>
    using Blocks = const Block* [Panels];

    Floats totals[Panels][Tokens];
    Prefetcher ahead;

    template <class Body>
    ALWAYS_INLINE static void each_sum(Body body) {
        unroll<Panels * Tokens>([&](int i) ALWAYS_INLINE { body(i % Panels, i / Panels); });
    }

    // The inner loop: Count quads of weights, from First on, against every token's bytes.
    template <int First, int Count, class Token, class QuadAt>
    ALWAYS_INLINE static void dot(Sums& partials, const Token* tokens, int step, QuadAt quad_at) {
        unroll<Count>([&](auto i) ALWAYS_INLINE {
            Ints weights[Panels];
            unroll<Panels>([&](int p) ALWAYS_INLINE {
                weights[p] = quad_at(p, std::integral_constant<int, First + i>{});
            });
            each_sum([&](int p, int t) ALWAYS_INLINE {
                const int8_t* quad = tokens[t].bytes + step * kStepValues + (First + i) * 4;
                partials[p][t] = dot_bytes(partials[p][t], weights[p], quad);
            });
        });
    }

    template <class Token>
    ALWAYS_INLINE void add_sums(int p, const Ints (&sums)[Tokens], Floats scale,
                                const Token* tokens) {
        unroll<Tokens>([&](int t) ALWAYS_INLINE {
            totals[p][t] =
                fma(to_floats(sums[t]), mul(scale, splat(tokens[t].scale)), totals[p][t]);
        });
    }

    template <class Block, class Token>
    ALWAYS_INLINE void add_sums(const Sums& sums, Blocks<Block>& blocks, const Token* tokens) {
        unroll<Panels>([&](int p) ALWAYS_INLINE {
            add_sums(p, sums[p], load_scales(blocks[p]->scale), tokens);
        });
    }

    // Blocks of one step. `part_at(codes, part)` gives a part of the bits of a quad's weights.
    template <int Bits, class Block, class Token, class PartAt>
    ALWAYS_INLINE void add_step(Blocks<Block>& blocks, const Token* tokens, PartAt part_at) {
        ahead.cover<Panels * sizeof(Block)>();
        Sums sums;
        each_sum([&](int p, int t) ALWAYS_INLINE { sums[p][t] = splat(0); });
        unroll<kParts<Bits>>([&](auto part) ALWAYS_INLINE {
            // Loading the bytes again is cheaper than keeping all of their splats on the stack.
            if constexpr (part > 0) asm("" : "+r"(tokens));
            Sums partials;
            each_sum([&](int p, int t)
                         ALWAYS_INLINE { partials[p][t] = splat(part ? 0 : tokens[t].starts[0]); });
            dot<0, 8>(partials, tokens, 0, [&](int p, auto q) ALWAYS_INLINE {
                return part_at(unpack<q>(blocks[p]->codes), part);
            });
            each_sum([&](int p, int t) ALWAYS_INLINE {
                constexpr int kFactor = part + 1 < kParts<Bits> ? 16 : 1;
                sums[p][t] = add_scaled<kFactor>(sums[p][t], partials[p][t]);
            });
        });
        add_sums(sums, blocks, tokens);
    }

    template <ggml::Type Type, int Bits, class Token>
    ALWAYS_INLINE void add_blocks(Blocks<Symmetric<Type, Bits>>& blocks, const Token* tokens) {
        add_step<Bits>(blocks, tokens, [](Ints codes, auto part) ALWAYS_INLINE {
            return part_of<Bits, part>(codes);
        });
    }

    template <ggml::Type Type, const Levels& Table, class Scales, class Token>
    ALWAYS_INLINE void add_blocks(Blocks<Tabulated<Type, Table, Scales>>& blocks,
                                  const Token* tokens) {
        add_step<Table.bits>(blocks, tokens, [](Ints codes, auto part) ALWAYS_INLINE {
            return part_of_levels<Table, part>(codes);
        });
    }

    // Adds up the blocks' steps, each in Runs with a factor and a starting value of their own. The
    // runs share the step's quads out, unless they take the parts of a table's levels.
    template <int Runs, class Block, class Token, class FactorAt, class StartAt>
    ALWAYS_INLINE void add_steps(Blocks<Block>& blocks, const Token* tokens, FactorAt factor_at,
                                 StartAt start_at) {
        constexpr bool kTabulated = std::is_same_v<Block, TabulatedSteps>;
        constexpr int kRunQuads = kTabulated ? kStepQuads : kStepQuads / Runs;
        Sums sums;
        each_sum([&](int p, int t) ALWAYS_INLINE { sums[p][t] = splat(0); });
#pragma GCC unroll 1  // unrolled, the loop outgrows the CPU's cache of decoded instructions
        for (int step = 0; step < 8; ++step) {
            ahead.cover<Panels * sizeof(Block) / 8>();
            unroll<Runs>([&](auto run) ALWAYS_INLINE {
                if constexpr (kTabulated && run > 0) asm("" : "+r"(tokens));
                Sums partials;
                each_sum([&](int p, int t)
                             ALWAYS_INLINE { partials[p][t] = start_at(t, step, run); });
                dot<run * kRunQuads % kStepQuads, kRunQuads>(
                    partials, tokens, step, [&](int p, auto q) ALWAYS_INLINE {
                        const Ints codes = unpack<q>(blocks[p]->codes[step]);
                        if constexpr (kTabulated) return part_of_levels<kNonLinear, run>(codes);
                        return codes;
                    });
                each_sum([&](int p, int t) ALWAYS_INLINE {
                    sums[p][t] = add_scaled(sums[p][t], partials[p][t], factor_at(p, step, run));
                });
            });
        }
        add_sums(sums, blocks, tokens);
    }

    template <int Count, class Token>
    ALWAYS_INLINE void subtract_mins(int p, const Ints (&mins)[Count], const Halves& scale,
                                     const Token* tokens) {
        Ints sums[Tokens];
        unroll<Tokens>([&](int t) ALWAYS_INLINE { sums[t] = splat(0); });
        unroll<2 * Count>([&](auto i) ALWAYS_INLINE {
            const Ints pair = bit_and(shift_right<i % 2 * 8>(mins[i / 2]), splat(0x00ff00ff));
            unroll<Tokens>([&](int t) ALWAYS_INLINE {
                sums[t] = dot_shorts(sums[t], pair, splat_word(tokens[t].sums + 2 * i));
            });
        });
        add_sums(p, sums, negate(load_halves(scale)), tokens);
    }

    template <ggml::Type Type, int Bits, class Token>
    ALWAYS_INLINE void add_blocks(Blocks<WithMins<Type, Bits>>& blocks, const Token* tokens) {
        Ints factors[Panels][8];
        unroll<Panels>([&](int p) ALWAYS_INLINE {
            const Ints first = load_ints(blocks[p]->step_factors[0]);
            const Ints second = load_ints(blocks[p]->step_factors[1]);
            const Ints third = load_ints(blocks[p]->step_factors[2]);
            const Ints scales[] = {bit_field<0>(first, 0x3f),
                                   bit_or(bit_field<0>(third, 0x0f), bit_field<2>(first, 0x30))};
            const Ints mins[] = {bit_field<0>(second, 0x3f),
                                 bit_or(bit_field<4>(third, 0x0f), bit_field<2>(second, 0x30))};
            subtract_mins(p, mins, blocks[p]->min_scale, tokens);
            unroll<8>([&](auto i)
                          ALWAYS_INLINE { factors[p][i] = spread_byte<i % 4>(scales[i / 4]); });
        });
        // A narrow sum holds eight quads of 4-bit codes, but only four of 5-bit ones.
        add_steps<(kNarrowSums && Bits == 5 ? 2 : 1)>(
            blocks, tokens, [&](int p, int step, int) ALWAYS_INLINE { return factors[p][step]; },
            [](int, int, int) ALWAYS_INLINE { return splat(0); });
    }

    template <class Token>
    ALWAYS_INLINE void add_blocks(Blocks<TwoBit>& blocks, const Token* tokens) {
        Ints factors[Panels][16];
        unroll<Panels>([&](int p) ALWAYS_INLINE {
            const auto word = [&](int i) ALWAYS_INLINE {
                return load_ints(blocks[p]->half_step_factors[i]);
            };
            Ints mins[4];
            unroll<4>([&](int i) ALWAYS_INLINE { mins[i] = bit_field<4>(word(i), 0x0f); });
            subtract_mins(p, mins, blocks[p]->min_scale, tokens);
            unroll<16>([&](auto i) ALWAYS_INLINE {
                factors[p][i] = spread_byte<i % 4>(bit_field<0>(word(i / 4), 0x0f));
            });
        });
        add_steps<2>(
            blocks, tokens,
            [&](int p, int step, int run) ALWAYS_INLINE { return factors[p][2 * step + run]; },
            [](int, int, int) ALWAYS_INLINE { return splat(0); });
    }

    template <ggml::Type Type, int Bits, int ScaleBits, class Token>
    ALWAYS_INLINE void add_blocks(Blocks<HalfSteps<Type, Bits, ScaleBits>>& blocks,
                                  const Token* tokens) {
        Ints factors[Panels][16];
        unroll<Panels * 16>([&](auto i) ALWAYS_INLINE {
            const Ints scales = half_step_scales<i % 16 / 4>(blocks[i / 16]->half_step_scales);
            factors[i / 16][i % 16] = spread_byte<i % 4>(scales);
        });
        add_steps<2>(
            blocks, tokens,
            [&](int p, int step, int run) ALWAYS_INLINE { return factors[p][2 * step + run]; },
            [&](int t, int step, int run)
                ALWAYS_INLINE { return splat(tokens[t].starts[2 * step + run]); });
    }

    template <class Token>
    ALWAYS_INLINE void add_blocks(Blocks<TabulatedSteps>& blocks, const Token* tokens) {
        constexpr int kRuns = kParts<kNonLinear.bits>;
        Ints factors[Panels][8];
        unroll<Panels * 8>([&](auto i) ALWAYS_INLINE {
            factors[i / 8][i % 8] = spread_byte<i % 4>(step_scales<i % 8 / 4>(*blocks[i / 8]));
        });
        add_steps<kRuns>(
            blocks, tokens,
            [&](int p, int step, int run) ALWAYS_INLINE {
                // A high nibble counts sixteen times, in each half of a narrow sum.
                const Ints factor = factors[p][step];
                return run + 1 < kRuns ? shift_left<4>(bit_and(factor, splat(0x0fff0fff))) : factor;
            },
            [&](int t, int step, int run)
                ALWAYS_INLINE { return splat(run ? 0 : tokens[t].starts[step]); });
    }

    template <ggml::Type Type, class Value, class Token>
    ALWAYS_INLINE void add_blocks(Blocks<Unquantized<Type, Value>>& blocks, const Token* tokens) {
        ahead.cover<Panels * sizeof *blocks[0]>();
        // A sum of its own for each block lets the CPU work on several blocks at once.
        Floats sums[Panels][Tokens];
        each_sum([&](int p, int t) ALWAYS_INLINE { sums[p][t] = splat(0.0f); });
        unroll<16>([&](int column) ALWAYS_INLINE {
            Floats weights[Panels];
            unroll<Panels>([&](int p) ALWAYS_INLINE {
                const Value* values = blocks[p]->columns[column];
                if constexpr (Type == ggml::Type::F32) weights[p] = load_floats(values);
                if constexpr (Type == ggml::Type::F16) weights[p] = load_halves(values);
                if constexpr (Type == ggml::Type::BF16) {
                    weights[p] = as_floats(shift_left<16>(load_shorts(values)));
                }
            });
            each_sum([&](int p, int t) ALWAYS_INLINE {
                sums[p][t] = fma(weights[p], splat(tokens[t].floats[column]), sums[p][t]);
            });
        });
        each_sum([&](int p, int t) ALWAYS_INLINE { totals[p][t] = add(totals[p][t], sums[p][t]); });
    }
};

// Tokens that need several tiles fill each at least half, and all of those must be alike.
static_assert(kPairingTokens > kTileTokens || kPairingTokens <= (kTileTokens + 1) / 2);

template <class Block, int Tokens>
void multiply(const Tile& tile) {
    constexpr int kPanels = Tokens >= kPairingTokens ? 2 : 1;
    const auto* first = reinterpret_cast<const Block*>(tile.panel);
    // A last panel that has no partner stands in for it.
    const int64_t gap = tile.rows > kLanes ? tile.blocks : 0;
    const auto* tokens = reinterpret_cast<const Activations<Block>*>(tile.activations);
    Accumulator<kPanels, Tokens> accumulator;
    accumulator.ahead = {tile.prefetch};
    accumulator.each_sum([&](int p, int t)
                             ALWAYS_INLINE { accumulator.totals[p][t] = splat(0.0f); });
    for (int64_t i = 0; i < tile.blocks; ++i) {
        const Block* blocks[kPanels];
        unroll<kPanels>([&](int p) ALWAYS_INLINE { blocks[p] = first + p * gap + i; });
        accumulator.add_blocks(blocks, tokens + i * Tokens);
    }
    accumulator.each_sum([&](int p, int t) ALWAYS_INLINE {
        if (const int rows = tile.rows - p * kLanes; p == 0 || rows > 0) {
            store_first(tile.outputs[t] + tile.first_row + p * kLanes, accumulator.totals[p][t],
                        rows);
        }
    });
}

template <class Block, int... Index>
constexpr ProductKernel product_kernel(std::integer_sequence<int, Index...>) {
    return {
        Block::kType, sizeof(Activations<Block>), quantize<Block>, {multiply<Block, Index + 1>...}};
}

template <class... Block>
const ProductKernel* find_product(FormatList<Block...>, ggml::Type type) {
    static constexpr ProductKernel kernels[] = {
        product_kernel<Block>(std::make_integer_sequence<int, kTileTokens>{})...};
    for (const ProductKernel& kernel : kernels) {
        if (kernel.type == type) return &kernel;
    }
    return nullptr;
}

}  // namespace
}  // namespace paceline
