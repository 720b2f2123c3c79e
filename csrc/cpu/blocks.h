// How Python describes a transformer block to `run_blocks`. Nothing here owns memory.
#pragma once

#include <optional>
#include <variant>

#include "layouts.h"

namespace tsx::cpu {

// A parameter with one entry for each feature. It is read where it lies, so writes to it count.
struct Vector {
  const void* data = nullptr;  // null if there is none
  Dtype dtype = Dtype::kFloat32;

  Vector from(int64_t index) const {
    return {data ? static_cast<const char*>(data) + index * itemsize(dtype) : nullptr, dtype};
  }
};

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kQuickGelu, kSilu };

// LayerNorm.
struct Norm {
  Vector gain, shift;
  float epsilon;
};

// Rows [first_row, first_row + rows) of a linear layer: (quantized(x) * weight^T + bias) * scales.
struct Layer {
  using Layout = std::variant<Encoding, Slices, Panels>;  // an Encoding alone is for plain floats

  Layout layout;
  const uint8_t* data;
  int64_t first_row, rows;
  GridParams input_grid;  // with 0 bits if x stays in floats; it is evenly spaced
  Vector bias, scales;
};

// output(softmax(scale * query(x) * key(x)^T) * value(x)), for each head.
struct Attention {
  Norm norm;
  Layer query, key, value, output;
  int64_t head_size;
  float scale;
};

// down(activation(up(x)) * multiplier(x)).
struct FeedForward {
  Norm norm;
  Layer up;
  std::optional<Layer> multiplier;
  Layer down;
  Activation activation;
};

// For each of its two parts: x += part(norm(x)) with `norms_first`, or else x = norm(x + part(x)).
struct Block {
  Attention attention;
  FeedForward feed_forward;
  bool norms_first;
};

struct Sequences {
  int64_t count, length;
  bool is_causal;  // then every span's first key is 0
};

// The first `tokens` of a sequence are computed, and the rest of its output is zeros. They attend
// to those in [first_key, end_key), of which there is at least one.
struct TokenSpan {
  int64_t tokens, first_key, end_key;
};

}  // namespace tsx::cpu
