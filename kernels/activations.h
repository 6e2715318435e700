// A token's activations, in the form that each panel layout multiplies by.
//
// They are quantized by token and block, so no token's rounding depends on its neighbours.
#pragma once

#include <algorithm>
#include <array>

#include "common.h"

namespace paceline {
namespace {

template <class Block>
struct Activations;

// Writes Count values as bytes from -127 to 127, keeps them in `codes` too, and returns the scale.
template <int Count>
ALWAYS_INLINE inline float quantize_values(const float* values, int8_t* bytes,
                                           Ints (&codes)[Count / kLanes]) {
    Floats magnitudes[Count / kLanes];
    for (int i = 0; i < Count / kLanes; ++i) magnitudes[i] = abs(load_floats(values + i * kLanes));
    for (int half = Count / kLanes / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) magnitudes[i] = max(magnitudes[i], magnitudes[half + i]);
    }
    const float largest = max_of(magnitudes[0]);
    const Floats inverse = splat(largest > 1e-30f ? 127.0f / largest : 0.0f);
    for (int i = 0; i < Count; i += kLanes) {
        codes[i / kLanes] = round_to_ints(mul(load_floats(values + i), inverse));
        store_bytes(bytes + i, codes[i / kLanes]);
    }
    return largest / 127.0f;
}

template <int RunValues>
inline Ints add_run(const Ints* codes, int run) {
    return RunValues == kLanes ? codes[run] : add(codes[2 * run], codes[2 * run + 1]);
}

// Lane r has the sum of `term(code)` over run r. Such small whole numbers add up exactly.
template <int RunValues, class Term>
ALWAYS_INLINE inline Floats add_runs(const Ints (&codes)[16], Term term) {
    Floats quarters[4];
    unroll<4>([&](int j) ALWAYS_INLINE {
        Floats runs[4];
        unroll<4>([&](int i) ALWAYS_INLINE {
            const Ints* run = codes + (4 * i + j) * RunValues / kLanes % 16;
            runs[i] = term(to_floats(run[0]));
            if constexpr (RunValues > kLanes) runs[i] = add(runs[i], term(to_floats(run[1])));
        });
        quarters[j] = fold_vectors(runs);
    });
    return fold_quarters(quarters);
}

template <int RunValues>
ALWAYS_INLINE inline Ints sums_of_runs(const Ints (&codes)[16]) {
    return round_to_ints(add_runs<RunValues>(codes, [](Floats x) { return x; }));
}

// Whether each run's product fits in 16 bits, whichever weights from Lowest to Highest it meets.
template <int RunValues, int Lowest, int Highest>
ALWAYS_INLINE inline bool are_short(const Ints (&codes)[16]) {
    constexpr int kLargest = std::max(-Lowest, Highest);
    if constexpr (!kScalesShorts) return false;
    if constexpr (kLargest * 127 * RunValues <= INT16_MAX) return true;
    Floats largest = add_runs<RunValues>(codes, [](Floats x) { return abs(x); });
    if constexpr (Lowest == 0) {  // then only the codes of one sign can add up
        largest = mul(add(largest, abs(to_floats(sums_of_runs<RunValues>(codes)))), splat(0.5f));
    }
    return !greater(largest, splat(float{INT16_MAX / kLargest}));
}

// Weight codes are stored with `offset` added. A partial sum that starts from this value ends as
// if they were not. Narrow sums may wrap around on the way, as long as the result fits.
inline int32_t cancel_offset(int offset, Ints activations) {
    if constexpr (!kNarrowSums) return -offset * sum_of(activations);
    static constexpr int32_t kHalfOfLane[kLanes] = {1, 1, 65536, 65536, 1, 1, 65536, 65536,
                                                    1, 1, 65536, 65536, 1, 1, 65536, 65536};
    const int32_t both = -offset * sum_of(mul(activations, load_ints(kHalfOfLane)));
    return both + (both & 0x8000) * 2;  // a negative low half has borrowed from the high one
}

// What is added to the weights that `dot_bytes` gets. Narrow sums take 8-bit codes a nibble at a
// time, and the offset lies in the high one.
constexpr int code_offset(int bits) {
    if (bits < 8) return 1 << (bits - 1);
    return kNarrowSums ? 8 : kSignedCodes ? 0 : 128;
}

// For weights whose codes have an offset: where the sum of each run of values starts.
template <int Values, int RunValues, int Bits>
struct WithStarts {
    static constexpr bool kMayBeShort = (Values > kStepValues) && Bits < 8;

    int8_t bytes[Values];
    int32_t starts[Values / RunValues];
    float scale;
    struct Never {};
    [[no_unique_address]] std::conditional_t<kMayBeShort, bool, Never> has_short_sums;

    // Where runs take the parts of the codes, the first has all of the offset.
    ALWAYS_INLINE Ints start(int step, int run) const {
        if constexpr (RunValues < kStepValues) return splat(starts[2 * step + run]);
        return splat(run ? 0 : starts[step]);
    }

    void fill(const float* values, int) {
        Ints codes[Values / kLanes];
        scale = quantize_values<Values>(values, bytes, codes);
        if constexpr (Values > kStepValues && !kNarrowSums) {
            const Ints all = mul(sums_of_runs<RunValues>(codes), splat(-code_offset(Bits)));
            std::memcpy(starts, &all, sizeof starts);
        } else {
            for (int run = 0; run < Values / RunValues; ++run) {
                starts[run] = cancel_offset(code_offset(Bits), add_run<RunValues>(codes, run));
            }
        }
        if constexpr (kMayBeShort) {
            has_short_sums = are_short<RunValues, -(1 << (Bits - 1)), (1 << (Bits - 1)) - 1>(codes);
        }
    }
};

// For weights with a min in each run of values: what to multiply it by.
template <int RunValues, int Bits>
struct WithSums {
    static constexpr bool kMayBeShort = true;

    int8_t bytes[256];
    int16_t sums[256 / RunValues];  // in the order in which the mins are unpacked
    float scale;
    bool has_short_sums;

    ALWAYS_INLINE static Ints start(int, int) { return empty_sum(); }

    void fill(const float* values, int) {
        Ints codes[16];
        scale = quantize_values<256>(values, bytes, codes);
        const auto by_run =
            std::bit_cast<std::array<int32_t, kLanes>>(sums_of_runs<RunValues>(codes));
        for (int run = 0; run < 256 / RunValues; ++run) {
            sums[run / 4 * 4 + kInPairs[run % 4]] = by_run[run];
        }
        has_short_sums = are_short<RunValues, 0, (1 << Bits) - 1>(codes);
    }
};

template <ggml::Type Type, int Bits>
struct Activations<Symmetric<Type, Bits>> : WithStarts<32, 32, Bits> {};
template <ggml::Type Type, const Levels& Table, class Scales>
struct Activations<Tabulated<Type, Table, Scales>> : WithStarts<32, 32, Table.bits> {};
template <>
struct Activations<TabulatedSteps> : WithStarts<256, 32, kNonLinear.bits> {};
template <ggml::Type Type, int Bits, int ScaleBits>
struct Activations<HalfSteps<Type, Bits, ScaleBits>> : WithStarts<256, 16, Bits> {};
template <ggml::Type Type, int Bits>
struct Activations<WithMins<Type, Bits>> : WithSums<32, Bits> {};
template <>
struct Activations<TwoBit> : WithSums<16, 2> {};

template <ggml::Type Type, class Value>
struct Activations<Unquantized<Type, Value>> {
    float floats[16];

    void fill(const float* values, int count) {
        for (int i = 0; i < 16; ++i) floats[i] = i < count ? values[i] : 0.0f;
    }
};

template <class Block>
void quantize(const float* values, int64_t count, char* activations, size_t block_stride) {
    for (int64_t i = 0; i < count; i += Block::kValues, activations += block_stride) {
        const int present = count - i < Block::kValues ? count - i : Block::kValues;
        reinterpret_cast<Activations<Block>*>(activations)->fill(values + i, present);
    }
}

}  // namespace
}  // namespace paceline
