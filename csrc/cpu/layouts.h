// How Python describes a packed weight, and the grid of an input, to the CPU kernels.
#pragma once

#include <cstdint>

#include "../dtype.h"

namespace tsx::cpu {

// How a packed [rows, cols] weight stores its numbers: weight = (code - zero point) * scale.
struct Encoding {
  int64_t rows, cols;
  int64_t group_size;
  int bits;       // of the grid, whose codes are below 2^max(bits, 2)
  int code_bits;  // as stored, 4 or 8; 0 when the values are floats of `dtype`
  int zero_code;  // every group's zero point, or -1 when each group stores its own
  Dtype dtype;
};

// The layout in torchsparse_ext/formats/layouts/slices.py. `*_at` are byte offsets in the buffer.
struct Slices {
  Encoding encoding;
  int64_t bands, band_rows, tiles, tile_groups, block_height;
  int64_t length_unit;  // the steps that each of `lengths` counts: 2 in paired slices, or else 1
  int64_t edges_at, offsets_at, lengths_at, rows_at, scales_at, zero_points_at, columns_at;
};

// Dense codes in panels of 16 rows, drawn in torchsparse_ext/formats/layouts/panels.py.
struct Panels {
  Encoding encoding;
  int64_t panels, groups, group_words, row_words;
  int64_t narrow_bits;  // 2 or 3 if every four words of nibbles are stored in that many; or else 0
  int64_t words_at, scales_at, zero_points_at;
};

// The parameters of the default grid. Activations may have a fixed range, with a bfloat16 scale.
struct GridParams {
  int bits;
  bool symmetric;
  float scale;     // of a fixed range; 0 when each group has its own
  int zero_point;  // of a fixed range
};

}  // namespace tsx::cpu
