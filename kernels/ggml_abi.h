// The part of ggml's binary interface that the kernels touch.
//
// It is declared here and bound at run time, so that building Paceline does not have to build
// llama.cpp first for the sake of its headers. `bind` checks these declarations against the
// library that is really loaded.
#pragma once

#include <cstddef>
#include <cstdint>

namespace paceline::ggml {

// These numbers are part of the GGUF format.
enum class Type : int32_t {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q5_0 = 6,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    I32 = 26,
    BF16 = 30,
    MXFP4 = 39,
};

struct Buffer;

struct Tensor {
    Type type;
    Buffer* buffer;
    int64_t ne[4];  // extents, innermost first
    size_t nb[4];   // strides in bytes
    int32_t op;
    int32_t op_params[16];
    int32_t flags;
    Tensor* src[10];
    Tensor* view_src;
    size_t view_offs;
    void* data;
    char name[64];
    void* extra;
    char padding[8];

    template <class T>
    T* at(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
        return reinterpret_cast<T*>(static_cast<char*>(data) + i1 * nb[1] + i2 * nb[2] +
                                    i3 * nb[3]);
    }
};

using CustomFunction = void (*)(Tensor* node, int thread, int threads, void* user_data);

// How a custom node's op_params begin.
struct CustomParams {
    CustomFunction function;
    int threads;
    void* user_data;
};

inline constexpr int kAllThreads = -1;
inline constexpr int kMaxThreads = 512;

// Operator numbers change between releases, so they are looked up by name.
struct Operators {
    int32_t mul_mat, mul_mat_id, flash_attn_ext, rms_norm, gated_delta_net, get_rows, set_rows, add,
        scale, custom;
};
extern Operators operators;

using SymbolLookup = void* (*)(const char* name);

// Returns null if the loaded ggml matches this header, or else what differs.
const char* bind(SymbolLookup lookup);

const char* type_name(Type type);
bool is_hadamard_product(const Tensor& node);
bool is_weight(const Tensor& tensor);
bool is_file_mapped(const Tensor& tensor);
bool runs_on_cpu(const Tensor& node);

struct MemoryUse {
    size_t model, context, compute;
};

// What a llama_context and its model hold, or would hold if they were allocated: in a device's own
// buffers, or without a device in plain host memory.
MemoryUse memory_use(const void* llama_context, const void* device);

}  // namespace paceline::ggml
