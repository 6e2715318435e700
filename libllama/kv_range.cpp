// Copies the end of a sequence out of libllama's memory, and appends it to one at other positions.
//
// libllama's own shift cannot move M-RoPE keys, cannot move KV cells apart from a recurrent state,
// and rewrites the keys of all sequences. This works on a copy of one sequence's cells instead. It
// uses llama.cpp's internal classes, including private members, and changes none of their source.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>
#include <typeinfo>
#include <utility>
#include <vector>

#include "ggml-cpp.h"
#include "ggml-cpu.h"
#include "llama-context.h"
#include "llama-impl.h"
#include "llama-io.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-model.h"

namespace paceline {
namespace {

using CellIndexes = std::vector<uint32_t>;

// The parts of a context's memory.
struct MemoryParts {
    std::vector<llama_kv_cache*> caches;  // the one without a sliding window comes first
    llama_memory_recurrent* recurrent = nullptr;
};

// Unlike dynamic_cast, this refuses subclasses, which hold further state.
template <class T>
T* exactly(llama_memory_i* memory) {
    return typeid(*memory) == typeid(T) ? static_cast<T*>(memory) : nullptr;
}

// Returns nothing for the kinds of memory that sparse attention uses.
std::optional<MemoryParts> parts_of(const llama_context& context) {
    llama_memory_i* memory = context.get_memory();
    if (auto* cache = exactly<llama_kv_cache>(memory)) return MemoryParts{{cache}};
    if (auto* recurrent = exactly<llama_memory_recurrent>(memory))
        return MemoryParts{{}, recurrent};
    if (auto* pair = exactly<llama_kv_cache_iswa>(memory)) {
        return MemoryParts{{pair->get_base(), pair->get_swa()}};
    }
    if (auto* hybrid = exactly<llama_memory_hybrid>(memory)) {
        return MemoryParts{{hybrid->get_mem_attn()}, hybrid->get_mem_recr()};
    }
    if (auto* hybrid = exactly<llama_memory_hybrid_iswa>(memory)) {
        llama_kv_cache_iswa* pair = hybrid->get_mem_attn();
        return MemoryParts{{pair->get_base(), pair->get_swa()}, hybrid->get_mem_recr()};
    }
    return std::nullopt;
}

const char* find_obstacle(const llama_context& context) {
    const llama_model& model = context.get_model();
    const std::optional<MemoryParts> parts = parts_of(context);
    if (!parts) return "the model has sparse attention";
    // Recurrent state and sliding windows are carried over as they are, without the edit.
    if (parts->caches.empty() || parts->caches[0]->n_swa || parts->caches[0]->layers.empty()) {
        return "no layer of the model attends to the whole context, so none would see an edit";
    }
    // The last two number an image's rows and columns from 0, wherever the image is.
    if (model.pos_embd || llama_model_has_encoder(&model) || model.arch == LLM_ARCH_SENSENOVA_U1 ||
        model.hparams.rope_section_order != LLAMA_ROPE_SECTION_ORDER_TYXZ) {
        return "the model encodes positions in a way that a rotation cannot change";
    }
    return nullptr;
}

// Returns the first position that the token at `position` attends to.
llama_pos window_start(const llama_kv_cache& cache, llama_pos position) {
    const llama_pos window = cache.n_swa;
    if (cache.swa_type == LLAMA_SWA_TYPE_NONE) return 0;
    if (cache.swa_type == LLAMA_SWA_TYPE_CHUNKED) return position / window * window;
    return std::max(0, position - window + 1);
}

// Uninitialized memory, in huge pages on Linux. Faulting small ones in takes longer than a copy.
using Buffer = std::unique_ptr<char, decltype(&std::free)>;

Buffer allocate(size_t size) {
    constexpr size_t kHugePage = 2 << 20;
    void* memory;
    if (posix_memalign(&memory, kHugePage, size)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    return {static_cast<char*>(memory), &std::free};
}

// Calls `copy(tensor, data, offset, size)` for each contiguous part of some cells' rows, to copy
// between the tensor and `data`. Returns the end of the data.
template <class Copy>
char* copy_cells(Copy copy, ggml_tensor* tensor, bool is_transposed, const CellIndexes& cells,
                 char* data) {
    if (!tensor) return data;  // MLA has no V cache
    const size_t cell_bytes = is_transposed ? ggml_element_size(tensor) : tensor->nb[1];
    for (int64_t line = 0; line < (is_transposed ? tensor->ne[0] : 1); ++line) {
        for (size_t first = 0, end = 0; first < cells.size(); first = end) {
            while (end < cells.size() && cells[end] == cells[first] + (end - first)) ++end;
            const size_t size = (end - first) * cell_bytes;
            copy(tensor, data, (line * tensor->ne[1] + cells[first]) * cell_bytes, size);
            data += size;
        }
    }
    return data;
}

// Rotates one layer's keys in host memory, as if they had been computed `distance` positions later.
class KeyRotation {
  public:
    KeyRotation(const llama_context& context, const llama_kv_cache::kv_layer& layer,
                llama_pos distance)
        : hparams_(context.get_model().hparams),
          rope_(context.get_model().get_rope_params(context.get_cparams(), layer.il)),
          layer_(layer),
          distance_(distance) {}

    void apply(char* keys, int64_t count) const {
        const bool has_rope = rope_.n_rot && rope_.type != LLAMA_ROPE_TYPE_NONE;
        if (!distance_ || !has_rope || ggml_is_empty(layer_.k)) return;
        const Buffer scratch = allocate(scratch_bytes());
        for (int64_t first = 0; first < count; first += kBlockCells) {
            const ggml_context_ptr ggml(ggml_init({scratch_bytes(), scratch.get(), false}));
            ggml_tensor* block = ggml_new_tensor_2d(ggml.get(), layer_.k->type, layer_.k->ne[0],
                                                    std::min(kBlockCells, count - first));
            block->data = keys + first * block->nb[1];
            ggml_cgraph* graph = ggml_new_graph(ggml.get());
            ggml_build_forward_expand(graph, build_graph(ggml.get(), block));
            if (ggml_graph_compute_with_ctx(ggml.get(), graph, 1) != GGML_STATUS_SUCCESS) {
                throw std::runtime_error("the keys could not be rotated");
            }
        }
    }

  private:
    static constexpr int64_t kBlockCells = 32;  // so that the floats stay in the L2 cache

    // An upper bound: ten tensors of a block's size, the Hadamard matrix, and the graph itself.
    size_t scratch_bytes() const {
        const size_t hadamard = layer_.k_rot ? ggml_nbytes(layer_.k_rot) : 0;
        return 10 * kBlockCells * layer_.k->ne[0] * sizeof(float) + hadamard + (1 << 20);
    }

    // A quantized K cache holds its keys after a Hadamard transform, which is its own inverse. Some
    // models multiply the keys by a norm's weights after RoPE. Both are undone for the rotation.
    ggml_tensor* build_graph(ggml_context* ggml, ggml_tensor* block) const {
        ggml_tensor* hadamard = copy_to_host(ggml, layer_.k_rot);
        ggml_tensor* norm = copy_to_host(ggml, rope_.k_norm);
        ggml_tensor* keys = ggml_reshape_3d(ggml, ggml_cast(ggml, block, GGML_TYPE_F32),
                                            hparams_.n_embd_head_k(layer_.il),
                                            hparams_.n_head_kv(layer_.il), block->ne[1]);
        if (hadamard) keys = llama_mul_mat_hadamard(ggml, keys, hadamard);
        if (norm) keys = ggml_div(ggml, keys, norm);
        keys = ggml_rope_set_offset(rope(ggml, keys), rope_.n_offs);
        if (norm) keys = ggml_mul(ggml, keys, norm);
        if (hadamard) keys = llama_mul_mat_hadamard(ggml, keys, hadamard);
        return ggml_cpy(ggml, ggml_reshape(ggml, keys, block), block);
    }

    ggml_tensor* rope(ggml_context* ggml, ggml_tensor* keys) const {
        // An M-RoPE position has four coordinates. The last is 0 for both text and images.
        const bool is_mrope = rope_.type & GGML_ROPE_TYPE_MROPE;
        const int64_t count = keys->ne[2];
        ggml_tensor* distances =
            ggml_new_tensor_1d(ggml, GGML_TYPE_I32, count * (is_mrope ? 4 : 1));
        std::fill_n(static_cast<int32_t*>(ggml_set_zero(distances)->data),
                    count * (is_mrope ? 3 : 1), distance_);
        // The keys have YaRN's magnitude already, so this cancels the factor that ggml applies.
        const float scale = rope_.ext_factor ? 1 / (1 + 0.1f * std::log(1 / rope_.freq_scale)) : 1;
        ggml_tensor* factors = copy_to_host(ggml, rope_.factors);
        if (!is_mrope) {
            return ggml_rope_ext_inplace(ggml, keys, distances, factors, rope_.n_rot, rope_.type,
                                         rope_.n_ctx_orig, rope_.freq_base, rope_.freq_scale,
                                         rope_.ext_factor, scale, rope_.beta_fast, rope_.beta_slow);
        }
        auto sections = hparams_.rope_sections;
        return ggml_rope_multi_inplace(ggml, keys, distances, factors, rope_.n_rot, sections.data(),
                                       rope_.type, rope_.n_ctx_orig, rope_.freq_base,
                                       rope_.freq_scale, rope_.ext_factor, scale, rope_.beta_fast,
                                       rope_.beta_slow);
    }

    static ggml_tensor* copy_to_host(ggml_context* ggml, const ggml_tensor* tensor) {
        if (!tensor) return nullptr;
        ggml_tensor* copy = ggml_dup_tensor(ggml, tensor);
        ggml_backend_tensor_get(tensor, copy->data, 0, ggml_nbytes(tensor));
        return copy;
    }

    const llama_hparams& hparams_;
    const llama_rope_params rope_;
    const llama_kv_cache::kv_layer& layer_;
    const llama_pos distance_;
};

// A copy of a sequence's cells in one KV cache, from position `start` to `end`, moved by
// `distance`. Of a sliding window, only the last token's window is copied.
class CellRange {
  public:
    CellRange(const llama_context& context, llama_kv_cache& cache, llama_seq_id sequence,
              llama_pos start, llama_pos end, llama_pos distance)
        : cache_(&cache), window_start_(window_start(cache, end - 1 + distance)) {
        const llama_kv_cells& cells = cache.get_cells(sequence);
        if (cells.seq_pos_min(sequence) >
            std::max(start, window_start(cache, end + distance) - distance)) {
            throw std::runtime_error("tokens that it needs have left the sliding window");
        }
        start = std::max(start, window_start_ - distance);
        CellIndexes indexes;
        for (uint32_t i = 0; i < cells.size(); ++i) {
            if (cells.pos_in(i, start, end) && cells.seq_has(i, sequence)) indexes.push_back(i);
        }
        std::stable_sort(indexes.begin(), indexes.end(), [&](uint32_t first, uint32_t second) {
            return cells.pos_get(first) < cells.pos_get(second);
        });
        for (uint32_t i : indexes) {
            const llama_kv_cell_ext& ext = cells.ext_get(i);
            positions_.push_back(cells.pos_get(i) + distance);
            coordinates_.push_back({ext.x + distance, ext.y + distance, ext.tok});
        }

        size_t cell_bytes = 0;
        for (const auto& layer : cache.layers) {
            cell_bytes += layer.k->nb[1] + (layer.v ? layer.v->nb[1] : 0);
        }
        rows_ = allocate(indexes.size() * cell_bytes);
        char* data = rows_.get();
        const uint32_t stream = cache.get_stream(sequence);
        for (const auto& layer : cache.layers) {
            char* keys = data;
            data =
                copy_cells(ggml_backend_tensor_get, layer.k_stream[stream], false, indexes, data);
            KeyRotation(context, layer, distance).apply(keys, indexes.size());
            data = copy_cells(ggml_backend_tensor_get, layer.v_stream[stream], cache.v_trans,
                              indexes, data);
        }
    }

    void append_to(llama_seq_id sequence) const {
        // This makes room, and libllama relies on a window having no gap.
        cache_->seq_rm(sequence, 0, window_start_);
        llama_batch_allocr allocator(cache_->hparams.n_pos_per_embd());
        llama_ubatch batch = allocator.ubatch_reserve(positions_.size(), 1);
        batch.seq_id_unq[0] = sequence;
        std::copy(positions_.begin(), positions_.end(), batch.pos);
        std::fill_n(batch.n_seq_id, batch.n_tokens, 1);
        std::fill_n(batch.seq_id, batch.n_tokens, &sequence);
        const llama_kv_cache::slot_info free_cells = cache_->find_slot(batch, false);
        if (free_cells.empty()) throw std::runtime_error("the KV cache is full");
        cache_->apply_ubatch(free_cells, batch);

        const CellIndexes& indexes = free_cells.idxs[0];
        const uint32_t stream = cache_->get_stream(sequence);
        for (size_t i = 0; i < indexes.size(); ++i) {
            cache_->v_cells[stream].ext_set(indexes[i], coordinates_[i]);
        }
        char* data = rows_.get();
        for (const auto& layer : cache_->layers) {
            data =
                copy_cells(ggml_backend_tensor_set, layer.k_stream[stream], false, indexes, data);
            data = copy_cells(ggml_backend_tensor_set, layer.v_stream[stream], cache_->v_trans,
                              indexes, data);
        }
    }

  private:
    llama_kv_cache* cache_;
    llama_pos window_start_;  // of the last token, at its new position
    std::vector<llama_pos> positions_;
    std::vector<llama_kv_cell_ext> coordinates_;
    Buffer rows_{nullptr, &std::free};  // each layer's keys, and then its values
};

// A copy of a sequence's recurrent state, in libllama's serialized form.
class RecurrentState : llama_io_write_i, llama_io_read_i {
  public:
    RecurrentState(llama_memory_recurrent& memory, llama_seq_id sequence, llama_pos distance)
        : memory_(memory), distance_(distance) {
        memory.state_write(*this, sequence);  // Without a buffer, this only counts the bytes.
        bytes_ = allocate(std::exchange(offset_, 0));
        memory.state_write(*this, sequence);
    }

    void replace(llama_seq_id sequence) {
        offset_ = 0;
        memory_.state_read(*this, sequence);
        memory_.seq_add(sequence, -1, -1, distance_);
    }

  private:
    void write(const void* source, size_t size) override {
        if (bytes_) std::memcpy(bytes_.get() + offset_, source, size);
        offset_ += size;
    }
    void write_tensor(ggml_tensor* tensor, size_t offset, size_t size) override {
        if (bytes_) ggml_backend_tensor_get(tensor, bytes_.get() + offset_, offset, size);
        offset_ += size;
    }
    void read(void* target, size_t size) override {
        std::memcpy(target, bytes_.get() + offset_, size);
        offset_ += size;
    }
    void read_tensor(ggml_tensor* tensor, size_t offset, size_t size) override {
        ggml_backend_tensor_set(tensor, bytes_.get() + offset_, offset, size);
        offset_ += size;
    }
    size_t n_bytes() override { return offset_; }

    llama_memory_recurrent& memory_;
    const llama_pos distance_;
    Buffer bytes_{nullptr, &std::free};
    size_t offset_ = 0;
};

}  // namespace

struct KVRange {
    std::vector<CellRange> cells;
    std::optional<RecurrentState> recurrent;
};

// The functions that native/memory.py calls. They log the reason of a failure.
extern "C" {

// Returns why a context's tokens cannot be moved to other positions, or null if they can.
const char* paceline_kv_shift_obstacle(const llama_context* context) {
    return find_obstacle(*context);
}

// Copies a sequence from position `start` on, moved by `distance`. Returns null on failure.
KVRange* paceline_kv_range_copy(llama_context* context, llama_seq_id sequence, llama_pos start,
                                llama_pos distance) try {
    context->synchronize();
    const MemoryParts parts = parts_of(*context).value();
    const llama_pos end = context->get_memory()->seq_pos_max(sequence) + 1;
    if (start >= end || start + distance < 0) throw std::runtime_error("there is no such range");
    auto range = std::make_unique<KVRange>();
    for (llama_kv_cache* cache : parts.caches) {
        range->cells.emplace_back(*context, *cache, sequence, start, end, distance);
    }
    if (parts.recurrent) range->recurrent.emplace(*parts.recurrent, sequence, distance);
    return range.release();
} catch (const std::exception& error) {
    LLAMA_LOG_ERROR("%s\n", error.what());
    return nullptr;
}

// Appends a range to a sequence that ends where the range begins, and returns whether that worked.
// After a failure, the sequence may have lost its sliding window or gained some of the cells.
bool paceline_kv_range_append(llama_context* context, llama_seq_id sequence, KVRange* range) try {
    context->synchronize();
    for (const CellRange& cells : range->cells) cells.append_to(sequence);
    if (range->recurrent) range->recurrent->replace(sequence);
    return true;
} catch (const std::exception& error) {
    LLAMA_LOG_ERROR("%s\n", error.what());
    return false;
}

void paceline_kv_range_free(KVRange* range) { delete range; }

}  // extern "C"
}  // namespace paceline
