// Moving recurrent state. ggml divides these copies by rows, of which a state has only one, so a
// single thread would do them while the others wait.
#pragma once

#include "ggml_abi.h"

namespace paceline {

// A function that computes the node as a custom one, or null if ggml does as well.
ggml::CustomFunction find_state_copy(const ggml::Tensor& node);

// Asked for several snapshots, ggml's delta net works on a copy of the state. One token yields
// only the first, which it can compute in place.
void drop_idle_snapshots(ggml::Tensor& delta_net);

}  // namespace paceline
