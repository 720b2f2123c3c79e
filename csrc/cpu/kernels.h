// The CPU kernels' interface. Every kernel source is compiled once per instruction set, into the
// namespace that TSX_ISA names, and reached through that build's `Kernels` table.
//
// Kernels trust their arguments: Python has checked dtypes, shapes, devices and contiguity. A mask
// is one byte an element. `threads` is an upper limit, and no result depends on it.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "../dtype.h"

namespace tsx::cpu {

// How a packed [rows, cols] weight stores its numbers: weight = (code - zero point) * scale.
struct Encoding {
  int64_t rows, cols;
  int64_t group_size;
  int code_bits;  // 4 or 8; 0 when the values are floats of `dtype`
  int zero_code;  // every group's zero point, or -1 when each group stores its own
  Dtype dtype;
};

// Sorted slices, drawn in torchsparse_ext/formats/slices.py. `*_at` are byte offsets in the buffer.
struct Slices {
  Encoding encoding;
  int64_t panels, panel_rows, tiles, tile_groups, block_height;
  int64_t edges_at, offsets_at, lengths_at, rows_at, scales_at, zero_points_at, columns_at;
};

// Dense codes in panels of 16 rows, drawn in torchsparse_ext/formats/panels.py.
struct Panels {
  Encoding encoding;
  int64_t panels, groups, group_words, row_words;
  int64_t words_at, scales_at, zero_points_at;
};

// The default grid. An input may have a fixed range, whose scale is a bfloat16 value too.
struct Rounding {
  int bits;
  bool symmetric;
  float scale;     // of a fixed range; 0 when each group has its own
  int zero_point;  // of a fixed range
};

// mask[rows, cols] = the k highest scores of each row; see keys.h for the order and for `prefer`.
using TopkMask = void(const void* scores, Dtype dtype, int64_t rows, int64_t cols, int64_t k,
                      bool absolute, const uint8_t* prefer, uint8_t* mask, int threads);

// out = mask ? x : 0, for elements of 2 or 4 bytes. `out` may be `x`.
using ApplyMask = void(const void* x, int itemsize, const uint8_t* mask, int64_t count, void* out,
                       int threads);

// out[rows, cols] = x on the default grid, zero where the optional mask is.
using FakeQuantize = void(const void* x, Dtype dtype, const uint8_t* mask, int64_t rows,
                          int64_t cols, int64_t group_size, const Rounding& rounding, void* out,
                          int threads);

// The same grid as codes[rows, cols], and scales and (unless null) zero_points[rows, groups].
using Quantize = void(const void* x, Dtype dtype, const uint8_t* mask, int64_t rows, int64_t cols,
                      int64_t group_size, const Rounding& rounding, uint8_t* codes,
                      BFloat16* scales, uint8_t* zero_points, int threads);

// Writes mask[rows, cols] as a bitmask, each row starting on a byte; returns how many bits it set.
using PackMask = int64_t(const uint8_t* mask, int64_t rows, int64_t cols, uint8_t* bitmask,
                         int threads);

// The bitmask of a [cols, rows] from that of a [rows, cols].
using TransposeBitmask = void(const uint8_t* bitmask, int64_t rows, int64_t cols, uint8_t* out,
                              int threads);

// out[count, cols, rows] from x[count, rows, cols].
using TransposeMatrices = void(const void* x, Dtype dtype, int64_t count, int64_t rows,
                               int64_t cols, void* out, int threads);

// Fills in the offsets, lengths and rows of a zeroed buffer that has its edges; returns its steps.
using PlanSlices = int64_t(const Slices& layout, const uint8_t* bitmask, uint8_t* data,
                           int threads);

// Writes everything else into a planned, otherwise zeroed buffer. `values` has one per set bit;
// without it the result is a pattern (see slices.h), and needs no room for any.
using FillSlices = void(const Slices& layout, const uint8_t* bitmask, const void* values,
                        const BFloat16* scales, const uint8_t* zero_points, uint8_t* data,
                        int threads);

// Makes `data`, float32 slices, from a pattern and a dense weight; `transposed` if that lies as
// [cols, rows].
using GatherSlices = void(const Slices& layout, const uint8_t* pattern, const void* weight,
                          Dtype dtype, bool transposed, uint8_t* data, int threads);

// out[rows, cols] = grad[tokens, rows]^T * x[tokens, cols] at a pattern's entries, zero elsewhere.
// `sums` is zeroed workspace of one float an entry.
using SlicesOuter = void(const Slices& layout, const uint8_t* pattern, const void* grad,
                         const void* x, Dtype dtype, int64_t tokens, float* sums, void* out,
                         int threads);

// Writes codes[rows, cols] and their groups' parameters into a zeroed buffer.
using FillPanels = void(const Panels& layout, const uint8_t* codes, const BFloat16* scales,
                        const uint8_t* zero_points, uint8_t* data, int threads);

// y[tokens, rows] = x[tokens, cols] * weight^T + bias, all of `dtype`, accumulated in float.
template <class Layout>
using Linear = void(const Layout& layout, const uint8_t* data, const void* x, const void* bias,
                    Dtype dtype, int64_t tokens, void* y, int threads);

// The same with x rounded first, and multiplied as integers. Groups have at most 32,768 columns.
using IntegerLinear = void(const Panels& layout, const Rounding& rounding, const uint8_t* data,
                           const void* x, const void* bias, Dtype dtype, int64_t tokens, void* y,
                           int threads);

// out[count, cols] = weight[indices], in the encoding's dtype.
template <class Layout>
using Lookup = void(const Layout& layout, const uint8_t* data, const int64_t* indices,
                    int64_t count, void* out, int threads);

// Every kernel, as ENTRY(type, name): the table, each build's declarations and the Python bindings
// are all made from this list.
#define TSX_CPU_KERNELS(ENTRY)                 \
  ENTRY(TopkMask, topk_mask)                   \
  ENTRY(ApplyMask, apply_mask)                 \
  ENTRY(FakeQuantize, fake_quantize)           \
  ENTRY(Quantize, quantize)                    \
  ENTRY(PackMask, pack_mask)                   \
  ENTRY(TransposeBitmask, transpose_bitmask)   \
  ENTRY(TransposeMatrices, transpose_matrices) \
  ENTRY(PlanSlices, plan_slices)               \
  ENTRY(FillSlices, fill_slices)               \
  ENTRY(GatherSlices, gather_slices)           \
  ENTRY(Linear<Slices>, slices_linear)         \
  ENTRY(SlicesOuter, slices_outer)             \
  ENTRY(Lookup<Slices>, slices_lookup)         \
  ENTRY(FillPanels, fill_panels)               \
  ENTRY(Linear<Panels>, panels_linear)         \
  ENTRY(IntegerLinear, integer_linear)         \
  ENTRY(Lookup<Panels>, panels_lookup)

struct Kernels {
#define TSX_MEMBER(Type, name) Type* name;
  TSX_CPU_KERNELS(TSX_MEMBER)
#undef TSX_MEMBER
};

// The builds that this processor can run, by name, slowest first.
using Builds = std::vector<std::pair<std::string, Kernels>>;
Builds supported_kernels();

#ifdef TSX_ISA
namespace TSX_ISA {
#define TSX_DECLARE(Type, name) Type name;
TSX_CPU_KERNELS(TSX_DECLARE)
#undef TSX_DECLARE

// For processors with a dot product of bytes, integer_linear.cpp is compiled a second time.
IntegerLinear integer_linear_with_dot;
}  // namespace TSX_ISA
#endif

}  // namespace tsx::cpu
