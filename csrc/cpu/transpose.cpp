// A stack of matrices transposed, a square of registers at a time. It carries images between
// channels first and channels last, which takes torch's strided copy several times as long.
#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// Up to kLanes columns of x[rows, cols], into as many rows of `out`.
template <class T>
void transpose_strip(const T* x, int64_t rows, int64_t cols, int64_t width, T* out) {
  for_each_vector(rows, [&](int64_t row, int64_t height) TSX_LAMBDA {
    Floats square[kLanes];
    unroll<kLanes>([&](auto i) TSX_LAMBDA {
      square[i] = i < height ? load_floats(x + (row + i) * cols, width) : Floats{};
    });
    transpose(square);
    unroll<kLanes>([&](auto i) TSX_LAMBDA {
      if (i < width) store_floats(out + i * rows + row, square[i], height);
    });
  });
}

}  // namespace

void transpose_matrices(const void* x, Dtype dtype, int64_t count, int64_t rows, int64_t cols,
                        void* out, int threads) {
  const int64_t strips = ceil_div(cols, kLanes);
  const int team = threads_for(count * rows * cols, threads);
  parallel_for(count * strips, team, [&](int64_t begin, int64_t end) {
    with_dtype(dtype, [&](auto type) {
      using T = decltype(type);
      for (int64_t unit = begin; unit < end; ++unit) {
        const int64_t matrix = unit / strips * rows * cols, column = unit % strips * kLanes;
        transpose_strip(static_cast<const T*>(x) + matrix + column, rows, cols,
                        std::min<int64_t>(kLanes, cols - column),
                        static_cast<T*>(out) + matrix + column * rows);
      }
    });
  });
}

}  // namespace tsx::cpu::TSX_ISA
