// FLASH_ATTN_EXT nodes: dividing their queries into tasks and sharing those among threads.
#pragma once

#include "team.h"

namespace paceline {

// How the node's op_params begin.
struct AttentionParams {
    float scale, max_bias, soft_cap;
};

bool has_attention_kernel(ggml::Type cache_type);

void compute_attention(const ggml::Tensor& node, AttentionParams params, const Variant& variant,
                       Team& team, Worker worker);

}  // namespace paceline
