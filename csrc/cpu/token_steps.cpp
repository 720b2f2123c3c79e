// What a fused block does to each token alone. The lanes are tokens, so sums run down them.
#include <cmath>

#include "block_steps.h"
#include "elementwise.h"
#include "parallel.h"
#include "token_grids.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int kStripVectors = 4;  // enough sums to hide the latency of an addition

// The variance is taken around the mean, in a pass of its own: large means are common.
template <int kVectors>
void normalize_strip(const Norm norm, const Activations x, const Activations y, int64_t features) {
  const auto for_each_value = [&](const auto& body) TSX_LAMBDA {
    for (int64_t feature = 0; feature < features; ++feature) {
      const float* const source = static_cast<const float*>(x.data) + feature * x.stride;
      unroll<kVectors>([&](auto v) TSX_LAMBDA { body(v, load_floats(source + v * kLanes)); });
    }
  };
  Floats mean[kVectors] = {}, spread[kVectors] = {};
  for_each_value([&](int v, Floats value) TSX_LAMBDA { mean[v] += value; });
  unroll<kVectors>([&](auto v) TSX_LAMBDA { mean[v] /= float(features); });
  for_each_value([&](int v, Floats value)
                     TSX_LAMBDA { spread[v] += (value - mean[v]) * (value - mean[v]); });
  unroll<kVectors>([&](auto v) TSX_LAMBDA {
    const Floats variance = spread[v] / float(features) + norm.epsilon;
    spread[v] = 1 / from_lanes<Floats>([&](int lane) { return std::sqrt(variance[lane]); });
  });
  for (int64_t feature = 0; feature < features; ++feature) {
    const float* const source = static_cast<const float*>(x.data) + feature * x.stride;
    float* const target = static_cast<float*>(y.data) + feature * y.stride;
    const Floats gain = splat_entry(norm.gain, feature, 1);
    const Floats shift = splat_entry(norm.shift, feature, 0);
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      const Floats centred = load_floats(source + v * kLanes) - mean[v];
      store(target + v * kLanes, centred * spread[v] * gain + shift);
    });
  }
}

}  // namespace

void normalize(const Norm& norm, const Activations x, const Activations y, int64_t tokens,
               int64_t features) {
  for (int64_t token = 0; token < tokens; token += kStripVectors * kLanes) {
    const int64_t vectors = std::min<int64_t>(kStripVectors, ceil_div(tokens - token, kLanes));
    with_constant<kStripVectors>(vectors, [&](auto kVectors) {
      normalize_strip<kVectors>(norm, x.from(token, 0), y.from(token, 0), features);
    });
  }
}

void quantize_tokens(const GridParams& grid, const Activations x, const Activations y,
                     int64_t tokens, int64_t features) {
  for (int64_t token = 0; token < tokens; token += kStripVectors * kLanes) {
    const int vectors = std::min<int64_t>(kStripVectors, ceil_div(tokens - token, kLanes));
    TokenGrids grids[kStripVectors];
    fit_token_grids<kStripVectors>(grid, x.from(token, 0), vectors, features, grids);
    for (int64_t feature = 0; feature < features; ++feature) {
      const float* const source = static_cast<const float*>(x.from(token, feature).data);
      float* const target = static_cast<float*>(y.from(token, feature).data);
      for (int v = 0; v < vectors; ++v) {
        const Floats levels = round_even(grids[v].ratio(load_floats(source + v * kLanes)));
        store(target + v * kLanes, saturate<float>(levels * grids[v].scale));
      }
    }
  }
}

}  // namespace tsx::cpu::TSX_ISA
