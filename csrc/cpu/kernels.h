// The CPU kernels that Python calls. Native code calls the products through products.h instead.
//
// The sources are compiled once for each build in setup.py, into the namespace that TSX_ISA names,
// and reached through that build's `Kernels` table. A build that only adds a dot product of bytes
// compiles the integer kernels alone, and takes the rest from the build that TSX_BASE names. In any
// other build the two names are the same.
//
// Kernels trust their arguments: Python has checked dtypes, shapes, devices and contiguity. A mask
// is one byte an element. `threads` is an upper limit, and no result depends on it.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "blocks.h"
#include "convolution.h"
#include "layouts.h"

namespace tsx::cpu {

namespace TSX_BASE {

// mask[rows, cols] = the k highest scores of each row; see keys.h for the order and for `prefer`.
void topk_mask(const void* scores, Dtype dtype, int64_t rows, int64_t cols, int64_t k,
               bool absolute, const uint8_t* prefer, uint8_t* mask, int threads);

// out = mask ? x : 0, for elements of 2 or 4 bytes. `out` may be `x`.
void apply_mask(const void* x, int itemsize, const uint8_t* mask, int64_t count, void* out,
                int threads);

// out[rows, cols] = x quantized to the default grid, and zero where the optional mask is 0.
void fake_quantize(const void* x, Dtype dtype, const uint8_t* mask, int64_t rows, int64_t cols,
                   int64_t group_size, const GridParams& params, void* out, int threads);

// Quantizes x to codes[rows, cols], scales[rows, groups] and, unless null, as many zero_points.
void quantize(const void* x, Dtype dtype, const uint8_t* mask, int64_t rows, int64_t cols,
              int64_t group_size, const GridParams& params, uint8_t* codes, BFloat16* scales,
              uint8_t* zero_points, int threads);

// The same two for the full-range grid. With `fits_float16`, its scales are float16 values too.
void full_range_fake_quantize(const void* x, Dtype dtype, const uint8_t* mask, int64_t rows,
                              int64_t cols, int64_t group_size, int bits, bool fits_float16,
                              void* out, int threads);
void full_range_quantize(const void* x, Dtype dtype, const uint8_t* mask, int64_t rows,
                         int64_t cols, int64_t group_size, int bits, bool fits_float16,
                         uint8_t* codes, BFloat16* scales, int threads);

// Writes mask[rows, cols] as a bitmask, each row starting on a byte; returns how many bits it set.
int64_t pack_mask(const uint8_t* mask, int64_t rows, int64_t cols, uint8_t* bitmask, int threads);

// Transposes the bitmask of a [rows, cols] mask.
void transpose_bitmask(const uint8_t* bitmask, int64_t rows, int64_t cols, uint8_t* out,
                       int threads);

// x is [channels, rows, columns], and y likewise. The padding is on both sides.
void max_pool(const Axis& rows, const Axis& columns, int64_t channels, const float* x, float* y,
              int threads);

// Transposes x[count, rows, cols] into out[count, cols, rows].
void transpose_matrices(const void* x, Dtype dtype, int64_t count, int64_t rows, int64_t cols,
                        void* out, int threads);

// The first pass of packing: writes the offsets, lengths and rows into a buffer that holds only its
// edges and zeros. Returns the number of steps, which gives the size of the whole buffer.
int64_t plan_slices(const Slices& layout, const uint8_t* bitmask, uint8_t* data, int threads);

// The second pass: writes the other arrays into a zeroed buffer that begins with the first's
// result. `values` has one for each set bit. If it is null, the result is an index (see slices.h).
void fill_slices(const Slices& layout, const uint8_t* bitmask, const void* values,
                 const BFloat16* scales, const uint8_t* zero_points, uint8_t* data, int threads);

// Packs a dense weight's values at an index's entries into `data`, as float32 slices. With
// `transposed`, the weight is stored as [cols, rows].
void gather_slices(const Slices& layout, const uint8_t* index, const void* weight, Dtype dtype,
                   bool transposed, uint8_t* data, int threads);

// out[rows, cols] = grad[tokens, rows]^T * x[tokens, cols] at an index's entries, zero elsewhere.
// `sums` is zeroed workspace of one float an entry.
void slices_outer(const Slices& layout, const uint8_t* index, const void* grad, const void* x,
                  Dtype dtype, int64_t tokens, float* sums, void* out, int threads);

// Writes codes[rows, cols] and their groups' parameters into a zeroed buffer.
void fill_panels(const Panels& layout, const uint8_t* codes, const BFloat16* scales,
                 const uint8_t* zero_points, uint8_t* data, int threads);

// y[tokens, rows] = x[tokens, cols] * weight^T + bias, all of `dtype`, accumulated in float.
template <class Layout>
using Linear = void(const Layout& layout, const uint8_t* data, const void* x, const void* bias,
                    Dtype dtype, int64_t tokens, void* y, int threads);
Linear<Slices> slices_linear;
Linear<Panels> panels_linear;

// out[count, cols] = weight[indices], in the encoding's dtype.
template <class Layout>
using Lookup = void(const Layout& layout, const uint8_t* data, const int64_t* indices,
                    int64_t count, void* out, int threads);
Lookup<Slices> slices_lookup;
Lookup<Panels> panels_lookup;

}  // namespace TSX_BASE

// The kernels that multiply integers, or call those that do. They are compiled for every build.
namespace TSX_ISA {

using namespace TSX_BASE;

// Linear with each token quantized first.
template <class Layout>
using IntegerLinear = void(const Layout& layout, const GridParams& input_grid, const uint8_t* data,
                           const void* x, const void* bias, Dtype dtype, int64_t tokens, void* y,
                           int threads);
IntegerLinear<Slices> integer_slices_linear;
IntegerLinear<Panels> integer_panels_linear;

// y = x after each of the blocks in turn, where both are [sequences, length, features].
//
// A decoder has inputs for each block, and the next two are null. For an encoder, `spans` has a
// TokenSpan for each sequence, or is null if all tokens count; and `score_bias` is null, or float
// [sequences, heads, length, length] to add to every block's attention scores.
void run_blocks(const std::vector<Block>& blocks, const std::vector<DecoderInputs>& decoder_inputs,
                const Sequences& sequences, const int64_t* spans, const float* score_bias,
                const void* x, Dtype dtype, void* y, int threads);

// x is [images, channels, pixels], and y and any `residual` are [images, filters, output pixels].
void convolve(const Convolution& convolution, int64_t images, const float* x, const float* residual,
              float* y, int threads);

// x[tokens, cols] has the `counts` tokens of each expert in turn, and y[tokens, rows / experts]
// gets their products.
void multiply_experts(const Layer& stack, int64_t experts, const int64_t* counts, const float* x,
                      int64_t cols, float* y, int threads);

}  // namespace TSX_ISA

// Every kernel above. The table and the Python bindings are both made from this list.
// clang-format off
#define TSX_CPU_KERNELS(ENTRY)                                                   \
  ENTRY(topk_mask) ENTRY(apply_mask) ENTRY(fake_quantize) ENTRY(quantize)        \
  ENTRY(full_range_fake_quantize) ENTRY(full_range_quantize)                     \
  ENTRY(pack_mask) ENTRY(transpose_bitmask) ENTRY(transpose_matrices)            \
  ENTRY(plan_slices) ENTRY(fill_slices) ENTRY(slices_linear) ENTRY(slices_lookup) \
  ENTRY(gather_slices) ENTRY(slices_outer)                                       \
  ENTRY(fill_panels) ENTRY(panels_linear) ENTRY(panels_lookup)                   \
  ENTRY(integer_slices_linear) ENTRY(integer_panels_linear) ENTRY(run_blocks)   \
  ENTRY(convolve) ENTRY(max_pool) ENTRY(multiply_experts)
// clang-format on

struct Kernels {
#define TSX_MEMBER(name) decltype(&TSX_ISA::name) name;
  TSX_CPU_KERNELS(TSX_MEMBER)
};

// The builds that this processor can run, by name, slowest first.
using Builds = std::vector<std::pair<std::string, Kernels>>;
Builds supported_kernels();

}  // namespace tsx::cpu
