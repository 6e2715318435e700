// MUL_MAT and MUL_MAT_ID nodes: choosing tiles and sharing them among threads.
#pragma once

#include "buffer.h"
#include "panels.h"
#include "team.h"

namespace paceline {

// Products in a row often share their input, as those for queries, keys and values do. A graph
// does not write to a tensor between two products that read it.
struct ActivationCache {
    Buffer buffer;
    const ggml::Tensor* quantized_for = nullptr;  // the last product of the graph that is running
};

// The size of the buffer that `compute_product` needs for the node's activations.
size_t activation_bytes(const ggml::Tensor& node, const Panels& panels, const Variant& variant);

void compute_product(const ggml::Tensor& node, Panels& panels, const Variant& variant,
                     ActivationCache& cache, Team& team, Worker worker);

}  // namespace paceline
