// The products of a packed weight, for native code that has its own threads, scratch memory and
// layout of activations. Nothing declared here starts a thread or allocates memory.
//
//     const Product product = slices_product(layout, data, tokens);
//     const Scratch scratch(product.scratch_bytes);  // or any other memory, one for each thread
//     product.run({x, y, {bias}, tokens_now, scratch.data()}, first_row, end_row);
//
// Every product reads and writes both orders of activations. Slices compute feature-major (past two
// tokens) and panels token-major, except in panels_strips.h. The other order costs a transposition.
#pragma once

#include <tuple>

#include "kernels.h"

namespace tsx::cpu {

// A view of a [tokens, features] matrix in the caller's memory.
//
// Token-major, as torch holds it: [t, f] is element t * stride + f, of any dtype.
// Feature-major, so that tokens are a vector's lanes: [t, f] is element f * stride + t, of float32.
// Its tokens are read and written in whole vectors, so the last vector's padding must exist, and
// may be overwritten. What the padding holds reaches no result.
struct Activations {
  void* data;
  int64_t stride;
  bool is_feature_major = false;
  Dtype dtype = Dtype::kFloat32;

  // The view that begins at [token, feature] of this one.
  Activations from(int64_t token, int64_t feature) const {
    const int64_t offset = is_feature_major ? feature * stride + token : token * stride + feature;
    return {static_cast<char*>(data) + offset * itemsize(dtype), stride, is_feature_major, dtype};
  }
};

// What a product does with each sum, while that is still in cache:
//
//     y  =, += or *=  activation(sum + bias[row]) * scales[row]
//
// The vectors have an entry for each row of the whole weight. Unless y is float32, there is only a
// bias, and it has y's dtype.
struct Epilogue {
  enum Store { kAssign, kAdd, kMultiply };

  Vector bias, scales;
  Activation activation = Activation::kNone;
  Store store = kAssign;

  bool only_adds_bias(Dtype dtype) const {
    return !scales.data && activation == Activation::kNone && store == kAssign &&
           (!bias.data || bias.dtype == dtype);
  }
};

// An input that is already quantized, on the fixed range of an integer product's grid. The codes of
// column c are one byte a token, from data + offsets[c] on, and are read in whole vectors.
struct CodedInput {
  const uint8_t* data;
  const int64_t* offsets;
};

// What one call of a product works on. Only `y` and `scratch` are written; `y` may not overlap `x`.
struct Operands {
  Activations x, y;
  Epilogue epilogue;
  int64_t tokens;  // from 1 to the product's max_tokens
  void* scratch;   // the product's scratch_bytes, starting on a cache line
  // Set this to skip transposing or quantizing x, if the last use of `scratch` was a call with the
  // same x and tokens, of a product that `shares_input_with` this one.
  bool reuses_input = false;
  CodedInput
      coded{};  // takes the place of x, in an integer product that was made for over 8 tokens
};

// A weight and the kernel chosen for it. It owns nothing, and threads may share it. No result
// depends on how the caller splits tokens and rows among calls.
struct Product {
  // y = the epilogue of x * weight[first_row:end_row]^T, which is accumulated in float.
  void run(const Operands& operands, int64_t first_row, int64_t end_row) const {
    kernel(*this, operands, first_row, end_row);
  }

  // A kernel takes the arrays of its input from the scratch first, and sizes them by these alone.
  bool shares_input_with(const Product& other) const {
    const auto of = [](const Product& p) {
      const GridParams& grid = p.input_grid;
      return std::tuple(p.kernel, p.max_tokens, p.encoding->cols, p.encoding->group_size,
                        p.encoding->bits, p.encoding->zero_code, grid.bits, grid.symmetric,
                        grid.scale, grid.zero_point);
    };
    return of(*this) == of(other);
  }

  const Encoding* encoding;  // the first member of the layout, which must outlive the product
  const uint8_t* data;
  int64_t work;           // of all tokens, for threads_for
  GridParams input_grid;  // of an integer product
  void (*kernel)(const Product&, const Operands&, int64_t, int64_t);

  int64_t max_tokens;            // in one call
  int64_t token_step, row_step;  // no work is wasted if calls are split at multiples of these
  int64_t scratch_bytes;
};

// `tokens` is the total over all calls. It picks the kernel, and with that the order
// of the float sums: for the same total, the results are those of the `*_linear` kernels.
namespace TSX_BASE {
Product slices_product(const Slices& layout, const uint8_t* data, int64_t tokens);
Product panels_product(const Panels& layout, const uint8_t* data, int64_t tokens);
Product plain_product(const Encoding& encoding, const uint8_t* data, int64_t tokens);

// Copy x[tokens, features] to y in the other order. The first writes zeros to y's padding; the
// second adds a bias of y's dtype to each token, unless that is null.
void to_feature_major(Activations x, Activations y, int64_t tokens, int64_t features);
void to_token_major(Activations x, Activations y, int64_t tokens, int64_t features,
                    const void* bias);

// Applies an epilogue to sums[tokens, rows], which are those of the weight's rows from `first_row`
// on. Both views are float32, in the same order. Feature-major sums are first multiplied by
// `token_scales`, unless that is null.
void apply_epilogue(const Epilogue& epilogue, Activations sums, const float* token_scales,
                    Activations y, int64_t tokens, int64_t first_row, int64_t rows);
}  // namespace TSX_BASE

// These quantize each token of x to `input_grid`, and multiply in integers.
namespace TSX_ISA {
Product integer_product(const Panels& layout, const GridParams& input_grid, const uint8_t* data,
                        int64_t tokens);
Product integer_product(const Slices& layout, const GridParams& input_grid, const uint8_t* data,
                        int64_t tokens);

// Whether there is such a product, and it beats the float one. The input's grid must be evenly
// spaced, which a symmetric one of 2 bits is not.
inline bool is_evenly_spaced(const GridParams& grid) {
  return grid.bits > 2 || !grid.symmetric || grid.scale > 0;
}
inline bool prefers_integers(const Panels& layout, const GridParams& input_grid, int64_t) {
  return layout.encoding.group_size <= 32768 && is_evenly_spaced(input_grid);  // fits 32 bits
}
inline bool prefers_integers(const Slices& layout, const GridParams& input_grid, int64_t tokens) {
  const bool has_kernel = layout.length_unit == 2 && (tokens > 1 || layout.encoding.code_bits == 4);
  return has_kernel && is_evenly_spaced(input_grid);
}
}  // namespace TSX_ISA

}  // namespace tsx::cpu
