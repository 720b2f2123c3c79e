// Sparse training, with a mask's index (see slices.h) and a dense weight that changes every step.
//
// The forward product and the input gradient gather the weight's values into sorted slices and run
// slices_linear. The weight gradient is computed at the index's entries alone: the lanes are
// tokens, and an entry is the dot product of a row of grad^T, held in registers, with a column of
// x^T in L1. A unit of work is one tile, so no two threads add to the same entry.
#include "slices_tokens.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// A tile's place in the dense matrix. Its entries are in no regular order, so dense values pass
// through a copy of the tile in cache, and main memory is read and written in contiguous runs.
struct Tile {
  int64_t row, rows, column, cols;

  Tile(const Slices& layout, const SlicesView& index, int64_t tile)
      : row(tile / layout.tiles * layout.band_rows),
        rows(std::min(layout.band_rows, layout.encoding.rows - row)),
        column(index.edges[tile % layout.tiles]),
        cols(index.edges[tile % layout.tiles + 1] - column) {}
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

// Calls body(entry, its row in the band, its column byte) for a tile's entries and padding.
template <class Body>
TSX_INLINE void for_each_entry(const SlicesView index, int64_t tile, const Body& body) {
  for_each_slice(index, tile, [&](int64_t slice, int64_t first, int length) TSX_LAMBDA {
    const uint8_t* const rows = index.rows + slice * kSliceRows;
    for (int64_t entry = first; entry < first + length * kSliceRows; entry += kSliceRows) {
      unroll<kSliceRows>([&](auto r)
                             TSX_LAMBDA { body(entry + r, rows[r], index.columns[entry + r]); });
    }
  });
}

// The copy of a tile has one more column, which stands for the padding.
constexpr int kStagedRow = kTileColumns + 16, kStagedColumn = kBandRows + 16;
constexpr int kStaged = std::max(kBandRows * kStagedRow, (kTileColumns + 1) * kStagedColumn);
static_assert(kPadding == kTileColumns);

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
TSX_NOINLINE void accumulate_tile(const SlicesView index, int64_t tile, const float* grad,
                                  const float* x, Floats* partial, float* sums) {
  constexpr int kWidth = kVectors * kLanes;
  constexpr int kRows = std::min(rows_in_flight(kVectors), kRegisters / 8);
  for_each_slice(index, tile, [&](int64_t slice, int64_t entry, int length) TSX_LAMBDA {
    prefetch_next_tile<kWidth>(x + kTileColumns * kWidth, slice - tile * index.tile_slices);
#pragma GCC unroll 1
    for (int first = 0; first < kSliceRows; first += kRows) {
      multiply_rows<kRows, kVectors>(index.rows + slice * kSliceRows, index.columns + entry, length,
                                     first, grad, x, partial);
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

}  // namespace

void gather_slices(const Slices& layout, const uint8_t* index_data, const void* weight, Dtype dtype,
                   bool transposed, uint8_t* data, int threads) {
  std::memcpy(data, index_data, layout.columns_at);
  const SlicesView index{layout, index_data};
  const SlicesArrays<uint8_t> target{layout, data};
  const int64_t rows = layout.encoding.rows, cols = layout.encoding.cols;
  const int row_stride = transposed ? 1 : kStagedRow;
  const int column_stride = transposed ? kStagedColumn : 1;
  const int team = threads_for(rows * cols, threads);
  parallel_for(layout.bands * layout.tiles, team, [=](int64_t begin, int64_t end) {
    const Scratch scratch(kStaged * sizeof(float));
    float* const staged = scratch.data<float>();
    for (int r = 0; r < kBandRows; ++r) staged[r * row_stride + kPadding * column_stride] = 0;
    for (int64_t number = begin; number < end; ++number) {
      const Tile tile(layout, index, number);
      with_dtype(dtype, [&](auto type) {
        const auto* const source = static_cast<const decltype(type)*>(weight);
        if (transposed) {
          copy_runs(source + tile.column * rows + tile.row, rows, staged, kStagedColumn, tile.cols,
                    tile.rows);
        } else {
          copy_runs(source + tile.row * cols + tile.column, cols, staged, kStagedRow, tile.rows,
                    tile.cols);
        }
      });
      for_each_entry(index, number, [=](int64_t entry, int row, int column) TSX_LAMBDA {
        reinterpret_cast<float*>(target.values)[entry] =
            staged[row * row_stride + column * column_stride];
        target.columns[entry] = column & ~kPadding;
      });
    }
  });
}

void slices_outer(const Slices& layout, const uint8_t* index_data, const void* grad, const void* x,
                  Dtype dtype, int64_t tokens, float* sums, void* out, int threads) {
  constexpr int64_t kPartial = kTileColumns * kSliceRows * kLanes;
  const SlicesView index{layout, index_data};
  const int64_t rows = layout.encoding.rows, cols = layout.encoding.cols;
  const int64_t floats = std::max<int64_t>(kPartial + (kBandRows + cols) * kBatchTokens, kStaged);
  const Activations all_grad{const_cast<void*>(grad), rows, false, dtype};
  const Activations all_x{const_cast<void*>(x), cols, false, dtype};
  const int team = threads_for(rows * cols, threads);
  parallel_for(layout.bands * layout.tiles, team, [=](int64_t begin, int64_t end) {
    const Scratch scratch(floats * sizeof(float));
    float* const grad_batch = scratch.data<float>() + kPartial;
    float* const x_batch = grad_batch + kBandRows * kBatchTokens;
    for (int64_t batch = 0; batch * kBatchTokens < tokens; ++batch) {
      const auto [first, count] = TokenBatch(tokens, kBatchTokens, kLanes, batch);
      const int64_t width = round_up(count, kLanes);
      to_feature_major(all_x.from(first, 0), {x_batch, width, true}, count, cols);
      for (int64_t number = begin; number < end; ++number) {
        const Tile tile(layout, index, number);
        const Activations band_grad = all_grad.from(first, tile.row);
        if (number == begin || tile.column == 0) {
          to_feature_major(band_grad, {grad_batch, width, true}, count, tile.rows);
        }
        with_constant<kBatchVectors>(width / kLanes, [&](auto kVectors) {
          accumulate_tile<kVectors>(index, number, grad_batch, x_batch + tile.column * width,
                                    scratch.data<Floats>(), sums);
        });
      }
    }
    float* const staged = scratch.data<float>();
    for (int64_t number = begin; number < end; ++number) {
      const Tile tile(layout, index, number);
      std::fill_n(staged, tile.rows * kStagedRow, 0.0f);
      for_each_entry(index, number, [=](int64_t entry, int row, int column) TSX_LAMBDA {
        staged[row * kStagedRow + column] = sums[entry];
      });
      with_dtype(dtype, [&](auto type) {
        auto* const target = static_cast<decltype(type)*>(out) + tile.row * cols + tile.column;
        copy_runs(staged, kStagedRow, target, cols, tile.rows, tile.cols);
      });
    }
  });
}

}  // namespace tsx::cpu::TSX_ISA
