// Reading the dense panels layout, which torchsparse_ext/formats/layouts/panels.py draws.
#pragma once

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {

constexpr int kPanelHeight = 16;

// A kernel that waits on memory takes one panel at a time, and so reads the weight from end to end.
// Two neighbouring panels at once arrive at half the rate (Zen 4).
constexpr int kPanelVectors = kPanelHeight / kLanes;

// Calls body with the bit width of a code as a compile-time constant.
template <class Body>
void with_code_bits(const Encoding& encoding, const Body& body) {
  if (encoding.code_bits == 4) return body(std::integral_constant<int, 4>{});
  body(std::integral_constant<int, 8>{});
}

inline int64_t stored_words(const Panels& layout) {
  return layout.narrow_bits ? layout.row_words / 4 * layout.narrow_bits : layout.row_words;
}

// Word kWord of the four words of nibbles that narrow panels store in kBits words.
template <int kBits, int kWord>
TSX_INLINE Words widen_word(const Words (&stored)[kBits]) {
  constexpr uint32_t kOnes = 0x11111111;
  if constexpr (kBits == 2) {
    return stored[kWord / 2] >> kWord % 2 * 2 & 3 * kOnes;
  } else if constexpr (kWord < 3) {
    return stored[kWord] & 7 * kOnes;
  } else {
    return (stored[0] >> 3 & kOnes) | (stored[1] >> 2 & 2 * kOnes) | (stored[2] >> 1 & 4 * kOnes);
  }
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
            panel * stored_words(layout) * kPanelHeight + lane;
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
  TSX_INLINE Ints zero_vector(int64_t group) const {
    return zero_points ? load_bytes(zero_points + group * kPanelHeight) : splat(zero_code);
  }
};

template <int kBits>
void widen_rows(const PanelRow rows, int64_t words, uint32_t* target) {
  for (int64_t word = 0, at = 0; word < words; word += 4, at += kBits) {
    prefetch_ahead<kL2>(rows.words + at * kPanelHeight, kBits * kPanelHeight);
    Words stored[kBits];
    unroll<kBits>([&](auto i) TSX_LAMBDA { stored[i] = rows.word_vector(at + i); });
    unroll<4>([&](auto i) TSX_LAMBDA {
      store(target + (word + i) * kPanelHeight, widen_word<kBits, i>(stored));
    });
  }
}

// The rows that a kernel works on together.
template <int kVectors>
struct RowBlock {
  static constexpr int kRows = kVectors * kLanes;
  PanelRow vectors[kVectors];

  // A vector past the last panel repeats that panel; its results are never stored.
  RowBlock(const Panels& layout, const uint8_t* data, int64_t block) {
    for (int v = 0; v < kVectors; ++v) {
      const int64_t row = block * kRows + v * kLanes;
      vectors[v] = PanelRow(layout, data, std::min(row, layout.panels * kPanelHeight - kLanes));
    }
  }

  // The same rows as words of nibbles, which narrow panels are copied into at `room`.
  RowBlock widened(const Panels& layout, uint32_t* room) const {
    if (!layout.narrow_bits) return *this;
    RowBlock wide = *this;
    for (int v = 0; v < kVectors; ++v) {
      uint32_t* const target =
          room + v / kPanelVectors * layout.row_words * kPanelHeight + v % kPanelVectors * kLanes;
      (layout.narrow_bits == 2 ? widen_rows<2> : widen_rows<3>)(vectors[v], layout.row_words,
                                                                target);
      wide.vectors[v].words = target;
    }
    return wide;
  }
  static int64_t words_of_room(const Panels& layout) {
    return round_up(kRows, kPanelHeight) * layout.row_words;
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
