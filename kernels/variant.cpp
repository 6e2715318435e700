// One instruction set's kernels. Everything compiled here has internal linkage, so that the
// linker cannot hand one variant's instructions to another.
#include "variant.h"

#include VARIANT_HEADER
// The arithmetic, written once in the vocabulary of that header.
#include "attend.h"
#include "limits_probe.h"
#include "multiply.h"
#include "normalize.h"

namespace paceline {

extern const Variant VARIANT = {
    .tile_tokens = kTileTokens,
    .batch_panels = kBatchPanels,
    .product = [](ggml::Type type) { return find_product(Formats{}, type); },
    .attention_scratch = [](const AttentionTask& task) { return Scratch(task, nullptr).bytes; },
    .attend = attend,
    .normalize = normalize,
    .read_memory = read_memory,
    .multiply_bytes = multiply_bytes,
};

}  // namespace paceline
