// Panel layouts.
//
// A panel is 16 rows of a weight matrix, stored so that one vector load gives each row its own
// 32-bit lane. A lane then adds up one output from start to end, with no horizontal sum. A panel
// is a run of blocks; a block covers kValues columns, and is as large as the 16 GGUF blocks that
// it was made from.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "ggml_abi.h"

namespace paceline {

inline constexpr int kLanes = 16;
inline constexpr int kStepValues = 32;  // columns that the inner loop takes at a time
inline constexpr int kStepQuads = 8;    // a quad is four adjacent columns, a byte each

// Where a word's four bytes go when it is taken apart into two pairs of halves.
inline constexpr int kInPairs[] = {0, 2, 1, 3};

using Words = uint32_t[kLanes];
using Halves = uint16_t[kLanes];

// The unsigned codes of one step. The first words hold the low bits of each quad, and the others
// the rest. In both, a quad's bits lie above those of the quad before, until the bytes are full.
template <int Bits>
struct Codes {
    static constexpr int kLowBits = std::bit_floor(unsigned{Bits}), kHighBits = Bits - kLowBits;
    Words words[Bits];
};

// What the 4-bit codes of some formats stand for, and the bits that those values need.
struct Levels {
    int bits;
    int8_t values[16];
};
inline constexpr Levels kNonLinear{
    8, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
inline constexpr Levels kTwiceFp4{5, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};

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

// weight = scale * half step's scale * (code - 2^(Bits - 1))
template <ggml::Type Type, int Bits, int ScaleBits>
struct HalfSteps {
    static constexpr ggml::Type kType = Type;
    static constexpr int kValues = 256;
    Words half_step_scales[ScaleBits / 2];  // as in GGUF: signed bytes, or 6 bits that are 32 more
    Codes<Bits> codes[8];
    Halves scale;
};

// weight = scale * half step's scale * code - min_scale * half step's min
struct TwoBit {
    static constexpr ggml::Type kType = ggml::Type::Q2_K;
    static constexpr int kValues = 256;
    Halves scale, min_scale;
    Words half_step_factors[4];  // a byte each, with the min above the scale
    Codes<2> codes[8];
};

using Exponents = int8_t[kLanes];  // unsigned; a scale is 2^(exponent - 128)

// weight = scale * level of the code
template <ggml::Type Type, const Levels& Table, class Scales>
struct Tabulated {
    static constexpr ggml::Type kType = Type;
    static constexpr int kValues = 32;
    Scales scale;
    Codes<4> codes;
};

// weight = scale * (step's scale - 32) * non-linear level of the code
struct TabulatedSteps {
    static constexpr ggml::Type kType = ggml::Type::IQ4_XS;
    static constexpr int kValues = 256;
    Halves scale;
    // Step i's low four bits are nibble i / 4 of byte i % 4. Its top two are likewise half i / 4 of
    // a nibble, and the nibbles are in the order of kInPairs.
    Halves step_scale_tops;
    Words step_scales;
    Codes<4> codes[8];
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

using Formats = FormatList<Symmetric<ggml::Type::Q4_0, 4>,                      //
                           Symmetric<ggml::Type::Q5_0, 5>,                      //
                           Symmetric<ggml::Type::Q8_0, 8>,                      //
                           WithMins<ggml::Type::Q4_K, 4>,                       //
                           WithMins<ggml::Type::Q5_K, 5>,                       //
                           HalfSteps<ggml::Type::Q6_K, 6, 8>,                   //
                           HalfSteps<ggml::Type::Q3_K, 3, 6>,                   //
                           TwoBit,                                              //
                           Tabulated<ggml::Type::IQ4_NL, kNonLinear, Halves>,   //
                           Tabulated<ggml::Type::MXFP4, kTwiceFp4, Exponents>,  //
                           TabulatedSteps,                                      //
                           Unquantized<ggml::Type::F16, uint16_t>,              //
                           Unquantized<ggml::Type::BF16, uint16_t>,             //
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
