// From a panel's packed fields to vectors of bytes.
#pragma once

#include <array>

#include "common.h"

namespace paceline {
namespace {

constexpr int32_t each_byte(uint8_t byte) { return 0x01010101u * byte; }

// The bits of `mask` in each byte, after moving the byte down by Shift bits (up, if negative).
template <int Shift>
ALWAYS_INLINE inline Ints bit_field(Ints words, uint8_t mask) {
    if constexpr (Shift > 0) words = shift_right<Shift>(words);
    if constexpr (Shift < 0) words = shift_left<-Shift>(words);
    return bit_and(words, splat(each_byte(mask)));
}

template <int Quad, int Bits>
ALWAYS_INLINE inline Ints unpack(const Codes<Bits>& codes) {
    constexpr int kLow = Codes<Bits>::kLowBits, kHigh = Codes<Bits>::kHighBits;
    const Ints words = load_ints(codes.words[Quad * kLow / 8]);
    if constexpr (Bits == 8) return words;
    const Ints low = bit_field<Quad * kLow % 8>(words, (1 << kLow) - 1);
    if constexpr (kHigh > 0) {
        const Ints high = load_ints(codes.words[kLow + Quad * kHigh / 8]);
        return bit_or(low, bit_field<Quad * kHigh % 8 - kLow>(high, (1 << Bits) - (1 << kLow)));
    }
    return low;
}

// Codes go to `dot_bytes` whole, except that narrow sums take the nibbles of a byte in turn.
template <int Bits>
constexpr int kParts = Bits == 8 && kNarrowSums ? 2 : 1;

template <int Bits, int Part>
ALWAYS_INLINE inline Ints part_of(Ints codes) {
    if constexpr (kParts<Bits> == 2) return bit_field<4 - 4 * Part>(codes, 0x0f);
    if constexpr (Bits == 8 && kSignedCodes) return bit_xor(codes, splat(each_byte(0x80)));
    return codes;
}

// The same for the levels that 4-bit codes stand for.
template <const Levels& Table, int Part>
ALWAYS_INLINE inline Ints part_of_levels(Ints codes) {
    static constexpr auto kBytes = [] {
        std::array<uint8_t, 16> bytes;
        for (int i = 0; i < 16; ++i) {
            bytes[i] = Table.values[i] + (1 << (Table.bits - 1));
            if (kParts<Table.bits> == 2) bytes[i] = bytes[i] >> (4 - 4 * Part) & 0x0f;
            if (Table.bits == 8 && kSignedCodes) bytes[i] ^= 0x80;
        }
        return bytes;
    }();
    return look_up(&kBytes[0], codes);
}

inline Floats load_scales(const Halves& scales) { return load_halves(scales); }
inline Floats load_scales(const Exponents& exponents) {
    return mul(as_floats(shift_right<1>(shift_left<24>(load_bytes(exponents)))), splat(0.5f));
}

// Four signed bytes, from six bits each that are 32 too large.
ALWAYS_INLINE inline Ints less_32(Ints low, Ints top) {
    return bit_xor(add(bit_or(low, top), splat(each_byte(128 - 32))), splat(each_byte(0x80)));
}

// Those from 4 * Word on, as signed bytes.
template <int Word>
ALWAYS_INLINE inline Ints half_step_scales(const Words (&bytes)[4]) {
    return load_ints(bytes[Word]);
}
template <int Word>
ALWAYS_INLINE inline Ints half_step_scales(const Words (&six_bits)[3]) {
    return less_32(bit_field<Word / 2 * 4>(load_ints(six_bits[Word % 2]), 0x0f),
                   bit_field<2 * Word - 4>(load_ints(six_bits[2]), 0x30));
}
template <int Word>
ALWAYS_INLINE inline Ints step_scales(const TabulatedSteps& block) {
    const Ints tops = load_shorts(block.step_scale_tops);
    return less_32(bit_field<4 * Word>(load_ints(block.step_scales), 0x0f),
                   bit_field<2 * Word - 4>(bit_or(tops, shift_left<12>(tops)), 0x30));
}

}  // namespace
}  // namespace paceline
