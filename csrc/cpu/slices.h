// Reading the sorted-slices layout, which torchsparse_ext/formats/layouts/slices.py draws.
#pragma once

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {

constexpr int kSliceRows = 8;
// The most that there can be. Paired slices have the wider tiles.
constexpr int kTileColumns = 128, kWideTileColumns = 256;
constexpr int kBandRows = 256;
constexpr int kTileGroups = 8;

// A mask's index is this layout without values, so its padding is marked in the column's top bit.
constexpr uint8_t kPadding = 0x80;

// The types of quantized values. Other weights hold one of the three float types.
struct Code4 {};
struct Code8 {};

template <class Value>
constexpr bool kIsCode = std::is_same_v<Value, Code4> || std::is_same_v<Value, Code8>;

template <class Body>
auto with_value_type(const Encoding& encoding, const Body& body) {
  if (encoding.code_bits == 4) return body(Code4{});
  if (encoding.code_bits == 8) return body(Code8{});
  return with_dtype(encoding.dtype, body);
}

// Calls body with the number of neighbouring rows that share their columns, as a constant.
template <class Body>
auto with_block_height(const Slices& layout, const Body& body) {
  if (layout.block_height == 4) return body(std::integral_constant<int, 4>{});
  return body(std::integral_constant<int, 1>{});
}

// Typed pointers into the buffer. Byte is const for readers.
template <class Byte>
struct SlicesArrays {
  template <class T>
  using Pointer = std::conditional_t<std::is_const_v<Byte>, const T*, T*>;

  const Slices& layout;
  Byte* data;

  Pointer<int32_t> edges = Pointer<int32_t>(data + layout.edges_at);
  Pointer<int64_t> offsets = Pointer<int64_t>(data + layout.offsets_at);
  Pointer<BFloat16> scales = Pointer<BFloat16>(data + layout.scales_at);
  Byte *lengths = data + layout.lengths_at, *rows = data + layout.rows_at;
  Byte *zero_points = data + layout.zero_points_at, *columns = data + layout.columns_at;
  Byte* values = columns + offsets[layout.bands * layout.tiles] * kSliceRows;
  int64_t tile_slices = layout.band_rows / kSliceRows;
  int tile_groups = layout.tile_groups, length_unit = layout.length_unit;
  int group_size = layout.encoding.group_size, zero_code = layout.encoding.zero_code;
};
using SlicesView = SlicesArrays<const uint8_t>;

// Calls body(slice, its first entry, its length in steps) for each non-empty slice of a tile.
template <class Body>
TSX_INLINE void for_each_slice(const SlicesView& weight, int64_t tile, const Body& body) {
  int64_t entry = weight.offsets[tile] * kSliceRows;
  const int64_t end = (tile + 1) * weight.tile_slices;
  for (int64_t slice = tile * weight.tile_slices; slice < end && weight.lengths[slice]; ++slice) {
    const int length = weight.lengths[slice] * weight.length_unit;
    body(slice, entry, length);
    entry += length * kSliceRows;
  }
}

// Entries are decoded a chunk at a time: half a step to a vector of 4 lanes, one to 8, two to 16.
// Entry i of a chunk belongs to row i % 8 of the slice at every width. A chunk of two steps may
// run one step past its slice; the buffer is padded for that, and callers drop the extra lanes.
constexpr int kChunk = std::max(kLanes, kSliceRows);
constexpr int kChunkVectors = kChunk / kLanes, kChunkSteps = kChunk / kSliceRows;

// Adds the lanes that belong to the same row, which there are if a chunk has two steps.
template <class V>
TSX_INLINE V sum_steps(V value) {
  if constexpr (kChunkSteps == 1) return value;
  return value + V(shuffle<Exchange<kLanes / 2>>(Words(value), Words(value)));
}

template <class Value>
constexpr int step_bytes() {
  return std::is_same_v<Value, Code4> ? 4 : kSliceRows * sizeof(Value);
}

template <class Code>
TSX_INLINE Ints load_codes(const uint8_t* at) {
  if constexpr (std::is_same_v<Code, Code8>) {
    return load_bytes(at);
  } else {
    Ints words = splat(load<int32_t>(at));
    if constexpr (kLanes > kSliceRows) {
      words = lane_numbers() < kSliceRows ? words : splat(load<int32_t>(at + 4));
    }
    return words >> (lane_numbers() % kSliceRows * 4) & 15;
  }
}

// The parameters of a slice's rows from index `at` on, in the lanes of those rows' entries.
struct RepeatRows {
  static constexpr int lane(int i) { return i % kSliceRows; }
};
TSX_INLINE Floats load_scales(const SlicesView& weight, int64_t at) {
  const Floats scales = load_floats(weight.scales + at);
  return shuffle<RepeatRows>(scales, scales);
}
TSX_INLINE Ints load_zero_points(const SlicesView& weight, int64_t at) {
  if (weight.zero_code >= 0) return splat(weight.zero_code);
  const Ints zero_points = load_bytes(weight.zero_points + at);
  return shuffle<RepeatRows>(zero_points, zero_points);
}

// A weight is scaled(unscaled(...)), and the scaling may wait until a row's products are summed.
// With kSeveralGroups in a tile it cannot, and each entry picks its parameters by its column.
template <class Value, bool kSeveralGroups>
class SliceDecoder {
 public:
  TSX_INLINE SliceDecoder(const SlicesView& weight, int64_t slice, int64_t entry)
      : weight_(weight),
        columns_(weight.columns + entry),
        values_(weight.values + entry / kSliceRows * kStepBytes) {
    // Prefetches about one slice's worth of each array, for a weight that is not in cache.
    prefetch_ahead(columns_, 192);
    prefetch_ahead(values_, 16 * kStepBytes + 64);
    __builtin_prefetch(weight.rows + (slice + 32) * kSliceRows);
    if constexpr (kIsCode<Value>) {
      const int groups = kSeveralGroups ? weight.tile_groups : 1;
      __builtin_prefetch(weight.scales + (slice + 32) * groups * kSliceRows);
      first_ = parameters(slice * groups);
      for (int group = 1; group < groups; ++group) {
        others_[group - 1] = parameters(slice * groups + group);
      }
    }
  }

  // The constructor covers a slice at 90% sparsity. A long one of floats needs this for each chunk.
  TSX_INLINE void prefetch(int64_t step) const {
    if constexpr (!kIsCode<Value>) prefetch_ahead<kL2>(values_ + step * kStepBytes, 1);
  }

  // Vector `part` of the chunk that starts at `step`.
  TSX_INLINE const uint8_t* columns(int64_t step, int part) const {
    return columns_ + step * kSliceRows + part * kLanes;
  }
  TSX_INLINE Floats unscaled(int64_t step, int part) const {
    const uint8_t* const at = values_ + step * kStepBytes + part * kLanes * kStepBytes / kSliceRows;
    if constexpr (!kIsCode<Value>) {
      return load_floats(reinterpret_cast<const Value*>(at));
    } else if constexpr (!kSeveralGroups) {
      return to_floats(load_codes<Value>(at) - first_.zero[part]);
    } else {
      Floats scale = first_.scale[part];
      Ints zero = first_.zero[part];
      const Ints column = load_bytes(columns(step, part));
      for (int group = 1; group < weight_.tile_groups; ++group) {
        const Ints is_earlier = column < group * weight_.group_size;
        scale = is_earlier ? scale : others_[group - 1].scale[part];
        zero = is_earlier ? zero : others_[group - 1].zero[part];
      }
      return to_floats(load_codes<Value>(at) - zero) * scale;
    }
  }

  TSX_INLINE Floats scaled(Floats value, int part) const {
    return kIsCode<Value> && !kSeveralGroups ? value * first_.scale[part] : value;
  }

 private:
  static constexpr int kStepBytes = step_bytes<Value>();

  struct Parameters {
    Floats scale[kChunkVectors];
    Ints zero[kChunkVectors];
  };

  TSX_INLINE Parameters parameters(int64_t group) const {
    Parameters result;
    unroll<kChunkVectors>([&](auto part) TSX_LAMBDA {
      const int64_t at = group * kSliceRows + part * kLanes;
      result.scale[part] = load_scales(weight_, at);
      result.zero[part] = load_zero_points(weight_, at);
    });
    return result;
  }

  const SlicesView& weight_;
  const uint8_t *columns_, *values_;
  Parameters first_, others_[kSeveralGroups ? kTileGroups - 1 : 1];
};

// Calls body with a null pointer to the layout's kind of decoder.
template <class Body>
auto with_decoder(const Slices& layout, const Body& body) {
  return with_value_type(layout.encoding, [&](auto value) {
    using Value = decltype(value);
    if constexpr (kIsCode<Value>) {
      if (layout.tile_groups > 1) return body(static_cast<SliceDecoder<Value, true>*>(nullptr));
    }
    return body(static_cast<SliceDecoder<Value, false>*>(nullptr));
  });
}

// Decodes a whole slice into weights[length * 8], rounded up to a chunk.
template <class Decoder>
void decode_slice(const SlicesView& shared, int64_t slice, int64_t entry, int length,
                  float* __restrict weights) {
  const SlicesView weight = shared;
  const Decoder decoder(weight, slice, entry);
  for (int64_t step = 0; step < length; step += kChunkSteps) {
    unroll<kChunkVectors>([&](auto part) TSX_LAMBDA {
      store(weights + step * kSliceRows + part * kLanes,
            decoder.scaled(decoder.unscaled(step, part), part));
    });
  }
}

using DecodeSlice = void(const SlicesView&, int64_t, int64_t, int, float*);

inline DecodeSlice* slice_decoder(const Slices& layout) {
  return with_decoder(layout, [](auto* decoder) -> DecodeSlice* {
    return decode_slice<std::remove_pointer_t<decltype(decoder)>>;
  });
}

}  // namespace tsx::cpu::TSX_ISA
