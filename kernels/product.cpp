#include "product.h"

#include <vector>

namespace paceline {
namespace {

// The activations that meet a panel in one visit. They have to stay in the second-level cache.
constexpr size_t kSweepBytes = 256 << 10;
// About the memory's latency times its bandwidth, with room to spare.
constexpr size_t kPrefetchBytes = 4096;

struct Token {
    int64_t matrix;
    const float* input;
    float* output;
};

// Tokens of one matrix, divided evenly among as few tiles as will hold them.
struct Sweep {
    int64_t matrix, first, tokens, tiles;

    int64_t tile_start(int64_t tile) const { return first + tokens * tile / tiles; }
};

// Every thread works the plan out for itself, which is quicker than waiting for one that does.
struct Plan {
    struct Place {
        int64_t tile_start, tile_tokens;
    };

    std::vector<Token> tokens;    // ordered by matrix
    std::vector<float*> outputs;  // by token
    std::vector<Place> places;    // by token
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

    void divide(int64_t sweep_tokens, int tile_tokens) {
        outputs.clear();
        places.clear();
        sweeps.clear();
        const int64_t count = tokens.size();
        for (int64_t first = 0, end = 0; first < count; first = end) {
            const int64_t matrix = tokens[first].matrix;
            while (end < count && end - first < sweep_tokens && tokens[end].matrix == matrix) {
                outputs.push_back(tokens[end++].output);
            }
            const Sweep sweep{matrix, first, end - first, (end - first - 1) / tile_tokens + 1};
            sweeps.push_back(sweep);
            for (int64_t tile = 0; tile < sweep.tiles; ++tile) {
                const int64_t start = sweep.tile_start(tile);
                const int64_t size = sweep.tile_start(tile + 1) - start;
                places.insert(places.end(), size, {start, size});
            }
        }
    }
};

}  // namespace

size_t activation_bytes(const ggml::Tensor& node, const Panels& panels, const Variant& variant) {
    const size_t block_bytes = variant.product(node.src[0]->type)->activation_bytes;
    return node.ne[1] * node.ne[2] * node.ne[3] * panels.blocks * block_bytes;
}

void compute_product(const ggml::Tensor& node, Panels& panels, const Variant& variant,
                     char* activations, Team& team, Worker worker) {
    const ProductKernel& kernel = *variant.product(node.src[0]->type);
    const size_t token_bytes = panels.blocks * kernel.activation_bytes;
    const int64_t sweep_tiles =
        std::max<size_t>(2, kSweepBytes / token_bytes / variant.tile_tokens);

    thread_local Plan thread_plan;
    Plan& plan = thread_plan;
    plan.list_tokens(node);
    plan.divide(sweep_tiles * variant.tile_tokens, variant.tile_tokens);

    const int64_t unpacked = panels.packed() ? 0 : panels.count;
    team.prepare.share_and_wait(worker, unpacked + plan.tokens.size(), [&](int64_t item) {
        if (item < unpacked) return panels.pack(item);
        const int64_t token = item - unpacked;
        const auto [tile_start, tile_tokens] = plan.places[token];
        char* tile = activations + tile_start * token_bytes;
        kernel.quantize(plan.tokens[token].input, node.src[0]->ne[0],
                        tile + (token - tile_start) * kernel.activation_bytes,
                        tile_tokens * kernel.activation_bytes);
    });

    team.compute.share(worker, plan.sweeps.size() * panels.per_matrix, [&](int64_t item) {
        const Sweep& sweep = plan.sweeps[item / panels.per_matrix];
        const int64_t row_panel = item % panels.per_matrix;
        const char* panel = panels.panel(sweep.matrix * panels.per_matrix + row_panel);
        const int rows = panels.rows_in(row_panel);
        // Several tiles take turns to fetch the next panel, so that memory is busy during each.
        const char* ahead = panel + (sweep.tiles == 1 ? kPrefetchBytes : panels.panel_bytes);
        for (int64_t tile = 0; tile < sweep.tiles; ++tile) {
            const int64_t start = sweep.tile_start(tile);
            kernel.multiply[plan.places[start].tile_tokens - 1]({
                .panel = panel,
                .blocks = panels.blocks,
                .activations = activations + start * token_bytes,
                .outputs = &plan.outputs[start],
                .first_row = row_panel * kLanes,
                .rows = rows,
                .prefetch = ahead + panels.panel_bytes * tile / sweep.tiles,
                .prefetch_stride = static_cast<size_t>((kCacheLine - 1) / sweep.tiles + 1),
            });
        }
    });

    if (team.leave(worker) && unpacked) panels.finish_packing();
}

}  // namespace paceline
