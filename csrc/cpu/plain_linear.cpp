// y[M, N] = x[M, K] * weight[N, K]^T, for floats as torch holds them, accumulated in float.
//
// A layer on its own leaves this to BLAS. Inside a fused block, it saves leaving the native code.
// The lanes are tokens, so the weight needs no packing: each element of it is broadcast.
#include "float_tiles.h"
#include "product_kernel.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int64_t kBlockRows = 32, kBatchTokens = 192;

template <int kVectors>
TSX_NOINLINE void multiply_strip(const float* weight, int64_t rows, int64_t cols, const float* x,
                                 float* target, int64_t stride) {
  constexpr int kRows = tile_rows(kVectors);
  for (int64_t row = 0; row < rows; row += kRows) {
    Floats sums[kRows][kVectors] = {};
    multiply_floats(weight + row * cols, rows - row, cols, 1, x, cols, sums);
    for_each_sum(sums, [&](int r, int v, Floats sum)
                           TSX_LAMBDA { store(target + (row + r) * stride + v * kLanes, sum); });
  }
}

struct Strips : Kernel<Encoding> {
  float* const strips = arena.take<float>(cols * max_tokens);  // [strip][column][token]
  float* const sums = arena.take<float>(kBlockRows * max_tokens);
  float* const widened = arena.take<float>(kBlockRows * cols + kLanes);

  void load_input() const {
    for_each_strip(tokens, [&](int64_t first, int vectors) {
      const Activations strip{strips + first * cols, vectors * kLanes, true};
      const int64_t count = std::min(strip.stride, tokens - first);
      x.is_feature_major ? apply_epilogue({}, x.from(first, 0), nullptr, strip, count, 0, cols)
                         : to_feature_major(x.from(first, 0), strip, count, cols);
    });
  }

  Activations multiply(int64_t block) const {
    const Activations whole{const_cast<uint8_t*>(product.data), cols, false, layout.dtype};
    const Activations own = whole.from(block * kBlockRows, 0);
    const int64_t rows = std::min(kBlockRows, layout.rows - block * kBlockRows);
    const bool is_narrow = layout.dtype != Dtype::kFloat32;
    if (is_narrow) copy_as_floats(own, rows * cols, widened);
    const float* const weight = is_narrow ? widened : static_cast<const float*>(own.data);
    for_each_strip(tokens, [&](int64_t first, auto kVectors) {
      multiply_strip<kVectors>(weight, rows, cols, strips + first * cols, sums + first, max_tokens);
    });
    return {sums, max_tokens, true};
  }
};

}  // namespace

Product plain_product(const Encoding& encoding, const uint8_t* data, int64_t tokens) {
  const int64_t work = encoding.rows * encoding.cols * ceil_div(tokens, kLanes);
  return make_product<Strips>({&encoding, data, work}, tokens, kBatchTokens, kLanes, kBlockRows);
}

}  // namespace tsx::cpu::TSX_ISA
