// The vocabulary of the kernels without intrinsics: vectors of 16 lanes and what can be done to
// them. This header is the definition. Every other instruction set has to give the same bits.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace paceline {
namespace {

constexpr int kTileTokens = 2;
// The tile of a batch, which is any more tokens than that.
constexpr int kBatchPanels = 1, kBatchTileTokens = 2;
constexpr int kValueSums = 1;  // Doubles that attention keeps in registers at a time

// Whether `dot_bytes` adds up in the two 16-bit halves of a lane, which soon fill up, or in all of
// its 32 bits.
constexpr bool kNarrowSums = true;
// Whether sums of 32 bits are scaled faster by `dot_shorts`, when they happen to fit in 16.
constexpr bool kScalesShorts = false;
// Whether it reads a code of 128 or more as negative.
constexpr bool kSignedCodes = false;

// The compiler maps these onto whatever vector unit the target has, such as NEON or SSE2.
template <class T, int Count = 16>
struct VectorOf {
    typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
template <class T, int Count = 16>
using Vector = typename VectorOf<T, Count>::Type;

using Ints = Vector<uint32_t>;
using Floats = Vector<float>;
using Doubles = Vector<double>;
using SignedInts = Vector<int32_t>;
using Shorts = Vector<uint16_t, 32>;
using SignedShorts = Vector<int16_t, 32>;

template <class To>
inline To bits_at(const void* source) {
    To value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

// For what has no operator. Inlined into every tile, these loops take minutes to compile.
#define BY_LANE __attribute__((noinline, unused))

template <class Result, class LaneAt>
inline Result each(LaneAt lane_at) {
    Result result{};
    for (int i = 0; i < 16; ++i) result[i] = lane_at(i);
    return result;
}

// Asks that a loaded vector stay in its register for all of its uses.
template <class Lanes>
inline Lanes held(Lanes x) {
    return x;
}

inline Ints splat(int32_t x) { return Ints{} + static_cast<uint32_t>(x); }
inline Floats splat(float x) { return x - Floats{}; }  // unlike a sum, keeps the sign of zero
inline Doubles splat(double x) { return x - Doubles{}; }

inline Ints as_ints(Floats x) { return Ints(x); }
inline Floats as_floats(Ints x) { return Floats(x); }
inline Floats to_floats(Ints x) { return __builtin_convertvector(SignedInts(x), Floats); }
inline Doubles to_doubles(Floats x) { return __builtin_convertvector(x, Doubles); }
BY_LANE Ints round_to_ints(Floats x) {
    return each<Ints>([&](int i) { return static_cast<uint32_t>(std::lrintf(x[i])); });
}

inline Ints load_ints(const void* source) { return bits_at<Ints>(source); }
inline Floats load_floats(const float* source) { return bits_at<Floats>(source); }
inline Doubles load_doubles(const double* source) { return bits_at<Doubles>(source); }
inline Ints load_shorts(const void* source) {
    return __builtin_convertvector(bits_at<Vector<uint16_t>>(source), Ints);
}
inline Ints load_bytes(const int8_t* source) {
    return __builtin_convertvector(bits_at<Vector<int8_t>>(source), Ints);
}
BY_LANE Floats load_halves(const void* source) {
    const Ints halves = load_shorts(source), shifted = (halves & 0x7fff) << 13;
    const Ints is_special = Ints(SignedInts(0x0f7fffff - shifted) >> 31);  // infinite, or NaN
    const Ints magnitude = as_ints(as_floats(shifted) * 0x1p112f) | (is_special & 0x7f800000);
    return as_floats(magnitude | (halves & 0x8000) << 16);
}
inline void store(float* target, Floats x) { std::memcpy(target, &x, sizeof x); }
inline void store(double* target, Doubles x) { std::memcpy(target, &x, sizeof x); }
inline void store_bytes(int8_t* target, Ints x) {
    const auto bytes = __builtin_convertvector(x, Vector<uint8_t>);
    std::memcpy(target, &bytes, sizeof bytes);
}

template <class Lanes>
inline Lanes add(Lanes a, Lanes b) {
    return a + b;
}
template <class Lanes>
inline Lanes mul(Lanes a, Lanes b) {
    return a * b;
}
inline Floats div(Floats a, Floats b) { return a / b; }
template <class Lanes>
BY_LANE Lanes fma(Lanes a, Lanes b, Lanes c) {
    return each<Lanes>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
BY_LANE Floats max(Floats a, Floats b) {
    return each<Floats>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}

inline Ints bit_and(Ints a, Ints b) { return a & b; }
inline Ints bit_or(Ints a, Ints b) { return a | b; }
inline Ints bit_xor(Ints a, Ints b) { return a ^ b; }
template <int N>
inline Ints shift_left(Ints x) {
    return x << N;
}
template <int N>
inline Ints shift_right(Ints x) {
    return x >> N;
}
inline Doubles set_lowest_bit(Doubles x) { return Doubles(Vector<uint64_t>(x) | 1); }

// Bit i is set if a[i] > b[i].
BY_LANE uint32_t greater(Floats a, Floats b) {
    uint32_t bits = 0;
    for (int i = 0; i < 16; ++i) bits |= uint32_t{a[i] > b[i]} << i;
    return bits;
}
BY_LANE Floats select(uint32_t bits, Floats set, Floats clear) {
    return each<Floats>([&](int i) { return bits >> i & 1 ? set[i] : clear[i]; });
}

BY_LANE float max_of(Floats x) {
    float result = x[0];
    for (int i = 1; i < 16; ++i) result = x[i] > result ? x[i] : result;
    return result;
}
BY_LANE int32_t sum_of(Ints x) {
    uint32_t result = 0;
    for (int i = 0; i < 16; ++i) result += x[i];
    return static_cast<int32_t>(result);
}

// Two steps of one fixed tree that sums sixteen vectors into a lane each. The first leaves four
// partial sums of its i-th argument in quarter i; the second sums quarter i of its j-th argument
// into lane 4i + j.
BY_LANE Floats fold_vectors(const Floats (&x)[4]) {
    return each<Floats>([&](int i) {
        const auto at = [&](int offset) { return x[i / 4][i % 4 + offset]; };
        return (at(0) + at(8)) + (at(4) + at(12));
    });
}
BY_LANE Floats fold_quarters(const Floats (&x)[4]) {
    return each<Floats>([&](int i) {
        const auto at = [&](int offset) { return x[i % 4][i / 4 * 4 + offset]; };
        return (at(0) + at(2)) + (at(1) + at(3));
    });
}

// Four floats, in every quarter.
BY_LANE Floats splat_quarter(const float* source) {
    return each<Floats>([&](int i) { return source[i % 4]; });
}
// Quarter i of vector j and quarter j of vector i change places.
BY_LANE void swap_quarters(Floats (&x)[4]) {
    const Floats before[] = {x[0], x[1], x[2], x[3]};
    for (int j = 0; j < 4; ++j) {
        x[j] = each<Floats>([&](int i) { return before[i / 4][4 * j + i % 4]; });
    }
}

// Replaces each byte, which is less than 16, with that entry of the table.
BY_LANE Ints look_up(const uint8_t* table, Ints codes) {
    auto bytes = Vector<uint8_t, 64>(codes);
    for (int i = 0; i < 64; ++i) bytes[i] = table[bytes[i]];
    return Ints(bytes);
}

// Adds the products of a lane's four unsigned and four signed bytes to its partial sum.
BY_LANE Ints dot_bytes(Ints partial, Ints codes, Ints quad) {
    const Shorts even = (Shorts(codes) & 0xff) * Shorts(SignedShorts(Shorts(quad) << 8) >> 8);
    const Shorts odd = (Shorts(codes) >> 8) * Shorts(SignedShorts(quad) >> 8);
    return Ints(Shorts(partial) + even + odd);
}
// Adds the products of a lane's two pairs of signed halves.
BY_LANE Ints dot_shorts(Ints sum, Ints a, Ints b) {
    const auto high = [](Ints x) { return Ints(SignedInts(x) >> 16); };
    return sum + high(a << 16) * high(b << 16) + high(a) * high(b);
}
// A lane's signed byte, spread over the lane or, if sums are narrow, over each of its halves.
template <int Byte>
inline Ints spread_byte(Ints x) {
    const Ints half = Ints(SignedInts(x << (24 - 8 * Byte)) >> 24) & 0xffff;
    return half | half << 16;
}

#undef BY_LANE

}  // namespace
}  // namespace paceline
