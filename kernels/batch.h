// The product for many tokens, whose speed is that of the arithmetic.
//
// The first tile unpacks a group of blocks into the first-level cache, and the others take them
// from there. With registers enough, a tile takes several panels, which share its tokens' loads.
#pragma once

#include <algorithm>

#include "tile.h"

namespace paceline {
namespace {

template <class Block>
class Batch {
  public:
    explicit Batch(const Tile& tile) : tile_(tile) {}

    void multiply() {
        for (int t = 0; t < tile_.tokens; ++t) {
            for (Floats& total : totals_[t]) total = splat(0.0f);
        }
        for (int64_t first = 0; first < tile_.blocks; first += kGroup) {
            add_group(first, std::min<int64_t>(kGroup, tile_.blocks - first));
        }
        for (int t = 0; t < tile_.tokens; ++t) store_totals(tile_, t, totals_[t]);
    }

  private:
    using Shape = Weights<Block>;
    using Token = Activations<Block>;
    static constexpr int kPanels = kBatchPanels, kTokens = kBatchTileTokens;
    static_assert(kTokens <= kFewTokens + 1 && kTokens <= kTileTokens + 1,
                  "a batch's first tile has to be full");
    static constexpr int kVectors = Shape::kSteps * Shape::kRuns * Shape::kRunQuads;
    static constexpr int kGroup = std::max(1, 64 / kVectors);  // blocks: 4 KB of each panel
    static constexpr int kGroupsAhead = 3;                     // of the one being multiplied

    struct Unpacked {
        Weights<Block> weights[kPanels];
        Ints vectors[kVectors][kPanels];
    };

    // The weights to fetch during a group: the same bytes of each panel, a few at each step.
    struct Ahead {
        const char *line, *due;
        size_t panel_bytes, pace;
        bool is_last_group;
    };

    template <bool IsFirst>
    struct Source {
        Unpacked& block;
        Ahead& ahead;

        ALWAYS_INLINE void on_step() const {
            for (ahead.due += ahead.pace; ahead.line < ahead.due; ahead.line += kCacheLine) {
                unroll<kPanels>(
                    [&](int p) ALWAYS_INLINE { prefetch(ahead.line + p * ahead.panel_bytes); });
            }
        }
        template <class Unpack>
        ALWAYS_INLINE Ints vector(int panel, int index, Unpack unpack) const {
            if constexpr (IsFirst) return block.vectors[index][panel] = unpack();
            return block.vectors[index][panel];
        }
    };

    const Tile tile_;
    Unpacked group_[kGroup];
    Floats totals_[kMaxBatchTokens][kPanels];

    // At the end of these panels, the groups ahead are those of the next ones.
    ALWAYS_INLINE Ahead plan_fetch(int64_t first) const {
        int64_t block = first + kGroupsAhead * kGroup;
        if (block >= tile_.blocks) block += (kPanels - 1) * tile_.blocks;
        const char* start = tile_.panel + block * sizeof(Block);
        const int steps = divide_up(tile_.tokens, kTokens) * Shape::kSteps;
        return {start, start, tile_.blocks * sizeof(Block),
                static_cast<size_t>(divide_up(sizeof(Block), steps)),
                first + kGroup >= tile_.blocks};
    }

    void add_group(int64_t first, int count) {
        for (int p = 0; p < kPanels; ++p) {
            // The last panel of a matrix stands in for those that are missing.
            const int64_t panel = std::min(p, (tile_.rows - 1) / kLanes);
            const Block* blocks =
                reinterpret_cast<const Block*>(tile_.panel) + panel * tile_.blocks + first;
            for (int i = 0; i < count; ++i) group_[i].weights[p].read(blocks[i]);
        }
        const Token* tokens =
            reinterpret_cast<const Token*>(tile_.activations) + first * tile_.tokens;
        Ahead ahead = plan_fetch(first);
        add_tile<kTokens, true>(0, tokens, count, ahead);
        int t = kTokens;
        for (; t + kTokens <= tile_.tokens; t += kTokens) {
            add_tile<kTokens>(t, tokens, count, ahead);
        }
        with_count<kTokens - 1>(tile_.tokens - t, [&](auto rest) ALWAYS_INLINE {
            add_tile<rest>(t, tokens, count, ahead);
        });
    }

    template <int Tokens>
    ALWAYS_INLINE static void fetch_tokens(const Token* tokens) {
        unroll<divide_up(Tokens * sizeof(Token), kCacheLine)>([&](int line) ALWAYS_INLINE {
            prefetch_near(reinterpret_cast<const char*>(tokens) + line * kCacheLine);
        });
    }

    // They are all stored at the end, which would otherwise wait for each line.
    template <int Tokens>
    ALWAYS_INLINE void fetch_outputs(int first) const {
        unroll<Tokens * kPanels>([&](int i) ALWAYS_INLINE {
            const float* row = tile_.outputs[first + i / kPanels] + tile_.first_row;
            prefetch(reinterpret_cast<const char*>(row + i % kPanels * kLanes));
        });
    }

    template <int Tokens, bool IsFirst = false>
    ALWAYS_INLINE void add_tile(int first, const Token* tokens, int count, Ahead& ahead) {
        if (ahead.is_last_group) fetch_outputs<Tokens>(first);
        Unpacked* group = group_;
        asm("" : "+r"(group));  // or all that the tiles share is copied to the stack beforehand
        const auto add = [&](Floats(*totals)[kPanels], int i) ALWAYS_INLINE {
            const Token* present = tokens + i * tile_.tokens + first;
            fetch_tokens<Tokens>(present + 2 * Tokens);
            add_block<kPanels, Tokens>(totals, group[i].weights, present,
                                       Source<IsFirst>{group[i], ahead});
        };
        if constexpr (kGroup == 1) return add(totals_ + first, 0);
        // Short blocks leave registers for the totals.
        Floats totals[Tokens][kPanels];
        const auto each = [](auto body) ALWAYS_INLINE {
            unroll<Tokens * kPanels>([&](int i) ALWAYS_INLINE { body(i / kPanels, i % kPanels); });
        };
        each([&](int t, int p) ALWAYS_INLINE { totals[t][p] = totals_[first + t][p]; });
#pragma GCC unroll 1
        for (int i = 0; i < count; ++i) add(totals, i);
        each([&](int t, int p) ALWAYS_INLINE { totals_[first + t][p] = totals[t][p]; });
    }
};

}  // namespace
}  // namespace paceline
