// The matrix product's arithmetic: one panel against a tile of tokens.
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
        unroll<kStreams * kLines>([&](int i) ALWAYS_INLINE {
            prefetch(ahead.start + i / kLines * gap + i % kLines * kCacheLine);
        });
        ahead.start += advance;
    }
};

template <int Tokens>
struct Accumulator {
    Floats totals[Tokens];
    Prefetcher ahead;

    template <class Body>
    ALWAYS_INLINE static void each_token(Body body) {
        unroll<Tokens>(body);
    }

    // The inner loop: Count quads of weights, from First on, against every token's bytes.
    template <int First, int Count, class Token, class QuadAt>
    ALWAYS_INLINE static void dot(Ints (&partials)[Tokens], const Token* tokens, int step,
                                  QuadAt quad_at) {
        unroll<Count>([&](auto i) ALWAYS_INLINE {
            const Ints weights = quad_at(std::integral_constant<int, First + i>{});
            each_token([&](int t) ALWAYS_INLINE {
                const int8_t* quad = tokens[t].bytes + step * kStepValues + (First + i) * 4;
                partials[t] = dot_bytes(partials[t], weights, quad);
            });
        });
    }

    template <class Token>
    ALWAYS_INLINE void add_sums(const Ints (&sums)[Tokens], Floats scale, const Token* tokens) {
        each_token([&](int t) ALWAYS_INLINE {
            totals[t] = fma(to_floats(sums[t]), mul(scale, splat(tokens[t].scale)), totals[t]);
        });
    }

    // A block of one step. `quad_at(q, part)` gives a part of the bits of a quad's codes.
    template <int Bits, class Block, class Token, class QuadAt>
    ALWAYS_INLINE void add_step(const Block& block, const Token* tokens, QuadAt quad_at) {
        ahead.cover<sizeof block>();
        Ints sums[Tokens];
        each_token([&](int t) ALWAYS_INLINE { sums[t] = splat(0); });
        unroll<kParts<Bits>>([&](auto part) ALWAYS_INLINE {
            // Loading the bytes again is cheaper than keeping all of their splats on the stack.
            if constexpr (part > 0) asm("" : "+r"(tokens));
            Ints partials[Tokens];
            each_token([&](int t)
                           ALWAYS_INLINE { partials[t] = splat(part ? 0 : tokens[t].starts[0]); });
            dot<0, 8>(partials, tokens, 0, [&](auto q) ALWAYS_INLINE { return quad_at(q, part); });
            each_token([&](int t) ALWAYS_INLINE {
                sums[t] = add_scaled<(part + 1 < kParts<Bits> ? 16 : 1)>(sums[t], partials[t]);
            });
        });
        add_sums(sums, load_scales(block.scale), tokens);
    }

    template <ggml::Type Type, int Bits, class Token>
    ALWAYS_INLINE void add_block(const Symmetric<Type, Bits>& block, const Token* tokens) {
        add_step<Bits>(block, tokens, [&](auto q, auto part) ALWAYS_INLINE {
            return part_of<Bits, part>(unpack<q>(block.codes));
        });
    }

    template <ggml::Type Type, const Levels& Table, class Scales, class Token>
    ALWAYS_INLINE void add_block(const Tabulated<Type, Table, Scales>& block, const Token* tokens) {
        add_step<Table.bits>(block, tokens, [&](auto q, auto part) ALWAYS_INLINE {
            return part_of_levels<Table, part>(unpack<q>(block.codes));
        });
    }

    // Adds up a block's steps, each in Runs with a factor and a starting value of their own. The
    // runs share the step's quads out, unless they take the parts of a table's levels.
    template <int Runs, class Block, class Token, class FactorAt, class StartAt>
    ALWAYS_INLINE void add_steps(const Block& block, const Token* tokens, FactorAt factor_at,
                                 StartAt start_at) {
        constexpr bool kTabulated = std::is_same_v<Block, TabulatedSteps>;
        constexpr int kRunQuads = kTabulated ? kStepQuads : kStepQuads / Runs;
        Ints sums[Tokens];
        each_token([&](int t) ALWAYS_INLINE { sums[t] = splat(0); });
#pragma GCC unroll 1  // unrolled, the loop outgrows the CPU's cache of decoded instructions
        for (int step = 0; step < 8; ++step) {
            ahead.cover<sizeof block / 8>();
            unroll<Runs>([&](auto run) ALWAYS_INLINE {
                if constexpr (kTabulated && run > 0) asm("" : "+r"(tokens));
                Ints partials[Tokens];
                each_token([&](int t) ALWAYS_INLINE { partials[t] = start_at(t, step, run); });
                dot<run * kRunQuads % kStepQuads, kRunQuads>(
                    partials, tokens, step, [&](auto q) ALWAYS_INLINE {
                        const Ints codes = unpack<q>(block.codes[step]);
                        if constexpr (kTabulated) return part_of_levels<kNonLinear, run>(codes);
                        return codes;
                    });
                each_token([&](int t) ALWAYS_INLINE {
                    sums[t] = add_scaled(sums[t], partials[t], factor_at(step, run));
                });
            });
        }
        add_sums(sums, load_halves(block.scale), tokens);
    }

    template <int Count, class Token>
    ALWAYS_INLINE void subtract_mins(const Ints (&mins)[Count], const Halves& scale,
                                     const Token* tokens) {
        Ints sums[Tokens];
        each_token([&](int t) ALWAYS_INLINE { sums[t] = splat(0); });
        unroll<2 * Count>([&](auto i) ALWAYS_INLINE {
            const Ints pair = bit_and(shift_right<i % 2 * 8>(mins[i / 2]), splat(0x00ff00ff));
            each_token([&](int t) ALWAYS_INLINE {
                sums[t] = dot_shorts(sums[t], pair, splat_word(tokens[t].sums + 2 * i));
            });
        });
        add_sums(sums, negate(load_halves(scale)), tokens);
    }

    template <ggml::Type Type, int Bits, class Token>
    ALWAYS_INLINE void add_block(const WithMins<Type, Bits>& block, const Token* tokens) {
        const Ints first = load_ints(block.step_factors[0]);
        const Ints second = load_ints(block.step_factors[1]);
        const Ints third = load_ints(block.step_factors[2]);
        const Ints scales[] = {bit_field<0>(first, 0x3f),
                               bit_or(bit_field<0>(third, 0x0f), bit_field<2>(first, 0x30))};
        const Ints mins[] = {bit_field<0>(second, 0x3f),
                             bit_or(bit_field<4>(third, 0x0f), bit_field<2>(second, 0x30))};
        subtract_mins(mins, block.min_scale, tokens);

        Ints factors[8];
        unroll<8>([&](auto i) ALWAYS_INLINE { factors[i] = spread_byte<i % 4>(scales[i / 4]); });
        // A narrow sum holds eight quads of 4-bit codes, but only four of 5-bit ones.
        add_steps<(kNarrowSums && Bits == 5 ? 2 : 1)>(
            block, tokens, [&](int step, int) ALWAYS_INLINE { return factors[step]; },
            [](int, int, int) ALWAYS_INLINE { return splat(0); });
    }

    template <class Token>
    ALWAYS_INLINE void add_block(const TwoBit& block, const Token* tokens) {
        const auto word = [&](int i)
                              ALWAYS_INLINE { return load_ints(block.half_step_factors[i]); };
        Ints mins[4], factors[16];
        unroll<4>([&](int i) ALWAYS_INLINE { mins[i] = bit_field<4>(word(i), 0x0f); });
        subtract_mins(mins, block.min_scale, tokens);
        unroll<16>([&](auto i) ALWAYS_INLINE {
            factors[i] = spread_byte<i % 4>(bit_field<0>(word(i / 4), 0x0f));
        });
        add_steps<2>(
            block, tokens, [&](int step, int run) ALWAYS_INLINE { return factors[2 * step + run]; },
            [](int, int, int) ALWAYS_INLINE { return splat(0); });
    }

    template <ggml::Type Type, int Bits, int ScaleBits, class Token>
    ALWAYS_INLINE void add_block(const HalfSteps<Type, Bits, ScaleBits>& block,
                                 const Token* tokens) {
        Ints factors[16];
        unroll<16>([&](auto i) ALWAYS_INLINE {
            factors[i] = spread_byte<i % 4>(half_step_scales<i / 4>(block.half_step_scales));
        });
        add_steps<2>(
            block, tokens, [&](int step, int run) ALWAYS_INLINE { return factors[2 * step + run]; },
            [&](int t, int step, int run)
                ALWAYS_INLINE { return splat(tokens[t].starts[2 * step + run]); });
    }

    template <class Token>
    ALWAYS_INLINE void add_block(const TabulatedSteps& block, const Token* tokens) {
        constexpr int kRuns = kParts<kNonLinear.bits>;
        Ints factors[8];
        unroll<8>([&](auto i) ALWAYS_INLINE {
            factors[i] = spread_byte<i % 4>(step_scales<i / 4>(block));
        });
        add_steps<kRuns>(
            block, tokens,
            [&](int step, int run) ALWAYS_INLINE {
                // A high nibble counts sixteen times, in each half of a narrow sum.
                const Ints factor = factors[step];
                return run + 1 < kRuns ? shift_left<4>(bit_and(factor, splat(0x0fff0fff))) : factor;
            },
            [&](int t, int step, int run)
                ALWAYS_INLINE { return splat(run ? 0 : tokens[t].starts[step]); });
    }

    template <ggml::Type Type, class Value, class Token>
    ALWAYS_INLINE void add_block(const Unquantized<Type, Value>& block, const Token* tokens) {
        ahead.cover<sizeof block>();
        // A sum of its own for each block lets the CPU work on several blocks at once.
        Floats sums[Tokens];
        each_token([&](int t) ALWAYS_INLINE { sums[t] = splat(0.0f); });
        unroll<16>([&](int column) ALWAYS_INLINE {
            const Value* values = block.columns[column];
            Floats weights;
            if constexpr (Type == ggml::Type::F32) weights = load_floats(values);
            if constexpr (Type == ggml::Type::F16) weights = load_halves(values);
            if constexpr (Type == ggml::Type::BF16) {
                weights = as_floats(shift_left<16>(load_shorts(values)));
            }
            each_token([&](int t) ALWAYS_INLINE {
                sums[t] = fma(weights, splat(tokens[t].floats[column]), sums[t]);
            });
        });
        each_token([&](int t) ALWAYS_INLINE { totals[t] = add(totals[t], sums[t]); });
    }
};

template <class Block, int Tokens>
void multiply(const Tile& tile) {
    const auto* blocks = reinterpret_cast<const Block*>(tile.panel);
    const auto* tokens = reinterpret_cast<const Activations<Block>*>(tile.activations);
    Accumulator<Tokens> accumulator;
    accumulator.ahead = {tile.prefetch};
    unroll<Tokens>([&](int t) ALWAYS_INLINE { accumulator.totals[t] = splat(0.0f); });
    for (int64_t i = 0; i < tile.blocks; ++i) accumulator.add_block(blocks[i], tokens + i * Tokens);
    unroll<Tokens>([&](int t) ALWAYS_INLINE {
        store_first(tile.outputs[t] + tile.first_row, accumulator.totals[t], tile.rows);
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
