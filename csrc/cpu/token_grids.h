// The default grid for feature-major activations, bit for bit as in fake_quantize.cpp. Each lane is
// a token with a range of its own, so nothing is ever compared across lanes.
#pragma once

#include <limits>

#include "products.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {

// The extremes of each lane, and of zero. They are taken on the bits, where a NaN cannot get lost:
// as signed integers the largest positive float wins, and as unsigned the most negative one.
struct TokenRanges {
  Ints high{};
  Words low = Words(splat(-0.0f));

  TSX_INLINE void include(Floats value) {
    high = max(high, Ints(value));
    low = max(low, Words(value));
  }
};

// The grids of one vector of tokens. A token that cannot be quantized has a NaN for its scale.
struct TokenGrids {
  Floats scale, zero, divisor, lowest, highest;

  TokenGrids() = default;
  TSX_INLINE TokenGrids(const GridParams& params, const TokenRanges range) {
    const Floats high = Floats(range.high), depth = magnitude(Floats(range.low));
    const Ints widest = max(Ints(high), Ints(depth));
    const float top = (1 << params.bits) - 1, middle = 1 << (params.bits - 1);
    const bool is_fixed = params.scale > 0;
    if (is_fixed) {
      set_scale(splat(params.scale));
      zero = splat(float(params.zero_point));
    } else if (params.symmetric) {
      set_scale(Floats(widest) / (middle - 1));
      zero = splat(middle);
    } else {
      const Floats span = high + depth;
      set_scale(span > largest(0.0f) ? high / top + depth / top : span / top);
      zero = min(round_even(depth / divisor), splat(top));
    }
    lowest = float(params.symmetric) - zero, highest = top - zero;
    // A fixed range clamps an infinity.
    scale =
        widest < kInfinityBits + is_fixed ? scale : splat(std::numeric_limits<float>::quiet_NaN());
  }

  // To be rounded: times `scale` it is then the quantized value, and plus `zero` the code.
  TSX_INLINE Floats ratio(Floats value) const { return min(max(value / divisor, lowest), highest); }

 private:
  // Rounds up to a bfloat16, short of infinity.
  TSX_INLINE void set_scale(Floats step) {
    const Words rounded = (Words(step) + 0xffff) & 0xffff0000;
    scale = Floats(min(rounded, Words(splat(largest(BFloat16{})))));
    divisor = scale > 0 ? scale : 1.0f;
  }
};

// Fits a grid to each of the first `vectors` vectors of tokens, of which there are at most kMost.
// It reads x from end to end, a feature at a time, which is the order that prefetchers follow.
template <int kMost>
TSX_INLINE void fit_token_grids(const GridParams& params, const Activations x, int vectors,
                                int64_t features, TokenGrids* grids) {
  constexpr int kAtOnce = 8;  // features, for each trip of a range through memory
  TokenRanges ranges[kMost];
  const float* const data = static_cast<const float*>(x.data);
  const auto include = [&](int64_t first, auto kFeatures) TSX_LAMBDA {
    for (int v = 0; v < vectors; ++v) {
      TokenRanges range = ranges[v];
      unroll<kFeatures>([&](auto i) TSX_LAMBDA {
        const float* const source = data + (first + i) * x.stride + v * kLanes;
        __builtin_prefetch(source + kAtOnce * x.stride);
        range.include(load_floats(source));
      });
      ranges[v] = range;
    }
  };
  int64_t feature = 0;
  for (; feature + kAtOnce <= features; feature += kAtOnce) {
    include(feature, std::integral_constant<int, kAtOnce>{});
  }
  for (; feature < features; ++feature) include(feature, std::integral_constant<int, 1>{});
  for (int v = 0; v < vectors; ++v) grids[v] = TokenGrids(params, ranges[v]);
}

}  // namespace tsx::cpu::TSX_ISA
