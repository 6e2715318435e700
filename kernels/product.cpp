#include "product.h"

#include <vector>

#include "machine.h"

namespace paceline {
namespace {

// The weights that a thread claims at a time: microseconds of work, so that all finish together.
constexpr size_t kItemBytes = 64 << 10;
// Fetching a whole item ahead wastes one at each end of a thread's share, which has to be long.
constexpr uint32_t kLongShareItems = 8;

// About the memory's latency times its bandwidth, with room to spare.
size_t prefetch_bytes() { return prefers_one_stream() ? 8192 : 4096; }

// From how many tokens on they are a batch. A Zen 4 reads memory faster past its last-level cache,
// which only the plain tiles do.
int batch_tokens(const Variant& variant) {
    return is_zen4_or_later() ? 2 * variant.tile_tokens + 1 : variant.batch_tokens;
}

struct Token {
    int64_t matrix;
    const float* input;
    float* output;
};

// Tokens of one matrix that meet each of its panels in turn: a few tiles, or one batch.
struct Sweep {
    int64_t matrix;
    size_t first_tile;
    int tiles;
    int panels;  // that a tile takes at a time
    bool is_batch;
};

struct TileTokens {
    int64_t first;
    int count;
    size_t prefetch_offset, prefetch_pace;
};

// Every thread works the plan out for itself, which is quicker than waiting for one that does.
struct Plan {
    std::vector<Token> tokens;    // in runs of one matrix
    std::vector<float*> outputs;  // by token
    std::vector<int> tile_of;     // by token
    std::vector<TileTokens> tiles;
    std::vector<Sweep> sweeps;

    void list_tokens(const ggml::Tensor& node) {
        const ggml::Tensor &weights = *node.src[0], &input = *node.src[1];
        const ggml::Tensor* experts = node.src[2];
        tokens.clear();
        for (int64_t i3 = 0; i3 < node.ne[3]; ++i3) {
            for (int64_t i2 = 0; i2 < node.ne[2]; ++i2) {
                const int64_t broadcast = i2 * weights.ne[2] / node.ne[2] +
                                          i3 * weights.ne[3] / node.ne[3] * weights.ne[2];
                for (int64_t i1 = 0; i1 < node.ne[1]; ++i1) {
                    const int64_t matrix = experts ? experts->at<int32_t>(i2)[i1] : broadcast;
                    tokens.push_back({matrix,
                                      input.at<float>(experts ? i1 % input.ne[1] : i1, i2, i3),
                                      node.at<float>(i1, i2, i3)});
                }
            }
        }
        if (experts) std::ranges::stable_sort(tokens, {}, &Token::matrix);
    }

    void divide(const Variant& variant, size_t panel_bytes) {
        outputs.clear();
        tile_of.clear();
        tiles.clear();
        sweeps.clear();
        for (const Token& token : tokens) outputs.push_back(token.output);
        const int64_t count = tokens.size();
        for (int64_t first = 0, end = 0; first < count; first = end) {
            while (end < count && tokens[end].matrix == tokens[first].matrix) ++end;
            if (end - first >= batch_tokens(variant)) {
                add_batches(first, end - first, variant);
            } else {
                add_tiles(first, end - first, variant, panel_bytes);
            }
        }
    }

  private:
    void add_batches(int64_t first, int64_t size, const Variant& variant) {
        const int64_t parts = divide_up(size, kMaxBatchTokens);
        for (int64_t part = 0; part < parts; ++part) {
            const int64_t begin = size * part / parts, end = size * (part + 1) / parts;
            sweeps.push_back({tokens[first].matrix, tiles.size(), 1, variant.batch_panels, true});
            add_tile({first + begin, static_cast<int>(end - begin), 0, 0});
        }
    }

    void add_tiles(int64_t first, int size, const Variant& variant, size_t panel_bytes) {
        const int parts = divide_up(size, variant.tile_tokens);
        const int panels = size / parts >= variant.pairing_tokens ? 2 : 1;
        const size_t bytes = panels * panel_bytes;
        sweeps.push_back({tokens[first].matrix, tiles.size(), parts, panels, false});
        for (int part = 0; part < parts; ++part) {
            const int begin = size * part / parts, end = size * (part + 1) / parts;
            // Several tiles take turns to fetch the next panels, so memory is busy during each.
            const size_t offset =
                parts * panels == 1 ? prefetch_bytes() : bytes + bytes * part / parts;
            add_tile({first + begin, end - begin, offset, (kCacheLine - 1u) / parts + 1});
        }
    }

    void add_tile(const TileTokens& tile) {
        tile_of.insert(tile_of.end(), tile.count, tiles.size());
        tiles.push_back(tile);
    }
};

}  // namespace

size_t activation_bytes(const ggml::Tensor& node, const Panels& panels, const Variant& variant) {
    const size_t block_bytes = variant.product(panels.type())->activation_bytes;
    return node.ne[1] * node.ne[2] * node.ne[3] * panels.blocks * block_bytes;
}

void compute_product(const ggml::Tensor& node, Panels& panels, const Variant& variant,
                     char* activations, Team& team, Worker worker) {
    const ProductKernel& kernel = *variant.product(panels.type());
    const size_t token_bytes = panels.blocks * kernel.activation_bytes;

    thread_local Plan thread_plan;
    Plan& plan = thread_plan;
    plan.list_tokens(node);
    plan.divide(variant, panels.panel_bytes);

    const int64_t unpacked = panels.packed() ? 0 : panels.count;
    team.prepare.share_and_wait(worker, unpacked + plan.tokens.size(), [&](int64_t item) {
        if (item < unpacked) return panels.pack(item);
        const int64_t token = item - unpacked;
        const TileTokens& tile = plan.tiles[plan.tile_of[token]];
        char* target =
            activations + tile.first * token_bytes + (token - tile.first) * kernel.activation_bytes;
        kernel.quantize(plan.tokens[token].input, node.src[0]->ne[0], target,
                        tile.count * kernel.activation_bytes);
    });

    const int widest = std::ranges::max(plan.sweeps, {}, &Sweep::panels).panels;
    const int64_t item_panels =
        widest * std::max<size_t>(1, kItemBytes / panels.panel_bytes / widest);
    const uint32_t sweep_items = divide_up(panels.per_matrix, item_panels);
    const size_t item_bytes = item_panels * panels.panel_bytes;
    // A full tile is limited by arithmetic, and gains nothing from faster memory.
    const bool fetches_items = !prefers_one_stream() &&
                               sweep_items >= kLongShareItems * worker.count &&
                               plan.tiles[0].count < variant.tile_tokens;
    const bool bypasses_cache = should_bypass_cache(panels.store.bytes());
    team.compute.share(worker, plan.sweeps.size() * sweep_items, [&](uint32_t item) {
        const Sweep& sweep = plan.sweeps[item / sweep_items];
        const int64_t first = item % sweep_items * item_panels;
        const int64_t end = std::min(first + item_panels, panels.per_matrix);
        for (int64_t i = first; i < end; i += sweep.panels) {
            const int rows = std::min<int64_t>(sweep.panels * kLanes, node.ne[0] - i * kLanes);
            const char* panel = panels.panel(sweep.matrix * panels.per_matrix + i);
            const size_t done = (i - first) * panels.panel_bytes;
            const Prefetch next_item{panel - done + item_bytes + done / kStreams,
                                     kCacheLine / kStreams + 1, item_bytes / kStreams, false};
            for (const TileTokens& tile :
                 std::span(plan.tiles).subspan(sweep.first_tile, sweep.tiles)) {
                const auto multiply =
                    sweep.is_batch ? kernel.multiply_batch : kernel.multiply[tile.count - 1];
                multiply({
                    .panel = panel,
                    .blocks = panels.blocks,
                    .tokens = tile.count,
                    .activations = activations + tile.first * token_bytes,
                    .outputs = &plan.outputs[tile.first],
                    .first_row = i * kLanes,
                    .rows = rows,
                    .prefetch = fetches_items && sweep.tiles == 1
                                    ? next_item
                                    : Prefetch{panel + tile.prefetch_offset, tile.prefetch_pace, 0,
                                               bypasses_cache},
                });
            }
        }
    });

    if (team.leave(worker) && unpacked) panels.finish_packing();
}

}  // namespace paceline
