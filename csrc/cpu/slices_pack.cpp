// Packs the sorted-slices layout from a bitmask and its values, without a dense copy, and decodes
// single rows of it. A thread packs whole bands.
#include <array>
#include <numeric>
#include <vector>

#include "scratch.h"
#include "slices.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// One bit a column, lowest first; each row starts on a byte.
struct Bitmask {
  const uint8_t* bytes;
  const Slices& layout;
  const int64_t row_bytes = ceil_div(layout.encoding.cols, 8), block_height = layout.block_height;
  const int64_t size = layout.encoding.rows * row_bytes;

  // Calls body(the row's bits, the union of those of its 4x1 block's rows, the lowest bit's column)
  // for each word of columns [begin, end).
  template <class Body>
  TSX_INLINE void for_each_word(int64_t row, int64_t begin, int64_t end, const Body& body) const {
    constexpr int64_t kStride = 56;  // what 8 bytes hold from any bit of the first
    for (int64_t column = begin; column < end; column += kStride) {
      const uint64_t inside = (uint64_t{1} << std::min(kStride, end - column)) - 1;
      const uint64_t own = word(row, column);
      uint64_t block = own;
      for (int other = 1; other < block_height; ++other) block |= word(row ^ other, column);
      body(own & inside, block & inside, column);
    }
  }

  // Counts a row's values in [begin, end), and its entries, which include its 4x1 blocks' zeros.
  std::pair<int64_t, int64_t> count(int64_t row, int64_t begin, int64_t end) const {
    int64_t values = 0, entries = 0;
    for_each_word(row, begin, end, [&](uint64_t own, uint64_t block, int64_t) {
      values += __builtin_popcountll(own);
      entries += __builtin_popcountll(block);
    });
    return {values, entries};
  }

  TSX_INLINE uint64_t word(int64_t row, int64_t column) const {
    const int64_t at = row * row_bytes + column / 8;
    uint64_t word = 0;
    if (at + 8 <= size) {
      word = load<uint64_t>(bytes + at);
    } else {
      std::memcpy(&word, bytes + at, size - at);
    }
    return word >> column % 8;
  }
};

// A stable counting sort of a tile's rows, fullest first.
void sort_rows(const uint16_t* counts, int64_t rows, uint8_t* order) {
  std::array<int, kWideTileColumns + 2> starts{};
  for (int row = 0; row < rows; ++row) ++starts[kWideTileColumns - counts[row] + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int row = 0; row < rows; ++row) order[starts[kWideTileColumns - counts[row]]++] = row;
}

struct Source {
  Bitmask bitmask;
  const void* values;
  const BFloat16* scales;
  const uint8_t* zero_points;
};

struct NoValue {};  // the value type of an index

template <class Value>
TSX_INLINE void copy_value(const void* source, int64_t index, uint8_t* values, int64_t entry) {
  if constexpr (std::is_same_v<Value, Code4>) {
    values[entry / 2] |= static_cast<const uint8_t*>(source)[index] << entry % 2 * 4;
  } else if constexpr (!std::is_same_v<Value, NoValue>) {
    constexpr size_t kSize = sizeof(Value);
    std::memcpy(values + entry * kSize, static_cast<const char*>(source) + index * kSize, kSize);
  }
}

// `next_value[row]` is where the source holds that row's next value, and moves past this tile.
template <class Value>
void fill_tile(const SlicesArrays<uint8_t> weight, const Source& source, int64_t tile,
               int64_t* next_value) {
  const Slices& layout = weight.layout;
  const Encoding& encoding = layout.encoding;
  const int64_t begin = weight.edges[tile % layout.tiles];
  const int64_t end = weight.edges[tile % layout.tiles + 1];
  const int64_t groups = ceil_div(encoding.cols, encoding.group_size);
  const int64_t first_group = begin / encoding.group_size;
  const int64_t tile_groups = std::min(layout.tile_groups, groups - first_group);
  const int64_t first_row = tile / layout.tiles * layout.band_rows;

  int64_t slice_start = weight.offsets[tile] * kSliceRows;
  for (int64_t slice = tile * weight.tile_slices; slice < (tile + 1) * weight.tile_slices;
       ++slice) {
    const int64_t slice_end = slice_start + weight.lengths[slice] * weight.length_unit * kSliceRows;
    for (int lane = 0; lane < kSliceRows; ++lane) {
      const int64_t row = first_row + weight.rows[slice * kSliceRows + lane];
      int64_t entry = slice_start + lane;
      const auto write_zero = [&](int64_t column) TSX_LAMBDA {
        if constexpr (kIsCode<Value>) {
          const uint8_t code = source.zero_points && row < encoding.rows
                                   ? source.zero_points[row * groups + column / encoding.group_size]
                                   : std::max(encoding.zero_code, 0);
          copy_value<Value>(&code, 0, weight.values, entry);
        }
      };
      if (row < encoding.rows) {
        for (int64_t group = 0; kIsCode<Value> && group < tile_groups; ++group) {
          const int64_t from = row * groups + first_group + group;
          const int64_t to = (slice * layout.tile_groups + group) * kSliceRows + lane;
          weight.scales[to] = source.scales[from];
          if (source.zero_points) weight.zero_points[to] = source.zero_points[from];
        }
        int64_t value = next_value[row];
        const auto write = [&](uint64_t own, uint64_t block, int64_t first_column) TSX_LAMBDA {
          for (; block; block &= block - 1, entry += kSliceRows) {
            const int64_t column = first_column + __builtin_ctzll(block);
            weight.columns[entry] = column - begin;
            if (own & block & -block) {
              copy_value<Value>(source.values, value++, weight.values, entry);
            } else {
              write_zero(column);
            }
          }
        };
        source.bitmask.for_each_word(row, begin, end, write);
        next_value[row] = value;
      }
      for (; entry < slice_end; entry += kSliceRows) {
        write_zero(begin);
        if constexpr (std::is_same_v<Value, NoValue>) weight.columns[entry] = kPadding;
      }
    }
    slice_start = slice_end;
  }
}

// Adds one row of the weight to `out`. Adding, not assigning, lets the padding do no harm.
void decode_row(const SlicesView& weight, DecodeSlice* decode, int64_t row, float* out) {
  const Slices& layout = weight.layout;
  alignas(64) float weights[kWideTileColumns * kSliceRows + kChunk];
  for (int64_t across = 0; across < layout.tiles; ++across) {
    const int64_t tile = row / layout.band_rows * layout.tiles + across;
    const uint8_t* const order = weight.rows + tile * layout.band_rows;
    const void* const found = std::memchr(order, row % layout.band_rows, layout.band_rows);
    const int64_t place = static_cast<const uint8_t*>(found) - order;
    const uint8_t* const lengths = weight.lengths + tile * weight.tile_slices;
    const int64_t slice = place / kSliceRows;
    const int64_t before = std::accumulate(lengths, lengths + slice, 0) * weight.length_unit;
    const int64_t entry = (weight.offsets[tile] + before) * kSliceRows;
    const int length = lengths[slice] * weight.length_unit;
    decode(weight, tile * weight.tile_slices + slice, entry, length, weights);
    for (int i = place % kSliceRows; i < length * kSliceRows; i += kSliceRows) {
      out[weight.edges[across] + weight.columns[entry + i]] += weights[i];
    }
  }
}

}  // namespace

int64_t plan_slices(const Slices& layout, const uint8_t* bits, uint8_t* data, int threads) {
  const SlicesArrays<uint8_t> weight{layout, data};
  const Bitmask bitmask{bits, layout};
  const int64_t tiles = layout.bands * layout.tiles;
  parallel_for(tiles, threads, [&](int64_t first, int64_t last) {
    for (int64_t tile = first; tile < last; ++tile) {
      const int32_t* const edge = weight.edges + tile % layout.tiles;
      const int64_t first_row = tile / layout.tiles * layout.band_rows;
      uint16_t counts[kBandRows] = {};
      for (int row = 0; row < std::min(layout.band_rows, layout.encoding.rows - first_row); ++row) {
        counts[row] = bitmask.count(first_row + row, edge[0], edge[1]).second;
      }
      uint8_t* const order = weight.rows + tile * layout.band_rows;
      sort_rows(counts, layout.band_rows, order);
      for (int64_t slice = 0; slice < weight.tile_slices; ++slice) {
        const uint8_t length = ceil_div(counts[order[slice * kSliceRows]], weight.length_unit);
        weight.lengths[tile * weight.tile_slices + slice] = length;
        weight.offsets[tile + 1] += length * weight.length_unit;
      }
    }
  });
  std::partial_sum(weight.offsets, weight.offsets + tiles + 1, weight.offsets);
  return weight.offsets[tiles];
}

void fill_slices(const Slices& layout, const uint8_t* bits, const void* values,
                 const BFloat16* scales, const uint8_t* zero_points, uint8_t* data, int threads) {
  const Encoding& encoding = layout.encoding;
  const SlicesArrays<uint8_t> weight{layout, data};
  const Source source{{bits, layout}, values, scales, zero_points};
  std::vector<int64_t> next_value(encoding.rows + 1);
  for (int64_t row = 0; row < encoding.rows; ++row) {
    next_value[row + 1] = next_value[row] + source.bitmask.count(row, 0, encoding.cols).first;
  }
  const auto fill = [&](auto value) {
    parallel_for(layout.bands, threads, [&](int64_t first, int64_t last) {
      for (int64_t tile = first * layout.tiles; tile < last * layout.tiles; ++tile) {
        fill_tile<decltype(value)>(weight, source, tile, next_value.data());
      }
    });
  };
  // A weight of nothing but zeros has no `values` either, and still has its scales.
  if (!values && next_value.back() > 0) return fill(NoValue{});
  with_value_type(encoding, fill);
}

void slices_lookup(const Slices& layout, const uint8_t* data, const int64_t* indices, int64_t count,
                   void* out, int threads) {
  const SlicesView weight{layout, data};
  DecodeSlice* const decode = slice_decoder(layout);
  const int64_t cols = layout.encoding.cols;
  parallel_for(count, threads_for(count * cols, threads), [&](int64_t first, int64_t last) {
    const Scratch scratch((cols + kLanes) * sizeof(float));
    float* const row = scratch.data<float>();
    for (int64_t i = first; i < last; ++i) {
      std::fill_n(row, cols + kLanes, 0.0f);
      decode_row(weight, decode, indices[i], row);
      with_dtype(layout.encoding.dtype, [&](auto type) {
        using T = decltype(type);
        for_each_vector(cols, [&](int64_t at, int64_t lanes) TSX_LAMBDA {
          store_floats(static_cast<T*>(out) + i * cols + at, saturate<T>(load_floats(row + at)),
                       lanes);
        });
      });
    }
  });
}

}  // namespace tsx::cpu::TSX_ISA
