// Loops that do nothing but read or multiply, to measure what the machine can do at best.
#pragma once

#include <algorithm>

#include "common.h"

namespace paceline {
namespace {

// Some CPUs reach their bandwidth only when they read several places at once.
int32_t read_memory(const char* data, size_t bytes, int streams, bool bypasses_cache) {
    constexpr size_t kAhead = 4096;
    const size_t stream_bytes = bytes / streams / kCacheLine * kCacheLine;
    Ints sum = splat(0);
    for (size_t offset = 0; offset < stream_bytes; offset += kCacheLine) {
        for (int stream = 0; stream < streams; ++stream) {
            const char* line = data + stream * stream_bytes + offset;
            bypasses_cache ? prefetch_once(line + kAhead) : prefetch(line + kAhead);
            sum = add(sum, load_ints(line));
        }
    }
    return sum_of(sum);
}

int32_t multiply_bytes(int64_t multiply_adds) {
    // Enough to hide the latency.
    constexpr int kChains = std::max(kTileTokens * 3 / 2, kBatchPanels * kBatchTileTokens);
    // Lanes that start alike would be computed once, where a vector takes several registers.
    int32_t starts[kLanes + kChains];
    for (int i = 0; i < kLanes + kChains; ++i) starts[i] = i * i * i;
    Ints sums[kChains];
    unroll<kChains>([&](int i) ALWAYS_INLINE { sums[i] = load_ints(starts + i); });
    const Ints quad = splat(static_cast<int32_t>(multiply_adds));
    for (int64_t done = 0; done < multiply_adds; done += kChains * kLanes * 4) {
        unroll<kChains>([&](int i) ALWAYS_INLINE { sums[i] = dot_bytes(sums[i], sums[i], quad); });
    }
    unroll<kChains - 1>([&](int i) ALWAYS_INLINE { sums[0] = add(sums[0], sums[i + 1]); });
    return sum_of(sums[0]);
}

}  // namespace
}  // namespace paceline
