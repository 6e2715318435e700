// The way into libllama's graphs.
//
// libllama shows each node to a context's `cb_eval` callback before computing it. The hook turns
// products, attention and norms into custom nodes with the same sources and output. A reused graph
// keeps the change. Its nodes are still shown, which tells the hook that their values are new.
#pragma once

#include <string>

#include "panels.h"
#include "product.h"
#include "team.h"

namespace paceline {

class Hook {
  public:
    Hook(const Variant& variant, PanelStore& store) : variant_(variant), store_(store) {}

    void visit(ggml::Tensor& node);

    // The first thing seen whose result may depend on the batch; empty if there was none.
    const std::string& inexact_reason() const { return inexact_reason_; }

  private:
    // Each returns why the node has to stay with ggml, or nothing if it took the node.
    std::string take_product(ggml::Tensor& node);
    std::string take_attention(ggml::Tensor& node);
    // For the same bits in every process, if this ends a chain of three or more.
    void take_lora_additions(ggml::Tensor& node);
    // For speed with many tokens. ggml gives the same bits.
    void take_norm(ggml::Tensor& node);

    const Variant& variant_;
    PanelStore& store_;
    Team team_;
    ActivationCache activations_;
    Buffer lora_sums_;
    std::string inexact_reason_;
};

}  // namespace paceline
