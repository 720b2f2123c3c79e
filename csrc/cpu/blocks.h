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

// LayerNorm, or RMSNorm if it does not subtract the mean. It multiplies by gain_offset + gain.
struct Norm {
  Vector gain, shift;
  float epsilon, gain_offset;
  bool subtracts_mean;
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
//
// The rest is for decoders, in which several query heads may share their keys and values. Each
// head's queries and keys may have a norm, and with a soft cap a score is cap * tanh(score / cap).
struct Attention {
  Norm norm;
  Layer query, key, value, output;
  int64_t head_size;
  float scale;
  std::optional<Norm> query_norm, key_norm, output_norm;
  float soft_cap;  // or 0
};

// down(activation(up(x)) * multiplier(x)).
struct FeedForward {
  Norm norm;
  Layer up;
  std::optional<Layer> multiplier;
  Layer down;
  Activation activation;
  std::optional<Norm> output_norm;
};

// Each of its two parts does x += output_norm(part(norm(x))) with `norms_first`, and otherwise
// x = norm(x + part(x)).
struct Block {
  Attention attention;
  FeedForward feed_forward;
  bool norms_first;
};

// What one call gives one block of a decoder. Its floats have the dtype of the blocks' input.
struct DecoderInputs {
  // [sequences, heads, capacity, head size]. The call's own go after the `held` earlier ones.
  void *keys, *values;
  int64_t capacity, held;
  // [sequences, length, rotary_size], or with a stride of 0 the same for every sequence.
  const void *cos, *sin;
  int64_t rotary_size, rotary_stride;
  // [sequences, length, 2]: each query's first key and their end. Null means all up to its own.
  const int32_t* key_spans;
  bool blind_queries_average;  // whether a query with no key gets the mean of all values, or zero
};

struct Sequences {
  int64_t count, length;
  bool is_causal;  // then every span's first key is 0
};

// In an encoder, the first `tokens` of a sequence are computed, and the rest of its output is
// zeros. They attend to those in [first_key, end_key), of which there is at least one.
struct TokenSpan {
  int64_t tokens, first_key, end_key;
};

}  // namespace tsx::cpu
