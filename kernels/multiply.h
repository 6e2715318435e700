// The product for a few tokens, whose speed is that of memory, and the table of all kernels.
#pragma once

#include "batch.h"

namespace paceline {
namespace {

// Unpacks each vector as it is needed. It fetches StepBytes ahead at every step, so that memory
// never waits for the arithmetic.
template <size_t StepBytes>
struct Stream {
    Prefetch& ahead;

    ALWAYS_INLINE void on_step() const {
        constexpr int kLines = (StepBytes - 1) / (kStreams * kCacheLine) + 1;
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
    template <class Unpack>
    ALWAYS_INLINE static Ints vector(int, int, Unpack unpack) {
        return unpack();
    }
};

// Tokens that need several tiles fill each at least half, and all of those must be alike.
static_assert(kPairingTokens > kTileTokens || kPairingTokens <= (kTileTokens + 1) / 2);

template <class Block, int Tokens>
void multiply(const Tile& tile) {
    constexpr int kPanels = Tokens >= kPairingTokens ? 2 : 1;
    constexpr size_t kStepBytes = kPanels * sizeof(Block) / Weights<Block>::kSteps;
    const Block* panels[kPanels];
    unroll<kPanels>([&](int p) ALWAYS_INLINE { panels[p] = find_panel<Block>(tile, p); });
    const auto* tokens = reinterpret_cast<const Activations<Block>*>(tile.activations);
    Prefetch ahead = tile.prefetch;
    Floats totals[Tokens][kPanels];
    unroll<Tokens * kPanels>([&](int i)
                                 ALWAYS_INLINE { totals[i / kPanels][i % kPanels] = splat(0.0f); });
    for (int64_t i = 0; i < tile.blocks; ++i) {
        Weights<Block> weights[kPanels];
        unroll<kPanels>([&](int p) ALWAYS_INLINE { weights[p].read(panels[p][i]); });
        add_block<kPanels, Tokens>(totals, weights, tokens + i * Tokens, Stream<kStepBytes>{ahead});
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
