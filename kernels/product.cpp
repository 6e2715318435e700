#include "product.h"

#include <vector>

#include "machine.h"

namespace paceline {
namespace {

// The weights that a thread claims at a time: microseconds of work, so that all finish together.
constexpr size_t kItemBytes = 64 << 10;
// Fetching a whole item ahead wastes one at each end of a thread's share, which has to be long.
constexpr int64_t kLongShareItems = 8;

// About the memory's latency times its bandwidth, with room to spare.
size_t prefetch_bytes() { return prefers_one_stream() ? 8192 : 4096; }

// More tokens than this are a batch. With AVX-512, its tiles need half as many loads.
int most_streamed_tokens(const Variant& variant) {
    return is_short_of_loads() ? std::min(kFewTokens, variant.tile_tokens) : variant.tile_tokens;
}

struct Token {
    int64_t matrix;
    const float* input;
    float* output;
};

// Tokens that meet each panel of one matrix together.
struct Sweep {
    int64_t matrix, first;
    int count;
};

// Every thread works the plan out for itself, which is quicker than waiting for one that does.
struct Plan {
    std::vector<Token> tokens;    // in runs of one matrix
    std::vector<float*> outputs;  // by token
    std::vector<int> sweep_of;    // by token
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

    void divide() {
        outputs.clear();
        sweep_of.clear();
        sweeps.clear();
        for (const Token& token : tokens) outputs.push_back(token.output);
        const int64_t count = tokens.size();
        for (int64_t first = 0, end = 0; first < count;) {
            const int64_t matrix = tokens[first].matrix;
            while (end < count && tokens[end].matrix == matrix) ++end;
            // A short last sweep would wait for memory, so all get about as many tokens.
            const int size = divide_up(end - first, divide_up(end - first, kMaxBatchTokens));
            sweep_of.insert(sweep_of.end(), size, sweeps.size());
            sweeps.push_back({matrix, first, size});
            first += size;
        }
    }
};

bool quantize_alike(const ggml::Tensor& first, const ggml::Tensor& second) {
    const ggml::Tensor &a = *first.src[0], &b = *second.src[0];
    return first.src[1] == second.src[1] && first.src[2] == second.src[2] && a.type == b.type &&
           a.ne[2] == b.ne[2] && a.ne[3] == b.ne[3];
}

}  // namespace

size_t activation_bytes(const ggml::Tensor& node, const Panels& panels, const Variant& variant) {
    const size_t block_bytes = variant.product(panels.type())->activation_bytes;
    return node.ne[1] * node.ne[2] * node.ne[3] * panels.blocks * block_bytes;
}

void compute_product(const ggml::Tensor& node, Panels& panels, const Variant& variant,
                     ActivationCache& cache, Team& team, Worker worker) {
    const ProductKernel& kernel = *variant.product(panels.type());
    const size_t token_bytes = panels.blocks * kernel.activation_bytes;

    thread_local Plan thread_plan;
    Plan& plan = thread_plan;
    plan.list_tokens(node);
    plan.divide();

    const int64_t unpacked = panels.packed() ? 0 : panels.count;
    const bool is_quantized = cache.quantized_for && quantize_alike(*cache.quantized_for, node);
    const int64_t unquantized = is_quantized ? 0 : plan.tokens.size();
    char* activations = cache.buffer.data();
    team.prepare.share_and_wait(worker, unpacked + unquantized, [&](int64_t item) {
        if (item < unpacked) return panels.pack(item);
        const int64_t token = item - unpacked;
        const Sweep& sweep = plan.sweeps[plan.sweep_of[token]];
        char* target = activations + sweep.first * token_bytes +
                       (token - sweep.first) * kernel.activation_bytes;
        kernel.quantize(plan.tokens[token].input, node.src[0]->ne[0], target,
                        sweep.count * kernel.activation_bytes);
    });

    const auto is_batch = [most = most_streamed_tokens(variant)](const Sweep& sweep) {
        return sweep.count > most;
    };
    const int widest = std::ranges::any_of(plan.sweeps, is_batch) ? variant.batch_panels : 1;
    const int64_t item_panels =
        widest * std::max<size_t>(1, kItemBytes / panels.panel_bytes / widest);
    const int64_t sweep_items = divide_up(panels.per_matrix, item_panels);
    const size_t item_bytes = item_panels * panels.panel_bytes;
    const bool fetches_items =
        !prefers_one_stream() && sweep_items >= kLongShareItems * worker.count;
    const bool bypasses_cache = should_bypass_cache(panels.store.bytes());
    team.compute.share(worker, plan.sweeps.size() * sweep_items, [&](int64_t item) {
        const Sweep& sweep = plan.sweeps[item / sweep_items];
        const int width = is_batch(sweep) ? variant.batch_panels : 1;
        const auto multiply =
            is_batch(sweep) ? kernel.multiply_batch : kernel.multiply[sweep.count - 1];
        const int64_t first = item % sweep_items * item_panels;
        const int64_t end = std::min(first + item_panels, panels.per_matrix);
        for (int64_t i = first; i < end; i += width) {
            const char* panel = panels.panel(sweep.matrix * panels.per_matrix + i);
            const size_t done = (i - first) * panels.panel_bytes;
            const Prefetch next_item{panel - done + item_bytes + done / kStreams,
                                     kCacheLine / kStreams + 1, item_bytes / kStreams, false};
            const Prefetch straight_on{panel + prefetch_bytes(), kCacheLine, 0, bypasses_cache};
            multiply({
                .panel = panel,
                .blocks = panels.blocks,
                .tokens = sweep.count,
                .activations = activations + sweep.first * token_bytes,
                .outputs = &plan.outputs[sweep.first],
                .first_row = i * kLanes,
                .rows =
                    static_cast<int>(std::min<int64_t>(width * kLanes, node.ne[0] - i * kLanes)),
                .prefetch = fetches_items ? next_item : straight_on,
            });
        }
    });

    if (!team.leave(worker)) return;
    cache.quantized_for = &node;
    if (unpacked) panels.finish_packing();
}

}  // namespace paceline
