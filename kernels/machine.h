// What this CPU's caches are like, and how it reads memory fastest.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>

namespace paceline {

inline bool is_amd() {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

inline bool is_zen4_or_later() {
#ifdef __x86_64__
    return is_amd() && __builtin_cpu_supports("avx512f");
#else
    return false;
#endif
}

// A Skylake reads fastest in several streams, but a Zen 5 is a fifth faster in one.
inline bool prefers_one_stream() { return is_amd(); }

// An Ice Lake loads little more than one full vector in a cycle, while it multiplies two.
inline bool is_short_of_loads() { return !is_amd(); }

// Whether it has room for enough lines on their way into the first-level cache.
inline bool can_fetch_near() { return is_zen4_or_later(); }

// Zero where the system does not tell.
inline size_t last_level_cache_bytes() {
#ifdef _SC_LEVEL3_CACHE_SIZE
    static const long bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
    return std::max(0L, bytes);
#else
    return 0;
#endif
}

// Whether to keep this much data, which is read over and over, out of the last-level cache. AMD's
// non-temporal prefetch does just that, and is faster for it; Intel's skips the second level too.
inline bool should_bypass_cache(size_t bytes) {
    return is_zen4_or_later() && last_level_cache_bytes() && bytes > last_level_cache_bytes();
}

}  // namespace paceline
