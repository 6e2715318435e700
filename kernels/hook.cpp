#include "hook.h"

#include <algorithm>
#include <cstring>

#include "attention.h"
#include "lora.h"
#include "product.h"
#include "recurrent.h"

namespace paceline {
namespace {

// What a node needs at compute time lives in its own op_params, and so goes with its graph.
template <class Extra>
struct NodeParams {
    ggml::CustomParams custom;
    Extra extra;
};

template <class Extra>
void make_custom(ggml::Tensor& node, ggml::CustomFunction function, Hook* hook, Extra extra) {
    const NodeParams<Extra> params{{function, ggml::kAllThreads, hook}, extra};
    static_assert(sizeof params <= sizeof node.op_params);
    std::memcpy(node.op_params, &params, sizeof params);
    node.op = ggml::operators.custom;
}

template <class Params>
Params params_of(const ggml::Tensor& node) {
    Params params;
    std::memcpy(&params, node.op_params, sizeof params);
    return params;
}

bool has_float_rows(const ggml::Tensor& tensor) {
    return tensor.type == ggml::Type::F32 && tensor.nb[0] == sizeof(float);
}

void compute_norm(const ggml::Tensor& node, float epsilon, const Variant& variant, Worker worker) {
    const int64_t* ne = node.ne;
    const int64_t rows = ne[1] * ne[2] * ne[3];
    const int64_t end = divide_up(rows * (worker.index + 1), worker.count);
    for (int64_t row = divide_up(rows * worker.index, worker.count); row < end; ++row) {
        const int64_t i1 = row % ne[1], i2 = row / ne[1] % ne[2], i3 = row / ne[1] / ne[2];
        variant.normalize(node.src[0]->at<float>(i1, i2, i3), ne[0], epsilon,
                          node.at<float>(i1, i2, i3));
    }
}

}  // namespace

void Hook::visit(ggml::Tensor& node) {
    activations_.quantized_for = nullptr;  // a graph is about to run, with new values
    const ggml::Operators& ops = ggml::operators;
    if (node.op == ops.gated_delta_net && ggml::runs_on_cpu(node)) drop_idle_snapshots(node);
    if (const auto copy = find_state_copy(node); copy && ggml::runs_on_cpu(node)) {
        return make_custom(node, copy, this, nullptr);
    }
    if (node.op == ops.rms_norm && ggml::runs_on_cpu(node)) return take_norm(node);
    if (node.op == ops.add) return take_lora_additions(node);
    const bool is_product = node.op == ops.mul_mat || node.op == ops.mul_mat_id;
    if (!is_product && node.op != ops.flash_attn_ext) return;
    if (ggml::is_hadamard_product(node)) return;  // ggml transforms each row on its own
    if (node.ne[0] * node.ne[1] * node.ne[2] * node.ne[3] == 0) return;

    const std::string reason = !ggml::runs_on_cpu(node) ? "a GPU or BLAS computes part of the model"
                               : is_product             ? take_product(node)
                                                        : take_attention(node);
    if (inexact_reason_.empty()) inexact_reason_ = reason;
}

std::string Hook::take_product(ggml::Tensor& node) {
    const ggml::Tensor& weights = *node.src[0];
    if (std::string_view(node.name).starts_with("kq-")) return "flash attention is off";
    if (!ggml::is_weight(weights) || !has_float_rows(*node.src[1]) || !has_float_rows(node)) {
        return std::string("there is no kernel for the product '") + node.name + "'";
    }
    const Layout* layout = find_layout(weights.type, store_.coarse);
    if (!layout) {
        return std::string("there is no kernel for ") + ggml::type_name(weights.type) + " weights";
    }
    Panels* panels;
    try {
        panels = &store_.find_or_add(weights, *layout);
        activations_.buffer.reserve(activation_bytes(node, *panels, variant_));
    } catch (const std::bad_alloc&) {
        return "there was no memory to repack the weights";
    }
    const auto compute = [](ggml::Tensor* node, int thread, int threads, void* self) {
        Hook& hook = *static_cast<Hook*>(self);
        compute_product(*node, *params_of<NodeParams<Panels*>>(*node).extra, hook.variant_,
                        hook.activations_, hook.team_, {thread, threads});
    };
    make_custom(node, compute, this, panels);
    return {};
}

std::string Hook::take_attention(ggml::Tensor& node) {
    for (const ggml::Tensor* cache : {node.src[1], node.src[2]}) {
        if (!has_attention_kernel(cache->type)) {
            return std::string("there is no kernel for a ") + ggml::type_name(cache->type) +
                   " cache";
        }
    }
    if (!has_float_rows(*node.src[0]) || node.src[1]->ne[2] != node.src[2]->ne[2]) {
        return "there is no kernel for this form of attention";
    }
    const auto compute = [](ggml::Tensor* node, int thread, int threads, void* self) {
        Hook& hook = *static_cast<Hook*>(self);
        compute_attention(*node, params_of<NodeParams<AttentionParams>>(*node).extra, hook.variant_,
                          hook.team_, {thread, threads});
    };
    make_custom(node, compute, this, params_of<AttentionParams>(node));
    return {};
}

void Hook::take_lora_additions(ggml::Tensor& node) {
    const auto is_on_cpu = [](const ggml::Tensor* each) { return ggml::runs_on_cpu(*each); };
    std::vector<ggml::Tensor*> chain;
    try {
        chain = lora_additions(node);
        if (chain.size() < 3 || !std::all_of(chain.begin(), chain.end(), is_on_cpu)) return;
        lora_sums_.reserve(node.ne[0] * node.ne[1] * node.ne[2] * node.ne[3] * sizeof(double));
    } catch (const std::bad_alloc&) {
        if (inexact_reason_.empty()) inexact_reason_ = "there was no memory to add up the adapters";
        return;
    }
    const auto compute = [](ggml::Tensor* node, int thread, int threads, void* self) {
        auto* sums = reinterpret_cast<double*>(static_cast<Hook*>(self)->lora_sums_.data());
        add_lora_term(*node, params_of<NodeParams<LoraTerm>>(*node).extra, sums, {thread, threads});
    };
    // None has been computed yet. If the chain goes on, its next node changes this one again.
    for (ggml::Tensor* each : chain) make_custom(*each, compute, this, LoraTerm::Middle);
    make_custom(*chain.back(), compute, this, LoraTerm::First);
    make_custom(node, compute, this, LoraTerm::Last);
}

void Hook::take_norm(ggml::Tensor& node) {
    if (!has_float_rows(*node.src[0]) || !has_float_rows(node)) return;
    const auto compute = [](ggml::Tensor* node, int thread, int threads, void* self) {
        compute_norm(*node, params_of<NodeParams<float>>(*node).extra,
                     static_cast<Hook*>(self)->variant_, {thread, threads});
    };
    make_custom(node, compute, this, params_of<float>(node));
}

}  // namespace paceline
