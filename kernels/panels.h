// A model's weights in panel form.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "formats.h"

namespace paceline {

class PanelStore;

// One weight tensor: its matrices one after another, each a run of panels.
class Panels {
  public:
    Panels(const PanelStore& store, const ggml::Tensor& source, const Layout& layout);

    const PanelStore& store;
    const int64_t blocks;      // in a panel
    const int64_t per_matrix;  // panels
    const int64_t count;
    const size_t panel_bytes;

    ggml::Type type() const { return layout_.type; }
    const char* panel(int64_t index) const { return data_ + index * panel_bytes; }

    bool packed() const { return packed_; }
    void pack(int64_t index);
    // Call when every panel is packed, and no thread is asking whether they are.
    void finish_packing();

  private:
    friend class PanelStore;

    const ggml::Tensor& source_;
    const Layout& layout_;
    char* data_ = nullptr;
    bool packed_ = false;
};

// Owns the panels of one model. It must not outlive that model: its keys are the addresses of the
// model's tensors, which the next model may be given again.
class PanelStore {
  public:
    explicit PanelStore(bool coarse) : coarse(coarse) {}
    PanelStore(const PanelStore&) = delete;
    ~PanelStore();

    const bool coarse;  // see `find_layout`

    size_t bytes() const { return bytes_; }

    // Makes room on first sight of a tensor; throws std::bad_alloc if there is none.
    Panels& find_or_add(const ggml::Tensor& weight, const Layout& layout);

  private:
    char* allocate(size_t bytes);

    std::unordered_map<const ggml::Tensor*, Panels> panels_;
    std::vector<std::span<char>> mappings_;
    std::span<char> free_;
    size_t bytes_ = 0;
};

}  // namespace paceline
