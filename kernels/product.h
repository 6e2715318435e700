// MUL_MAT and MUL_MAT_ID nodes: choosing tiles and sharing them among threads.
#pragma once

#include "panels.h"
#include "team.h"

namespace paceline {

// The size of the buffer that `compute_product` needs for the node's activations.
size_t activation_bytes(const ggml::Tensor& node, const Panels& panels, const Variant& variant);

void compute_product(const ggml::Tensor& node, Panels& panels, const Variant& variant,
                     char* activations, Team& team, Worker worker);

}  // namespace paceline
