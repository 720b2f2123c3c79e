// Reading the dense panels layout, which torchsparse_ext/formats/panels.py draws.
#pragma once

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {

constexpr int kPanelHeight = 16;

// Calls body with the width of a code as a compile-time constant.
template <class Body>
void with_code_bits(const Encoding& encoding, const Body& body) {
  if (encoding.code_bits == 4) return body(std::integral_constant<int, 4>{});
  body(std::integral_constant<int, 8>{});
}

// Where a row's words and group parameters begin. The next word or group is kPanelHeight further
// on, and the rows after it in the panel follow directly, so a vector load reads kLanes rows.
struct PanelRow {
  const uint32_t* words;
  const BFloat16* scales;
  const uint8_t* zero_points;
  int zero_code;

  PanelRow() = default;
  TSX_INLINE PanelRow(const Panels& layout, const uint8_t* data, int64_t row) {
    const int64_t panel = row / kPanelHeight, lane = row % kPanelHeight;
    const int64_t first_group = panel * layout.groups * kPanelHeight + lane;
    words = reinterpret_cast<const uint32_t*>(data + layout.words_at) +
            panel * layout.row_words * kPanelHeight + lane;
    scales = reinterpret_cast<const BFloat16*>(data + layout.scales_at) + first_group;
    zero_code = layout.encoding.zero_code;
    zero_points = zero_code < 0 ? data + layout.zero_points_at + first_group : nullptr;
  }

  TSX_INLINE Words word_vector(int64_t word) const {
    return load<Words>(words + word * kPanelHeight);
  }
  TSX_INLINE Floats scale_vector(int64_t group) const {
    return load_floats(scales + group * kPanelHeight);
  }
  TSX_INLINE Floats zero_vector(int64_t group) const {
    return to_floats(zero_points ? load_bytes(zero_points + group * kPanelHeight)
                                 : splat(zero_code));
  }
};

// The columns of a group, and the words that they fill. Every group starts on a new word.
struct GroupSpan {
  int64_t first_column, columns, first_word, words;

  TSX_INLINE GroupSpan(const Panels& layout, int64_t group)
      : first_column(group * layout.encoding.group_size),
        columns(std::min(layout.encoding.group_size, layout.encoding.cols - first_column)),
        first_word(group * layout.group_words),
        words(std::min(layout.group_words, layout.row_words - first_word)) {}
};

}  // namespace tsx::cpu::TSX_ISA
