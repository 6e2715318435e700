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
        for (int64_t first = 0; first < tile_.blocks; first += kGroup) {
            add_group(first, std::min<int64_t>(kGroup, tile_.blocks - first));
        }
        if (is_whole()) return;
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
    };

    // The first group's totals start from zeros, and the last one's may go straight to the outputs.
    struct Place {
        bool is_first, writes_outputs, fetches_outputs;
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

    float* outputs(int token) const { return tile_.outputs[token] + tile_.first_row; }
    bool is_whole() const { return tile_.rows == kPanels * kLanes; }

    // At the end of these panels, the groups ahead are those of the next ones.
    ALWAYS_INLINE Ahead plan_fetch(int64_t first) const {
        int64_t block = first + kGroupsAhead * kGroup;
        if (block >= tile_.blocks) block += (kPanels - 1) * tile_.blocks;
        const char* start = tile_.panel + block * sizeof(Block);
        const int steps = divide_up(tile_.tokens, kTokens) * Shape::kSteps;
        return {start, start, tile_.blocks * sizeof(Block),
                static_cast<size_t>(divide_up(sizeof(Block), steps))};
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
        const int64_t groups_left = divide_up(tile_.blocks - first, kGroup);
        const Place place{.is_first = first == 0,
                          .writes_outputs = groups_left == 1 && is_whole(),
                          .fetches_outputs = groups_left == 2};
        add_tile<kTokens, true>(0, tokens, count, place, ahead);
        int t = kTokens;
        for (; t + kTokens <= tile_.tokens; t += kTokens) {
            add_tile<kTokens>(t, tokens, count, place, ahead);
        }
        with_count<kTokens - 1>(tile_.tokens - t, [&](auto rest) ALWAYS_INLINE {
            add_tile<rest>(t, tokens, count, place, ahead);
        });
    }

    template <int Tokens>
    ALWAYS_INLINE static void fetch_tokens(const Token* tokens) {
        unroll<divide_up(Tokens * sizeof(Token), kCacheLine)>([&](int line) ALWAYS_INLINE {
            prefetch_near(reinterpret_cast<const char*>(tokens) + line * kCacheLine);
        });
    }

    template <int Tokens, bool IsFirst = false>
    ALWAYS_INLINE void add_tile(int first, const Token* tokens, int count, Place place,
                                Ahead& ahead) {
        static constexpr Floats kZeros[Tokens][kPanels] = {};
        if (place.fetches_outputs) {
            unroll<Tokens>(
                [&](int t) ALWAYS_INLINE { fetch_floats(outputs(first + t), kPanels * kLanes); });
        }
        Unpacked* group = group_;
        asm("" : "+r"(group));  // or all that the tiles share is copied to the stack beforehand
        const Floats(*before)[kPanels] = place.is_first ? kZeros : totals_ + first;
        float* rows[Tokens];
        unroll<Tokens>([&](int t) ALWAYS_INLINE {
            rows[t] = place.writes_outputs ? outputs(first + t)
                                           : reinterpret_cast<float*>(totals_[first + t]);
        });
        const auto put = [&](int t, int p, Floats total)
                             ALWAYS_INLINE { store(rows[t] + p * kLanes, total); };
        const auto tokens_of = [&](int i) ALWAYS_INLINE {
            const Token* present = tokens + i * tile_.tokens + first;
            fetch_tokens<Tokens>(present + 2 * Tokens);
            return present;
        };
        if constexpr (kGroup == 1) {
            using Product = BlockProduct<Block, kPanels, Tokens, Source<IsFirst>>;
            return Product(group->weights, tokens_of(0), {*group, ahead}).add_to(before, put);
        }
        // Short blocks leave registers for the totals.
        Floats totals[Tokens][kPanels];
        const auto each = [](auto body) ALWAYS_INLINE {
            unroll<Tokens * kPanels>([&](int i) ALWAYS_INLINE { body(i / kPanels, i % kPanels); });
        };
        each([&](int t, int p) ALWAYS_INLINE { totals[t][p] = before[t][p]; });
#pragma GCC unroll 1
        for (int i = 0; i < count; ++i) {
            add_block(totals, group[i].weights, tokens_of(i), Source<IsFirst>{group[i], ahead});
        }
        each([&](int t, int p) ALWAYS_INLINE { put(t, p, totals[t][p]); });
    }
};

}  // namespace
}  // namespace paceline
