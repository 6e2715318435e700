// The product for a few tokens, whose speed is that of memory, and the table of all kernels.
#pragma once

#include "batch.h"

namespace paceline {
namespace {

// Fetches StepBytes ahead at every step, so that memory never waits for the arithmetic.
template <size_t StepBytes>
struct Stream : Packed {
    Prefetch& ahead;

    ALWAYS_INLINE void on_step() const {
        constexpr int kLines = divide_up(StepBytes, kStreams * kCacheLine);
        const size_t advance = StepBytes * ahead.pace / kCacheLine;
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

template <class Block, int Tokens>
void multiply(const Tile& tile) {
    constexpr size_t kStepBytes = sizeof(Block) / Weights<Block>::kSteps;
    const auto* blocks = reinterpret_cast<const Block*>(tile.panel);
    const auto* tokens = reinterpret_cast<const Activations<Block>*>(tile.activations);
    Prefetch ahead = tile.prefetch;
    Floats totals[Tokens][1];
    unroll<Tokens>([&](int t) ALWAYS_INLINE { totals[t][0] = splat(0.0f); });
    for (int64_t i = 0; i < tile.blocks; ++i) {
        Weights<Block> weights;
        weights.read(blocks[i]);
        add_block(totals, &weights, tokens + i * Tokens, Stream<kStepBytes>{{}, ahead});
    }
    unroll<Tokens>([&](int t) ALWAYS_INLINE { store_totals(tile, t, totals[t]); });
}

template <class Block, int... Index>
constexpr ProductKernel product_kernel(std::integer_sequence<int, Index...>) {
    return {
        .type = Block::kType,
        .activation_bytes = sizeof(Activations<Block>),
        .quantize = quantize<Block>,
        .multiply = {multiply<Block, Index + 1>...},
        .multiply_batch = [](const Tile& tile) { Batch<Block>(tile).multiply(); },
    };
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
