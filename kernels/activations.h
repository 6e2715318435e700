// A token's activations, in the form that each panel layout multiplies by.
//
// They are quantized by token and block, so no token's rounding depends on its neighbours.
#pragma once

#include "common.h"

namespace paceline {
namespace {

template <class Block>
struct Activations;

// Writes Count values as bytes from -127 to 127, keeps them in `codes` too, and returns the scale.
template <int Count>
inline float quantize_values(const float* values, int8_t* bytes, Ints (&codes)[Count / kLanes]) {
    Floats magnitudes = splat(0.0f);
    for (int i = 0; i < Count; i += kLanes)
        magnitudes = max(magnitudes, abs(load_floats(values + i)));
    const float largest = max_of(magnitudes);
    const Floats inverse = splat(largest > 1e-30f ? 127.0f / largest : 0.0f);
    for (int i = 0; i < Count; i += kLanes) {
        codes[i / kLanes] = round_to_ints(mul(load_floats(values + i), inverse));
        store_bytes(bytes + i, codes[i / kLanes]);
    }
    return largest / 127.0f;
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

template <ggml::Type Type, int Bits>
struct Activations<Symmetric<Type, Bits>> {
    // Narrow sums take 8-bit codes a nibble at a time, and the offset lies in the high one.
    static constexpr int kOffset = Bits == 8 && kNarrowSums ? 8 : 1 << (Bits - 1);

    int8_t bytes[32];
    int32_t start;
    float scale;

    void fill(const float* values, int) {
        Ints codes[2];
        scale = quantize_values<32>(values, bytes, codes);
        start = cancel_offset(kOffset, add(codes[0], codes[1]));
    }
};

template <ggml::Type Type, int Bits>
struct Activations<WithMins<Type, Bits>> {
    int8_t bytes[256];
    int16_t step_sums[8];  // in the order in which the mins are unpacked
    float scale;

    void fill(const float* values, int) {
        static constexpr int kOrder[] = {0, 2, 1, 3, 4, 6, 5, 7};
        Ints codes[16];
        scale = quantize_values<256>(values, bytes, codes);
        for (int step = 0; step < 8; ++step) {
            step_sums[kOrder[step]] = sum_of(add(codes[2 * step], codes[2 * step + 1]));
        }
    }
};

template <>
struct Activations<SixBit> {
    int8_t bytes[256];
    int32_t starts[16];
    float scale;

    void fill(const float* values, int) {
        Ints codes[16];
        scale = quantize_values<256>(values, bytes, codes);
        for (int i = 0; i < 16; ++i) starts[i] = cancel_offset(32, codes[i]);
    }
};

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
