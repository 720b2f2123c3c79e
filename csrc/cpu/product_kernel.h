// What the products' sources share: making a `Product` of a kernel, and running one on all threads.
#pragma once

#include "products.h"
#include "scratch.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {

// The base of a kernel, which is made anew for each call. A kernel takes its arrays from `arena` in
// its members' initializers, those of its input first, without touching them. It has two methods:
//
//     load_input()      copies x into its arrays, in the form that its inner loops read
//     multiply(block)   returns a view of the float sums of that block of `row_step` rows
//
// A kernel whose feature-major sums still lack a factor for each token defines `token_scales`.
template <class Layout>
struct Kernel : Operands {
  static constexpr const float* token_scales = nullptr;

  const Product& product;
  const Layout& layout = *reinterpret_cast<const Layout*>(product.encoding);
  const int64_t cols = product.encoding->cols, max_tokens = product.max_tokens;
  Arena arena{reinterpret_cast<uintptr_t>(scratch)};
  float* const staged = arena.take<float>(kLanes * cols);

  // Returns a token-major view of x that begins at `token`. Tokens must be read in order from 0,
  // because feature-major ones are transposed into `staged` one vector of them at a time.
  Activations read_token(int64_t token) const {
    if (!x.is_feature_major) return x.from(token, 0);
    const int64_t count = std::min<int64_t>(kLanes, tokens - token);
    if (token % kLanes == 0) to_token_major(x.from(token, 0), {staged, cols}, count, cols, nullptr);
    return {staged + token % kLanes * cols, cols};
  }
};

// Copies the first `size` features of a token-major view's first token. Writes whole vectors.
TSX_INLINE void copy_as_floats(const Activations x, int64_t size, float* target) {
  with_dtype(x.dtype, [&](auto type) TSX_LAMBDA {
    for_each_vector(size, [&](int64_t at, int64_t count) TSX_LAMBDA {
      store(target + at, load_floats(static_cast<const decltype(type)*>(x.data) + at, count));
    });
  });
}

// y[tokens, rows] = sums + bias, where both are token-major and `sums` is float32.
TSX_INLINE void add_bias(const Activations sums, const Activations y, int64_t tokens, int64_t rows,
                         const void* bias) {
  with_dtype(y.dtype, [&](auto type) TSX_LAMBDA {
    using T = decltype(type);
    for (int64_t token = 0; token < tokens; ++token) {
      const float* const source = static_cast<float*>(sums.data) + token * sums.stride;
      T* const target = static_cast<T*>(y.data) + token * y.stride;
      for_each_vector(rows, [&](int64_t at, int64_t count) TSX_LAMBDA {
        const Floats shift = bias ? load_floats(static_cast<const T*>(bias) + at, count) : Floats{};
        store_floats(target + at, load_floats(source + at, count) + shift, count);
      });
    }
  });
}

// Takes the sums of some rows through the epilogue to y, whatever the order of either. `spare` has
// room for them in the other order.
TSX_INLINE void write_outputs(const Epilogue& epilogue, Activations sums, const float* token_scales,
                              const Activations y, int64_t tokens, int64_t first_row, int64_t rows,
                              float* spare) {
  if (sums.is_feature_major && !y.is_feature_major && token_scales) {
    apply_epilogue({}, sums, std::exchange(token_scales, nullptr), sums, tokens, 0, rows);
  }
  if (!y.is_feature_major && epilogue.only_adds_bias(y.dtype)) {
    const void* const bias = epilogue.bias.from(first_row).data;
    return sums.is_feature_major ? to_token_major(sums, y, tokens, rows, bias)
                                 : add_bias(sums, y, tokens, rows, bias);
  }
  if (sums.is_feature_major != y.is_feature_major) {
    const Activations turned{spare, round_up(y.is_feature_major ? tokens : rows, kLanes),
                             y.is_feature_major};
    y.is_feature_major ? to_feature_major(sums, turned, tokens, rows)
                       : to_token_major(sums, turned, tokens, rows, nullptr);
    sums = turned;
  }
  apply_epilogue(epilogue, sums, token_scales, y, tokens, first_row, rows);
}

template <class Derived>
void run_kernel(const Product& product, const Operands& operands, int64_t first, int64_t end) {
  const Derived kernel{{operands, product}};
  if (!kernel.reuses_input) kernel.load_input();
  float* const spare = reinterpret_cast<float*>(kernel.arena.next);
  const int64_t step = product.row_step;
  for (int64_t block = first / step, row = first; row < end; row = ++block * step) {
    write_outputs(kernel.epilogue, kernel.multiply(block).from(0, row - block * step),
                  kernel.token_scales, kernel.y.from(0, row - first), kernel.tokens, row,
                  std::min(end, (block + 1) * step) - row, spare);
  }
}

// Fills in the rest of a product whose weight and work are set. `most` limits a batch of tokens,
// before it is rounded up to `token_step`.
template <class Derived>
Product make_product(Product product, int64_t tokens, int64_t most, int64_t token_step,
                     int64_t row_step) {
  const int64_t per_batch = tokens > most ? ceil_div(tokens, ceil_div(tokens, most)) : tokens;
  product.max_tokens = round_up(std::max<int64_t>(per_batch, 1), token_step);
  product.token_step = token_step;
  product.row_step = row_step;
  const int64_t spare = round_up(product.max_tokens, kLanes) * round_up(row_step, kLanes);
  product.scratch_bytes = Derived{{Operands{}, product}}.arena.next + spare * sizeof(float);
  product.kernel = run_kernel<Derived>;
  return product;
}

// One of the fewest batches of at most `most` tokens that hold them all. Batches begin at multiples
// of `step`, and their sizes differ by about one step at most.
struct TokenBatch {
  int64_t first, tokens;

  TokenBatch(int64_t all, int64_t most, int64_t step, int64_t batch) {
    const int64_t steps = ceil_div(all, step), batches = ceil_div(all, most);
    first = steps * batch / batches * step;
    tokens = std::min(steps * (batch + 1) / batches * step, all) - first;
  }
};

// Runs a whole product on contiguous token-major tensors, as the `*_linear` kernels do.
//
// A thread takes consecutive blocks of rows within a batch of tokens, and loads each batch that it
// meets. That repeats a little work, but needs no barrier and leaves x in the cache that reads it.
inline void run_on_threads(const Product& product, const void* x, const void* bias, Dtype dtype,
                           int64_t tokens, void* y, int threads) {
  const int64_t rows = product.encoding->rows, step = product.row_step;
  const int64_t blocks = ceil_div(rows, step), batches = ceil_div(tokens, product.max_tokens);
  const Activations input{const_cast<void*>(x), product.encoding->cols, false, dtype};
  const Activations output{y, rows, false, dtype};
  const int team = threads_for(product.work, threads);
  parallel_for(batches * blocks, team, [&](int64_t begin, int64_t end) {
    const Scratch scratch(product.scratch_bytes);
    for (int64_t batch = begin / blocks; batch * blocks < end; ++batch) {
      const auto [first, count] = TokenBatch(tokens, product.max_tokens, product.token_step, batch);
      const int64_t row = std::max<int64_t>(begin - batch * blocks, 0) * step;
      const Operands operands{
          input.from(first, 0), output.from(first, row), {{bias, dtype}}, count, scratch.data()};
      product.run(operands, row, std::min(rows, (end - batch * blocks) * step));
    }
  });
}

}  // namespace tsx::cpu::TSX_ISA
