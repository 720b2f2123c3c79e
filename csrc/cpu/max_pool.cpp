// Max pooling of channels-first float32 images. torch's own takes one pixel at a time in this
// format, and so would take as long as all the packed convolutions of a small ResNet.
#include <limits>

#include "kernels.h"
#include "scratch.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

// The larger of each pair, or a NaN if either is one.
TSX_INLINE Floats larger(Floats a, Floats b) { return (b > a) | (b != b) ? b : a; }

}  // namespace

void max_pool(const Axis& rows, const Axis& columns, int64_t channels, const float* x, float* y,
              int threads) {
  const int64_t work = channels * rows.input * columns.input;
  parallel_for(channels * rows.output, threads_for(work, threads), [&](int64_t begin, int64_t end) {
    const Axis height = rows, width = columns;
    const int64_t padded = width.input + 2 * width.padding + kLanes;
    const Scratch scratch(padded * sizeof(float));
    float* const line = scratch.data<float>();
    for (int64_t row = begin; row < end; ++row) {
      const float* const channel = x + row / height.output * height.input * width.input;
      const int64_t top = row % height.output * height.stride - height.padding;
      std::fill_n(line, width.padding, kLowest);
      for_each_vector(width.input, [&](int64_t at, int64_t count) TSX_LAMBDA {
        Floats best = splat(kLowest);
        for (int64_t tap = 0, from = top; tap < height.kernel; ++tap, from += height.dilation) {
          if (from < 0 || from >= height.input) continue;
          best = larger(best, load_floats(channel + from * width.input + at, count));
        }
        store(line + width.padding + at, best);
      });
      std::fill_n(line + width.padding + width.input, width.padding + kLanes, kLowest);

      // Every window's maximum is taken in place, and the stride then picks among them.
      for (int64_t at = 0; at <= (width.output - 1) * width.stride; at += kLanes) {
        Floats best = load_floats(line + at);
        for (int64_t tap = 1; tap < width.kernel; ++tap) {
          best = larger(best, load_floats(line + at + tap * width.dilation));
        }
        store(line + at, best);
      }
      for (int64_t i = 0; i < width.output; ++i) y[row * width.output + i] = line[i * width.stride];
    }
  });
}

}  // namespace tsx::cpu::TSX_ISA
