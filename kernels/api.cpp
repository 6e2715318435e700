// The C interface that paceline/native/kernels.py calls.
#include <algorithm>

#include "draw.h"
#include "hook.h"
#include "machine.h"
#include "scans.h"

using namespace paceline;

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const char* paceline_bind(ggml::SymbolLookup lookup) { return ggml::bind(lookup); }
EXPORT const Variant* paceline_variant(const char* name) { return find_variant(name); }
EXPORT bool paceline_has_product(ggml::Type type) { return find_layout(type) != nullptr; }

EXPORT PanelStore* paceline_store_new(bool coarse) { return new PanelStore(coarse); }
EXPORT void paceline_store_free(PanelStore* store) { delete store; }

EXPORT Hook* paceline_hook_new(const Variant* variant, PanelStore* store) {
    return new Hook(*variant, *store);
}
EXPORT void paceline_hook_free(Hook* hook) { delete hook; }
EXPORT const char* paceline_hook_inexact_reason(const Hook* hook) {
    return hook->inexact_reason().c_str();
}

// A `cb_eval` callback. False declines to see the result, which keeps the graph in one piece.
EXPORT bool paceline_hook_visit(ggml::Tensor* node, bool /*ask*/, Hook* hook) {
    hook->visit(*node);
    return false;
}

EXPORT void paceline_memory_use(const void* llama_context, const void* device,
                                ggml::MemoryUse* use) {
    *use = ggml::memory_use(llama_context, device);
}

// llama_tokenize throws on text that the vocabulary cannot spell, and ctypes cannot catch that.
using Tokenize = int32_t (*)(const void*, const char*, int32_t, int32_t*, int32_t, bool, bool);
EXPORT int32_t paceline_tokenize(Tokenize tokenize, const void* vocabulary, const char* text,
                                 int32_t length, int32_t* tokens, int32_t capacity,
                                 bool parse_special) {
    try {
        return tokenize(vocabulary, text, length, tokens, capacity, /*add_special=*/false,
                        parse_special);
    } catch (...) {
        return INT32_MIN;
    }
}

EXPORT int32_t paceline_draw(Draw* draw, const float* logits, size_t size, uint64_t position) {
    return draw->choose({logits, size}, position);
}
EXPORT void paceline_find_repetition(Repetition* found, const int32_t* text, size_t size,
                                     int longest) {
    *found = find_repetition({text, size}, longest);
}
EXPORT size_t paceline_count_below(const int32_t* tokens, size_t size, int32_t limit) {
    return std::count_if(tokens, tokens + size, [limit](int32_t token) { return token < limit; });
}
EXPORT size_t paceline_shared_length(const int32_t* first, const int32_t* second, size_t size) {
    return std::mismatch(first, first + size, second).first - first;
}

EXPORT int32_t paceline_read_memory(const Variant* variant, const char* data, size_t bytes,
                                    int streams) {
    return variant->read_memory(data, bytes, streams, should_bypass_cache(SIZE_MAX));
}
EXPORT int32_t paceline_multiply_bytes(const Variant* variant, int64_t multiply_adds) {
    return variant->multiply_bytes(multiply_adds);
}
