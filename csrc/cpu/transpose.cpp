// Transpositions, one square of registers at a time: of activations between their two orders, and
// of images between channels first and channels last, which takes torch several times as long.
#include "parallel.h"
#include "products.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// Calls write(i, column i) for the first `width` columns of the kLanes x kLanes square at x. Rows
// from `height` on count as zeros. `readable` elements of each row may be loaded.
template <class T, class Write>
TSX_INLINE void transpose_square(const T* x, int64_t stride, int64_t height, int64_t width,
                                 int64_t readable, const Write& write) {
  Floats square[kLanes];
  unroll<kLanes>([&](auto i) TSX_LAMBDA {
    square[i] = i < height ? load_floats(x + i * stride, readable) : Floats{};
  });
  transpose(square);
  unroll<kLanes>([&](auto i) TSX_LAMBDA {
    if (i < width) write(i, square[i]);
  });
}

}  // namespace

void to_feature_major(const Activations x, const Activations y, int64_t tokens, int64_t features) {
  with_dtype(x.dtype, [=](auto type) {
    for (int64_t token = 0; token < tokens; token += kLanes) {
      const auto* const source = static_cast<decltype(type)*>(x.data) + token * x.stride;
      for_each_vector(features, [&](int64_t at, int64_t count) TSX_LAMBDA {
        float* const target = static_cast<float*>(y.data) + at * y.stride + token;
        transpose_square(source + at, x.stride, tokens - token, count, count,
                         [&](int i, Floats column) TSX_LAMBDA {
                           __builtin_prefetch(source + i * x.stride + at + 64);
                           store(target + i * y.stride, column);
                         });
      });
    }
  });
}

void to_token_major(const Activations x, const Activations y, int64_t tokens, int64_t features,
                    const void* bias) {
  with_dtype(y.dtype, [=](auto type) {
    using T = decltype(type);
    for (int64_t token = 0; token < tokens; token += kLanes) {
      T* const target = static_cast<T*>(y.data) + token * y.stride;
      for_each_vector(features, [&](int64_t at, int64_t count) TSX_LAMBDA {
        const float* const source = static_cast<float*>(x.data) + at * x.stride + token;
        const Floats shift = bias ? load_floats(static_cast<const T*>(bias) + at, count) : Floats{};
        transpose_square(source, x.stride, count, tokens - token, kLanes,
                         [&](int i, Floats column) TSX_LAMBDA {
                           store_floats(target + i * y.stride + at, column + shift, count);
                         });
      });
    }
  });
}

void transpose_matrices(const void* x, Dtype dtype, int64_t count, int64_t rows, int64_t cols,
                        void* out, int threads) {
  const int64_t strips = ceil_div(cols, kLanes);
  const int team = threads_for(count * rows * cols, threads);
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(count * strips, team, [=](int64_t begin, int64_t end) {
      for (int64_t unit = begin; unit < end; ++unit) {
        const int64_t matrix = unit / strips * rows * cols, first = unit % strips * kLanes;
        const T* const source = static_cast<const T*>(x) + matrix + first;
        T* const target = static_cast<T*>(out) + matrix + first * rows;
        for_each_vector(rows, [&](int64_t row, int64_t height) TSX_LAMBDA {
          transpose_square(source + row * cols, cols, height, cols - first, cols - first,
                           [&](int i, Floats column) TSX_LAMBDA {
                             store_floats(target + i * rows + row, column, height);
                           });
        });
      }
    });
  });
}

}  // namespace tsx::cpu::TSX_ISA
