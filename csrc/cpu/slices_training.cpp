// Sparse training: a pattern, made once for each mask, meets a dense weight that keeps changing.
//
// The forward product and the input gradient gather the weight's values into sorted slices and run
// slices_linear. The weight gradient is computed at the pattern's entries alone: the lanes are
// tokens, and an entry is the dot product of a row of grad^T, held in registers, with a column of
// x^T in L1. A unit of work is one tile, so no two threads add to the same entry.
#include "token_blocks.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// A tile's place in the dense matrix. Its entries come in no useful order, so dense values pass
// through a copy in cache, and memory sees whole runs.
struct Tile {
  int64_t row, rows, column, cols;

  Tile(const Slices& layout, const SlicesView& pattern, int64_t tile)
      : row(tile / layout.tiles * layout.panel_rows),
        rows(std::min(layout.panel_rows, layout.encoding.rows - row)),
        column(pattern.edges[tile % layout.tiles]),
        cols(pattern.edges[tile % layout.tiles + 1] - column) {}
};

// Copies `runs` of `size` elements, converting them.
template <class From, class To>
void copy_runs(const From* source, int64_t source_stride, To* target, int64_t target_stride,
               int64_t runs, int64_t size) {
  constexpr int kAhead = 4;
  for (int64_t run = 0; run < runs; ++run, source += source_stride, target += target_stride) {
    for_each_vector(size, [&](int64_t at, int64_t count) TSX_LAMBDA {
      __builtin_prefetch(source + kAhead * source_stride + at);
      __builtin_prefetch(target + kAhead * target_stride + at, 1);
      store_floats(target + at, load_floats(source + at, count), count);
    });
  }
}

// body(entry, its row in the panel, its column byte) for every entry of a tile, padding included.
template <class Body>
TSX_INLINE void for_each_entry(const SlicesView pattern, int64_t tile, const Body& body) {
  for_each_slice(pattern, tile, [&](int64_t slice, int64_t first, int length) TSX_LAMBDA {
    const uint8_t* const rows = pattern.rows + slice * kSliceRows;
    for (int64_t entry = first; entry < first + length * kSliceRows; entry += kSliceRows) {
      unroll<kSliceRows>([&](auto r)
                             TSX_LAMBDA { body(entry + r, rows[r], pattern.columns[entry + r]); });
    }
  });
}

// The copy of a tile has one more column, which stands for the padding.
constexpr int kStagedRow = kTileColumns + 16, kStagedColumn = kPanelRows + 16;
constexpr int kStaged = std::max(kPanelRows * kStagedRow, (kTileColumns + 1) * kStagedColumn);
static_assert(kPadding == kTileColumns);

template <class T>
void gather_tiles(const Slices& layout, const SlicesView& pattern, const T* weight, bool transposed,
                  int64_t begin, int64_t end, uint8_t* columns, float* values) {
  const int64_t rows = layout.encoding.rows, cols = layout.encoding.cols;
  const int row_stride = transposed ? 1 : kStagedRow,
            column_stride = transposed ? kStagedColumn : 1;
  float* const staged = scratch<float>(kStaged);
  for (int row = 0; row < kPanelRows; ++row)
    staged[row * row_stride + kPadding * column_stride] = 0;
  for (int64_t index = begin; index < end; ++index) {
    const Tile tile(layout, pattern, index);
    if (transposed) {
      copy_runs(weight + tile.column * rows + tile.row, rows, staged, kStagedColumn, tile.cols,
                tile.rows);
    } else {
      copy_runs(weight + tile.row * cols + tile.column, cols, staged, kStagedRow, tile.rows,
                tile.cols);
    }
    for_each_entry(pattern, index, [=](int64_t entry, int row, int column) TSX_LAMBDA {
      values[entry] = staged[row * row_stride + column * column_stride];
      columns[entry] = column & ~kPadding;
    });
  }
}

// partial[entry] = the products of kRows rows, from `first` on, not yet summed across the lanes.
template <int kRows, int kVectors>
TSX_INLINE void multiply_rows(const uint8_t* rows, const uint8_t* columns, int length, int first,
                              const float* grad, const float* x, Floats* partial) {
  constexpr int kWidth = kVectors * kLanes;
  Floats held[kRows][kVectors];
  unroll<kRows>([&](auto r) TSX_LAMBDA {
    const float* const row = grad + rows[first + r] * kWidth;
    unroll<kVectors>([&](auto v) TSX_LAMBDA { held[r][v] = load_floats(row + v * kLanes); });
  });
  int64_t entry = first;
  do {
    const float* column[kRows];
    Floats dot[kRows];
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      unroll<kRows>([&](auto r) TSX_LAMBDA {
        if constexpr (v == 0) column[r] = column_at<kWidth>(x, columns[entry + r] & ~kPadding);
        const Floats product = held[r][v] * load_floats(column[r] + v * kLanes);
        dot[r] = v == 0 ? product : dot[r] + product;
      });
    });
    unroll<kRows>([&](auto r) TSX_LAMBDA { partial[entry + r] = dot[r]; });
    entry += kSliceRows;
  } while (entry < length * kSliceRows);
}

template <int kVectors>
void accumulate_tile(const SlicesView pattern, int64_t tile, const float* grad, const float* x,
                     Floats* partial, float* sums) {
  constexpr int kWidth = kVectors * kLanes;
  constexpr int kRows = std::min(rows_in_flight(kVectors), kRegisters / 8);
  for_each_slice(pattern, tile, [&](int64_t slice, int64_t entry, int length) TSX_LAMBDA {
    prefetch_next_tile<kWidth>(x + kTileColumns * kWidth, slice - tile * pattern.tile_slices);
#pragma GCC unroll 1
    for (int first = 0; first < kSliceRows; first += kRows) {
      multiply_rows<kRows, kVectors>(pattern.rows + slice * kSliceRows, pattern.columns + entry,
                                     length, first, grad, x, partial);
    }
    for_each_vector(length * kSliceRows, [&](int64_t at, int64_t count) TSX_LAMBDA {
      Floats square[kLanes];
      unroll<kLanes>([&](auto i)
                         TSX_LAMBDA { square[i] = i < count ? partial[at + i] : Floats{}; });
      float* const sum = sums + entry + at;
      prefetch_ahead(sum, 1);
      store_floats(sum, load_floats(sum, count) + sum_each(square), count);
    });
  });
}

template <class T>
void outer_tiles(const Slices& layout, const SlicesView& pattern, const T* grad, const T* x,
                 int64_t tokens, int64_t begin, int64_t end, float* sums, T* out) {
  const int64_t rows = layout.encoding.rows, cols = layout.encoding.cols;
  constexpr int64_t kPartial = kTileColumns * kSliceRows * kLanes;
  const int64_t blocks_size = (kPanelRows + round_up(cols, kLanes)) * kBlockTokens;
  float* const space = scratch<float>(std::max<int64_t>(kPartial + blocks_size, kStaged));
  float* const grad_block = space + kPartial;
  float* const x_block = grad_block + kPanelRows * kBlockTokens;
  for (int64_t number = 0; number < TokenBlock::count(tokens); ++number) {
    const TokenBlock block(tokens, number);
    transpose_in(x, cols, cols, block, x_block);
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile(layout, pattern, index);
      if (index == begin || tile.column == 0) {
        transpose_in(grad + tile.row, rows, tile.rows, block, grad_block);
      }
      with_constant<kBlockVectors>(block.width / kLanes, [&](auto kVectors) {
        accumulate_tile<kVectors>(pattern, index, grad_block, x_block + tile.column * block.width,
                                  reinterpret_cast<Floats*>(space), sums);
      });
    }
  }
  for (int64_t index = begin; index < end; ++index) {
    const Tile tile(layout, pattern, index);
    std::fill_n(space, tile.rows * kStagedRow, 0.0f);
    for_each_entry(pattern, index, [=](int64_t entry, int row, int column) TSX_LAMBDA {
      space[row * kStagedRow + column] = sums[entry];
    });
    copy_runs(space, kStagedRow, out + tile.row * cols + tile.column, cols, tile.rows, tile.cols);
  }
}

}  // namespace

void gather_slices(const Slices& layout, const uint8_t* pattern_data, const void* weight,
                   Dtype dtype, bool transposed, uint8_t* data, int threads) {
  std::memcpy(data, pattern_data, layout.columns_at);
  const SlicesView pattern(layout, pattern_data);
  const SlicesArrays<uint8_t> target(layout, data);
  const int team = threads_for(layout.encoding.rows * layout.encoding.cols, threads);
  parallel_for(layout.panels * layout.tiles, team, [&](int64_t begin, int64_t end) {
    with_dtype(dtype, [&](auto type) {
      gather_tiles(layout, pattern, static_cast<const decltype(type)*>(weight), transposed, begin,
                   end, target.columns, reinterpret_cast<float*>(target.values));
    });
  });
}

void slices_outer(const Slices& layout, const uint8_t* pattern_data, const void* grad,
                  const void* x, Dtype dtype, int64_t tokens, float* sums, void* out, int threads) {
  const SlicesView pattern(layout, pattern_data);
  const int team = threads_for(layout.encoding.rows * layout.encoding.cols, threads);
  parallel_for(layout.panels * layout.tiles, team, [&](int64_t begin, int64_t end) {
    with_dtype(dtype, [&](auto type) {
      using T = decltype(type);
      outer_tiles(layout, pattern, static_cast<const T*>(grad), static_cast<const T*>(x), tokens,
                  begin, end, sums, static_cast<T*>(out));
    });
  });
}

}  // namespace tsx::cpu::TSX_ISA
