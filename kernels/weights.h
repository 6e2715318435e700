// A block of a panel as the arithmetic takes it, whatever its format.
//
// A block has steps of 32 columns, and a step has runs: quads of codes whose products are added up
// before they are multiplied by a whole-numbered factor. The runs share the step's quads out,
// unless they take the parts of its codes.
#pragma once

#include "unpack.h"

namespace paceline {
namespace {

// Each has `read`, which takes a block's scales apart. Its codes are unpacked as they are asked
// for.
template <class Block>
struct Weights;

template <int Steps, int Runs, int RunQuads, int MinPairs = 0>
struct Shape {
    static constexpr int kSteps = Steps, kRuns = Runs, kRunQuads = RunQuads, kMinPairs = MinPairs;
};

// Bytes as the pairs of shorts that meet a token's sums.
template <int Pair>
ALWAYS_INLINE inline Ints pair_from(Ints bytes) {
    return bit_and(shift_right<Pair * 8>(bytes), splat(0x00ff00ff));
}

template <class Block, int Bits>
struct OneStep : Shape<1, kParts<Bits>, kStepQuads> {
    const Block* block;
    Floats scale;

    ALWAYS_INLINE void read(const Block& source) {
        block = &source;
        scale = load_scales(source.scale);
    }
    // Only narrow sums have parts, and a high nibble counts sixteen times in each of their halves.
    ALWAYS_INLINE static Ints factor(int, int run) {
        return splat((run + 1 < kParts<Bits> ? 16 : 1) * 0x10001);
    }
};

template <ggml::Type Type, int Bits>
struct Weights<Symmetric<Type, Bits>> : OneStep<Symmetric<Type, Bits>, Bits> {
    template <int Run, int Quad>
    ALWAYS_INLINE Ints quad(int) const {
        return part_of<Bits, Run>(unpack<Quad>(this->block->codes));
    }
};

template <ggml::Type Type, const Levels& Table, class Scales>
struct Weights<Tabulated<Type, Table, Scales>>
    : OneStep<Tabulated<Type, Table, Scales>, Table.bits> {
    template <int Run, int Quad>
    ALWAYS_INLINE Ints quad(int) const {
        return part_of_levels<Table, Run>(unpack<Quad>(this->block->codes));
    }
};

// Runs that share a step out, with Factors to a step.
template <class Block, int Runs, int Factors, int MinPairs = 0>
struct EightSteps : Shape<8, Runs, kStepQuads / Runs, MinPairs> {
    const Block* block;
    Floats scale;
    Ints factors[8 * Factors];

    ALWAYS_INLINE void read(const Block& source) {
        block = &source;
        scale = load_halves(source.scale);
    }
    ALWAYS_INLINE Ints factor(int step, int run) const {
        return factors[step * Factors + run % Factors];
    }
    template <int Run, int Quad>
    ALWAYS_INLINE Ints quad(int step) const {
        return unpack<Run * kStepQuads / Runs + Quad>(block->codes[step]);
    }
};

// A narrow sum holds eight quads of 4-bit codes, but only four of 5-bit ones.
template <ggml::Type Type, int Bits>
struct Weights<WithMins<Type, Bits>>
    : EightSteps<WithMins<Type, Bits>, kNarrowSums && Bits == 5 ? 2 : 1, 1, 4> {
    Floats min_scale;  // negated
    Ints mins[4];

    ALWAYS_INLINE void read(const WithMins<Type, Bits>& source) {
        Weights::EightSteps::read(source);
        min_scale = negate(load_halves(source.min_scale));
        const Ints first = load_ints(source.step_factors[0]);
        const Ints second = load_ints(source.step_factors[1]);
        const Ints third = load_ints(source.step_factors[2]);
        const Ints scales[] = {bit_field<0>(first, 0x3f),
                               bit_or(bit_field<0>(third, 0x0f), bit_field<2>(first, 0x30))};
        const Ints bytes[] = {bit_field<0>(second, 0x3f),
                              bit_or(bit_field<4>(third, 0x0f), bit_field<2>(second, 0x30))};
        unroll<4>([&](auto i) ALWAYS_INLINE { mins[i] = pair_from<i % 2>(bytes[i / 2]); });
        unroll<8>([&](auto i)
                      ALWAYS_INLINE { this->factors[i] = spread_byte<i % 4>(scales[i / 4]); });
    }
};

template <>
struct Weights<TwoBit> : EightSteps<TwoBit, 2, 2, 8> {
    Floats min_scale;  // negated
    Ints mins[8];

    ALWAYS_INLINE void read(const TwoBit& source) {
        EightSteps::read(source);
        min_scale = negate(load_halves(source.min_scale));
        const auto word = [&](int i)
                              ALWAYS_INLINE { return load_ints(source.half_step_factors[i]); };
        unroll<8>([&](auto i) ALWAYS_INLINE {
            mins[i] = pair_from<i % 2>(bit_field<4>(word(i / 2), 0x0f));
        });
        unroll<16>([&](auto i) ALWAYS_INLINE {
            factors[i] = spread_byte<i % 4>(bit_field<0>(word(i / 4), 0x0f));
        });
    }
};

template <ggml::Type Type, int Bits, int ScaleBits>
struct Weights<HalfSteps<Type, Bits, ScaleBits>>
    : EightSteps<HalfSteps<Type, Bits, ScaleBits>, 2, 2> {
    ALWAYS_INLINE void read(const HalfSteps<Type, Bits, ScaleBits>& source) {
        Weights::EightSteps::read(source);
        unroll<16>([&](auto i) ALWAYS_INLINE {
            Ints& factor = this->factors[i];
            factor = spread_byte<i % 4>(half_step_scales<i / 4>(source.half_step_scales));
            // As a short, it must not meet the upper half of a sum.
            if constexpr (kScalesShorts) factor = bit_and(factor, splat(0xffff));
        });
    }
};

template <>
struct Weights<TabulatedSteps> : EightSteps<TabulatedSteps, 1, 1> {
    static constexpr int kRuns = kParts<kNonLinear.bits>;

    ALWAYS_INLINE void read(const TabulatedSteps& source) {
        EightSteps::read(source);
        unroll<8>([&](auto i) ALWAYS_INLINE {
            factors[i] = spread_byte<i % 4>(step_scales<i / 4>(source));
        });
    }
    // A high nibble counts sixteen times, in each half of a narrow sum.
    ALWAYS_INLINE Ints factor(int step, int run) const {
        const Ints whole = factors[step];
        return run + 1 < kRuns ? shift_left<4>(bit_and(whole, splat(0x0fff0fff))) : whole;
    }
    template <int Run, int Quad>
    ALWAYS_INLINE Ints quad(int step) const {
        return part_of_levels<kNonLinear, Run>(unpack<Quad>(block->codes[step]));
    }
};

// Floats have a column in place of each quad.
template <ggml::Type Type, class Value>
struct Weights<Unquantized<Type, Value>> : Shape<1, 1, 16> {
    const Unquantized<Type, Value>* block;

    ALWAYS_INLINE void read(const Unquantized<Type, Value>& source) { block = &source; }
    ALWAYS_INLINE Floats column(int index) const {
        const Value* values = block->columns[index];
        if constexpr (Type == ggml::Type::F32) return load_floats(values);
        if constexpr (Type == ggml::Type::F16) return load_halves(values);
        return as_floats(shift_left<16>(load_shorts(values)));
    }
};

}  // namespace
}  // namespace paceline
