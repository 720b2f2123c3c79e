// The products with a quantized input that Python calls. Where no integer product serves, the input
// is quantized and decoded again for the float one.
#include "product_kernel.h"

namespace tsx::cpu::TSX_ISA {
namespace {

template <class Layout>
void multiply(Linear<Layout>* in_floats, const Layout& layout, const GridParams& input_grid,
              const uint8_t* data, const void* x, const void* bias, Dtype dtype, int64_t tokens,
              void* y, int threads) {
  if (prefers_integers(layout, input_grid, tokens)) {
    const Product product = integer_product(layout, input_grid, data, tokens);
    return run_on_threads(product, x, bias, dtype, tokens, y, threads);
  }
  const int64_t cols = layout.encoding.cols;
  const Scratch quantized(tokens * cols * itemsize(dtype));
  fake_quantize(x, dtype, nullptr, tokens, cols, cols, input_grid, quantized.data(), threads);
  in_floats(layout, data, quantized.data(), bias, dtype, tokens, y, threads);
}

}  // namespace

void integer_slices_linear(const Slices& layout, const GridParams& input_grid, const uint8_t* data,
                           const void* x, const void* bias, Dtype dtype, int64_t tokens, void* y,
                           int threads) {
  multiply(slices_linear, layout, input_grid, data, x, bias, dtype, tokens, y, threads);
}

void integer_panels_linear(const Panels& layout, const GridParams& input_grid, const uint8_t* data,
                           const void* x, const void* bias, Dtype dtype, int64_t tokens, void* y,
                           int threads) {
  multiply(panels_linear, layout, input_grid, data, x, bias, dtype, tokens, y, threads);
}

}  // namespace tsx::cpu::TSX_ISA
