// Reading the sorted-slices layout, which torchsparse_ext/formats/slices.py draws.
#pragma once

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {

constexpr int kSliceRows = 8;
constexpr int kTileColumns = 128;  // at most
constexpr int kPanelRows = 256;    // at most
constexpr int kTileGroups = 8;     // at most

// Value types beside the three floats.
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

// Typed pointers into the buffer. Byte is const for readers.
template <class Byte>
struct SlicesArrays {
  template <class T>
  using Pointer = std::conditional_t<std::is_const_v<Byte>, const T*, T*>;

  Pointer<int32_t> edges;
  Pointer<int64_t> offsets;
  Pointer<BFloat16> scales;
  Byte *lengths, *rows, *zero_points, *columns, *values;
  int64_t tile_slices;
  int tile_groups, group_size, zero_code;

  SlicesArrays(const Slices& layout, Byte* data)
      : edges(Pointer<int32_t>(data + layout.edges_at)),
        offsets(Pointer<int64_t>(data + layout.offsets_at)),
        scales(Pointer<BFloat16>(data + layout.scales_at)),
        lengths(data + layout.lengths_at),
        rows(data + layout.rows_at),
        zero_points(data + layout.zero_points_at),
        columns(data + layout.columns_at),
        values(columns + offsets[layout.panels * layout.tiles] * kSliceRows),
        tile_slices(layout.panel_rows / kSliceRows),
        tile_groups(layout.tile_groups),
        group_size(layout.encoding.group_size),
        zero_code(layout.encoding.zero_code) {}
};
using SlicesView = SlicesArrays<const uint8_t>;

// body(slice, its first entry, its length in steps) for the slices of a tile that hold anything.
template <class Body>
TSX_INLINE void for_each_slice(const SlicesView& weight, int64_t tile, const Body& body) {
  int64_t entry = weight.offsets[tile] * kSliceRows;
  const int64_t end = (tile + 1) * weight.tile_slices;
  for (int64_t slice = tile * weight.tile_slices; slice < end && weight.lengths[slice]; ++slice) {
    const int length = weight.lengths[slice];
    body(slice, entry, length);
    entry += length * kSliceRows;
  }
}

// Entries are decoded a chunk at a time: half a step to a vector of 4 lanes, one to 8, two to 16.
// Entry i of a chunk belongs to row i % 8 of the slice at every width. A chunk of two steps may
// run one step past its slice; the buffer is padded for that, and callers drop the extra lanes.
constexpr int kChunk = std::max(kLanes, kSliceRows);
constexpr int kChunkVectors = kChunk / kLanes;

template <class Value>
class SliceDecoder {
 public:
  TSX_INLINE SliceDecoder(const SlicesView& weight, int64_t slice) : weight_(weight) {
    if constexpr (kIsCode<Value>) {
      first_ = parameters(slice * weight.tile_groups);
      for (int group = 1; group < weight.tile_groups; ++group) {
        others_[group - 1] = parameters(slice * weight.tile_groups + group);
      }
    }
  }

  // The weights in vector `part` of the chunk that starts at `entry`.
  TSX_INLINE Floats operator()(int64_t entry, int part) const {
    const int64_t at = entry + part * kLanes;
    if constexpr (kIsCode<Value>) {
      Floats scale = first_.scale[part];
      Ints zero = first_.zero[part];
      for (int group = 1; group < weight_.tile_groups; ++group) {
        const Ints column = load_bytes(weight_.columns + at);
        const int start = group * weight_.group_size;
        scale = column >= start ? others_[group - 1].scale[part] : scale;
        zero = column >= start ? others_[group - 1].zero[part] : zero;
      }
      return to_floats(codes(at) - zero) * scale;
    } else {
      return load_floats(reinterpret_cast<const Value*>(weight_.values) + at);
    }
  }

 private:
  struct Parameters {
    Floats scale[kChunkVectors];
    Ints zero[kChunkVectors];
  };

  struct RepeatRows {
    static constexpr int lane(int i) { return i % kSliceRows; }
  };

  TSX_INLINE Parameters parameters(int64_t group) const {
    Parameters result;
    unroll<kChunkVectors>([&](auto part) TSX_LAMBDA {
      const int64_t at = group * kSliceRows + part * kLanes;
      const Floats scale = load_floats(weight_.scales + at);
      const Ints zero =
          weight_.zero_code < 0 ? load_bytes(weight_.zero_points + at) : splat(weight_.zero_code);
      result.scale[part] = shuffle<RepeatRows>(scale, scale);
      result.zero[part] = shuffle<RepeatRows>(zero, zero);
    });
    return result;
  }

  TSX_INLINE Ints codes(int64_t at) const {
    if constexpr (std::is_same_v<Value, Code8>) {
      return load_bytes(weight_.values + at);
    } else {
      const uint8_t* const nibbles = weight_.values + (at >> 1);
      Ints words = splat(load<int32_t>(nibbles));
      if constexpr (kLanes > kSliceRows) {
        words = lane_numbers() < kSliceRows ? words : splat(load<int32_t>(nibbles + 4));
      }
      return words >> (lane_numbers() % kSliceRows * 4) & 15;
    }
  }

  const SlicesView& weight_;
  Parameters first_, others_[kTileGroups - 1];
};

// Decodes a whole slice into weights[length * 8], rounded up to a chunk.
template <class Value>
void decode_slice(const SlicesView& shared, int64_t slice, int64_t entry, int length,
                  float* __restrict weights) {
  const SlicesView weight = shared;
  const SliceDecoder<Value> decode(weight, slice);
  for (int i = 0; i < length * kSliceRows; i += kChunk) {
    unroll<kChunkVectors>(
        [&](auto part) TSX_LAMBDA { store(weights + i + part * kLanes, decode(entry + i, part)); });
  }
}

using DecodeSlice = void(const SlicesView&, int64_t, int64_t, int, float*);

inline DecodeSlice* slice_decoder(const Encoding& encoding) {
  return with_value_type(encoding,
                         [](auto value) -> DecodeSlice* { return decode_slice<decltype(value)>; });
}

}  // namespace tsx::cpu::TSX_ISA
