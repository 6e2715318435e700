// Panel layouts.
//
// A panel is 16 rows of a weight matrix, stored so that one vector load gives each row its own
// 32-bit lane. A lane then adds up one output from start to end, with no horizontal sum. A panel
// is a run of blocks; a block covers kValues columns, and is as large as the 16 GGUF blocks that
// it was made from.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ggml_abi.h"

namespace paceline {

inline constexpr int kLanes = 16;
inline constexpr int kStepValues = 32;  // columns that the inner loop takes at a time
inline constexpr int kStepQuads = 8;    // a quad is four adjacent columns, a byte each

using Words = uint32_t[kLanes];
using Halves = uint16_t[kLanes];

// The unsigned codes of one step.
//   8 bits: word q is quad q.
//   Fewer: word q / 2 holds the low four bits of quad q, an even quad's in the low nibbles. The
//   remaining bits follow in the next words, each quad's above those of the quad before.
template <int Bits>
struct Codes {
    Words words[Bits];
};

// weight = scale * (code - 2^(Bits - 1))
template <ggml::Type Type, int Bits>
struct Symmetric {
    static constexpr ggml::Type kType = Type;
    static constexpr int kValues = 32;
    Halves scale;
    Codes<Bits> codes;
};

// weight = scale * step's scale * code - min_scale * step's min
template <ggml::Type Type, int Bits>
struct WithMins {
    static constexpr ggml::Type kType = Type;
    static constexpr int kValues = 256;
    Halves scale, min_scale;
    Words step_factors[3];  // eight scales and eight mins of 6 bits, packed as in GGUF
    Codes<Bits> codes[8];
};

// weight = scale * half step's scale * (code - 32)
struct SixBit {
    static constexpr ggml::Type kType = ggml::Type::Q6_K;
    static constexpr int kValues = 256;
    Words half_step_scales[4];  // sixteen signed bytes
    Codes<6> codes[8];
    Halves scale;
};

// Rows are padded with zeros to whole blocks.
template <ggml::Type Type, class Value>
struct Unquantized {
    static constexpr ggml::Type kType = Type;
    static constexpr int kValues = 16;
    Value columns[kValues][kLanes];
};

template <class... Block>
struct FormatList {};

using Formats = FormatList<Symmetric<ggml::Type::Q4_0, 4>,           //
                           Symmetric<ggml::Type::Q5_0, 5>,           //
                           Symmetric<ggml::Type::Q8_0, 8>,           //
                           WithMins<ggml::Type::Q4_K, 4>,            //
                           WithMins<ggml::Type::Q5_K, 5>,            //
                           SixBit,                                   //
                           Unquantized<ggml::Type::F16, uint16_t>,   //
                           Unquantized<ggml::Type::BF16, uint16_t>,  //
                           Unquantized<ggml::Type::F32, float>>;

// A format, as the code that is not specialised for it sees it.
struct Layout {
    ggml::Type type;
    int block_values;
    size_t block_bytes;
    // Writes a panel from its first `rows` rows. The panel starts out as zeros.
    void (*pack)(const char* source, size_t row_bytes, int rows, int64_t columns, char* panel);
};

// Null for a type without a kernel. A coarse layout rounds Q8_0 to Q5_0, which is for draft models.
const Layout* find_layout(ggml::Type type, bool coarse = false);

}  // namespace paceline
