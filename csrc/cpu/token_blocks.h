// The sparse kernels' view of many tokens: blocks of them, transposed so that the lanes are tokens.
#pragma once

#include "slices.h"

namespace tsx::cpu::TSX_ISA {

// 48 tokens by 128 columns take 24 KB, which leaves a 32 KB L1 room for the sums passing through.
// With 16 lanes, fewer passes over the weight are worth more than that room: 5% on Zen 4.
constexpr int kBlockVectors = kLanes == 16 ? 4 : std::min(48 / kLanes, kRegisters == 16 ? 6 : 12);
constexpr int kBlockTokens = kBlockVectors * kLanes;

// One of the fewest blocks that hold all tokens, which differ by at most a vector.
struct TokenBlock {
  int64_t first;
  int width, tokens;  // with and without the padding to whole vectors

  static int64_t count(int64_t all) { return ceil_div(all, kBlockTokens); }

  TokenBlock(int64_t all, int64_t block) {
    const int64_t vectors = ceil_div(all, kLanes);
    first = vectors * block / count(all) * kLanes;
    width = vectors * (block + 1) / count(all) * kLanes - first;
    tokens = std::min<int64_t>(width, all - first);
  }
};

// transposed[column][token] = x[token][column], with zeros for the padding. Writes whole vectors
// of columns.
template <class T>
void transpose_in(const T* x, int64_t x_stride, int64_t cols, const TokenBlock block,
                  float* transposed) {
  for (int token = 0; token < block.width; token += kLanes) {
    const T* const source = x + (block.first + token) * x_stride;
    for_each_vector(cols, [&](int64_t column, int64_t count) TSX_LAMBDA {
      Floats square[kLanes];
      unroll<kLanes>([&](auto i) TSX_LAMBDA {
        const T* const from = source + i * x_stride + column;
        square[i] = token + i < block.tokens ? load_floats(from, count) : Floats{};
        __builtin_prefetch(from + 64);
      });
      transpose(square);
      unroll<kLanes>([&](auto i) TSX_LAMBDA {
        store(transposed + (column + i) * block.width + token, square[i]);
      });
    });
  }
}

// y[token][row] = sums[row][token] + bias[row]
template <class T>
void transpose_out(const float* sums, const TokenBlock block, int64_t rows, const T* bias, T* y,
                   int64_t y_stride) {
  for (int token = 0; token < block.tokens; token += kLanes) {
    T* const target = y + (block.first + token) * y_stride;
    for_each_vector(rows, [&](int64_t row, int64_t count) TSX_LAMBDA {
      Floats square[kLanes];
      unroll<kLanes>([&](auto i) TSX_LAMBDA {
        square[i] = load_floats(sums + (row + i) * block.width + token);
      });
      transpose(square);
      const Floats shift = bias ? load_floats(bias + row, count) : Floats{};
      unroll<kLanes>([&](auto i) TSX_LAMBDA {
        if (token + i < block.tokens) {
          store_floats(target + i * y_stride + row, square[i] + shift, count);
        }
      });
    });
  }
}

// The most rows, of a slice's 8, whose `vectors` each fit in three quarters of the registers.
constexpr int rows_in_flight(int vectors) {
  int rows = kSliceRows;
  while (rows * vectors > kRegisters * 3 / 4) rows /= 2;
  return rows;
}

// Where a column of a transposed tile begins.
template <int kWidth>
TSX_INLINE const float* column_at(const float* tile, size_t column) {
  const float* address = tile + column * kWidth;
  // Keeps the address in one register: Intel cores split an indexed multiply-add in two.
  asm("" : "+r"(address));
  return address;
}

// Each slice fetches its share of the next tile of x^T, whose columns are met in no useful order.
template <int kWidth>
TSX_INLINE void prefetch_next_tile(const float* next, int64_t slice_in_tile) {
  constexpr int kShare = kTileColumns * kWidth / (kPanelRows / kSliceRows);
  for (int at = 0; at < kShare; at += 16) {
    __builtin_prefetch(next + slice_in_tile * kShare + at, 0, kL2);
  }
}

}  // namespace tsx::cpu::TSX_ISA
