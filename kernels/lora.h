// Adding up the outputs of three or more LoRA adapters, with the same result in any order.
//
// libllama adds them to a matrix's product one by one, in the order of a hash table that is keyed
// by their addresses. Two always come in one order. More do not, and the rounding depends on it.
#pragma once

#include <vector>

#include "ggml_abi.h"
#include "team.h"

namespace paceline {

// Where an ADD node stands in the chain of those that each add one adapter's output.
enum class LoraTerm { First, Middle, Last };

// The chain that ends with this node, from the last to the first. Empty if it adds no adapter.
std::vector<ggml::Tensor*> lora_additions(ggml::Tensor& node);

// Computes one of them. `sums` has a double for each value, and only the last writes its node.
void add_lora_term(const ggml::Tensor& node, LoraTerm term, double* sums, Worker worker);

}  // namespace paceline
