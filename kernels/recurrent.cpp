#include "recurrent.h"

#include <cstring>

namespace paceline {
namespace {

constexpr int64_t kLongRow = 1024;  // floats

// GET_ROWS: the states of a pass's sequences.
void gather_states(ggml::Tensor* node, int thread, int threads, void*) {
    const int32_t* cells = node->src[1]->at<int32_t>(0);
    const int64_t begin = node->ne[0] * thread / threads;
    const int64_t end = node->ne[0] * (thread + 1) / threads;
    for (int64_t row = 0; row < node->ne[1]; ++row) {
        std::memcpy(node->at<float>(row) + begin, node->src[0]->at<float>(cells[row]) + begin,
                    (end - begin) * sizeof(float));
    }
}

// SET_ROWS: a few inputs of a convolution, for each snapshot, channel and sequence.
void scatter_windows(ggml::Tensor* node, int thread, int threads, void*) {
    const ggml::Tensor& windows = *node->src[0];
    const int32_t* snapshots = node->src[1]->at<int32_t>(0);
    const int64_t begin = windows.ne[2] * thread / threads;
    const int64_t end = windows.ne[2] * (thread + 1) / threads;
    for (int64_t sequence = 0; sequence < windows.ne[3]; ++sequence) {
        for (int64_t window = 0; window < windows.ne[1]; ++window) {
            for (int64_t channel = begin; channel < end; ++channel) {
                const float* from = windows.at<float>(window, channel, sequence);
                float* to = node->at<float>(snapshots[window], channel, sequence);
                for (int64_t i = 0; i < windows.ne[0]; ++i) to[i] = from[i];
            }
        }
    }
}

bool copies_floats_by_a_list(const ggml::Tensor& node) {
    const ggml::Tensor &source = *node.src[0], &list = *node.src[1];
    return node.type == ggml::Type::F32 && source.type == ggml::Type::F32 &&
           source.nb[0] == sizeof(float) && list.type == ggml::Type::I32 &&
           list.nb[0] == sizeof(int32_t) && list.ne[1] * list.ne[2] * list.ne[3] == 1;
}

}  // namespace

ggml::CustomFunction find_state_copy(const ggml::Tensor& node) {
    if (node.op == ggml::operators.get_rows && node.ne[0] > kLongRow * node.ne[1]) {
        return copies_floats_by_a_list(node) ? gather_states : nullptr;
    }
    if (node.op == ggml::operators.set_rows && node.ne[2] > node.ne[0] * node.ne[1]) {
        return copies_floats_by_a_list(node) ? scatter_windows : nullptr;
    }
    return nullptr;
}

void drop_idle_snapshots(ggml::Tensor& delta_net) {
    const int32_t snapshots = 1;
    const int64_t tokens = delta_net.src[2]->ne[2];
    if (tokens == 1) std::memcpy(delta_net.op_params, &snapshots, sizeof snapshots);
}

}  // namespace paceline
