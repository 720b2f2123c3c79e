// What a fused block does to each token alone. Where the lanes are tokens, sums run down them.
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
  if (norm.subtracts_mean)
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
    const Floats gain = splat_entry(norm.gain, feature, 1) + norm.gain_offset;
    const Floats shift = splat_entry(norm.shift, feature, 0);
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      const Floats centred = load_floats(source + v * kLanes) - mean[v];
      store(target + v * kLanes, centred * spread[v] * gain + shift);
    });
  }
}

void normalize_token(const Norm norm, const float* x, float* y, int64_t features) {
  Floats sum{}, squares{};
  for_each_vector(norm.subtracts_mean ? features : 0,
                  [&](int64_t at, int64_t count) TSX_LAMBDA { sum += load_floats(x + at, count); });
  const float mean = reduce_add(sum) / features;
  for_each_vector(features, [&](int64_t at, int64_t count) TSX_LAMBDA {
    const Floats centred =
        lane_numbers() < int32_t(count) ? load_floats(x + at, count) - mean : Floats{};
    squares += centred * centred;
  });
  const float spread = 1 / std::sqrt(reduce_add(squares) / features + norm.epsilon);
  for_each_vector(features, [&](int64_t at, int64_t count) TSX_LAMBDA {
    const Floats gain = load_entries(norm.gain, at, count, 1) + norm.gain_offset;
    const Floats centred = load_floats(x + at, count) - mean;
    store_floats(y + at, centred * spread * gain + load_entries(norm.shift, at, count, 0), count);
  });
}

float* floats_of(const Activations x, int64_t token) {
  return static_cast<float*>(x.from(token, 0).data);
}

}  // namespace

void normalize(const Norm& norm, const Activations x, const Activations y, int64_t tokens,
               int64_t features) {
  for (int64_t token = 0; token < tokens && !x.is_feature_major; ++token) {
    normalize_token(norm, floats_of(x, token), floats_of(y, token), features);
  }
  for (int64_t token = 0; token < tokens && x.is_feature_major; token += kStripVectors * kLanes) {
    const int64_t vectors = std::min<int64_t>(kStripVectors, ceil_div(tokens - token, kLanes));
    with_constant<kStripVectors>(vectors, [&](auto kVectors) {
      normalize_strip<kVectors>(norm, x.from(token, 0), y.from(token, 0), features);
    });
  }
}

void quantize_tokens(const GridParams& grid, const Activations x, const Activations y,
                     int64_t tokens, int64_t features) {
  for (int64_t token = 0; token < tokens && !x.is_feature_major; ++token) {
    fake_quantize(floats_of(x, token), x.dtype, nullptr, 1, features, features, grid,
                  floats_of(y, token), 1);
  }
  for (int64_t token = 0; token < tokens && x.is_feature_major; token += kStripVectors * kLanes) {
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

void copy_activations(const Activations x, const Activations y, int64_t tokens, int64_t features) {
  if (y.is_feature_major) return to_feature_major(x, y, tokens, features);
  if (x.is_feature_major) return to_token_major(x, y, tokens, features, nullptr);
  with_dtype(x.dtype, [&](auto from) {
    with_dtype(y.dtype, [&](auto to) {
      for (int64_t token = 0; token < tokens; ++token) {
        const auto* const source = static_cast<const decltype(from)*>(x.data) + token * x.stride;
        auto* const target = static_cast<decltype(to)*>(y.data) + token * y.stride;
        for_each_vector(features, [&](int64_t at, int64_t count) TSX_LAMBDA {
          store_floats(target + at, load_floats(source + at, count), count);
        });
      }
    });
  });
}

}  // namespace tsx::cpu::TSX_ISA
