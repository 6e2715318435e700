// Small helpers on top of an instruction set's vocabulary.
#pragma once

#include <cstring>
#include <utility>

#include "variant.h"

// Arrays of vectors stay in registers only if everything that touches them is inlined.
#define ALWAYS_INLINE __attribute__((always_inline))

namespace paceline {
namespace {

// Calls `body(i)` for i below N, with i a compile-time constant.
template <int N, class Body>
ALWAYS_INLINE inline void unroll(Body body) {
    [&]<int... I>(std::integer_sequence<int, I...>) ALWAYS_INLINE {
        (body(std::integral_constant<int, I>{}), ...);
    }(std::make_integer_sequence<int, N>{});
}

// Calls `body` with a count from 1 to Most as a compile-time constant.
template <int Most, class Body>
ALWAYS_INLINE inline void with_count(int count, Body body) {
    unroll<Most>([&](auto i) ALWAYS_INLINE {
        if (count == i + 1) body(std::integral_constant<int, i + 1>{});
    });
}

// A template, so that an instruction set can have a plain one of its own.
template <class = void>
ALWAYS_INLINE inline Ints empty_sum() {
    return splat(0);
}

inline Floats abs(Floats x) { return as_floats(bit_and(as_ints(x), splat(0x7fffffff))); }
inline Floats negate(Floats x) { return mul(x, splat(-1.0f)); }

inline Floats load_first_halves(const void* source, int64_t count) {
    if (count >= kLanes) return load_halves(source);
    uint16_t padded[kLanes] = {};
    std::memcpy(padded, source, count * sizeof(uint16_t));
    return load_halves(padded);
}

inline void store_first(float* target, Floats x, int count) {
    if (count >= kLanes) return store(target, x);
    float lanes[kLanes];
    store(lanes, x);
    std::memcpy(target, lanes, count * sizeof(float));
}

// Into the second-level cache, which has room for far more lines in flight than the first.
// Unless it is inlined at once, GCC finds that it has no effect, and drops the calls.
ALWAYS_INLINE inline void prefetch(const char* address) { __builtin_prefetch(address, 0, 2); }
// Into the first level, and past the last: `machine.h` says where those pay.
ALWAYS_INLINE inline void prefetch_near(const char* address) { __builtin_prefetch(address, 0, 3); }
ALWAYS_INLINE inline void prefetch_once(const char* address) { __builtin_prefetch(address, 0, 0); }

ALWAYS_INLINE inline void fetch_floats(const float* values, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) prefetch(reinterpret_cast<const char*>(values + i));
}

}  // namespace
}  // namespace paceline
