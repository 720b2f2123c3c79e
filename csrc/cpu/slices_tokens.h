// What the sparse kernels for many tokens share. They work on a batch of tokens at a time, held
// feature-major so that the lanes of a vector are tokens.
#pragma once

#include "product_kernel.h"
#include "slices.h"

namespace tsx::cpu::TSX_ISA {

// 48 tokens by 128 columns take 24 KB, which leaves a 32 KB L1 room for the sums passing through.
// With 16 lanes, fewer passes over the weight are worth more than that room: 5% on Zen 4.
// Other sizes gain nothing, as the inner loop is bound by its loads.
constexpr int kBatchVectors = kLanes == 16 ? 4 : std::min(48 / kLanes, kRegisters == 16 ? 6 : 12);
constexpr int kBatchTokens = kBatchVectors * kLanes;

// How many of a slice's 8 rows fit in three quarters of the registers, at `vectors` for each.
constexpr int rows_in_flight(int vectors) {
  int rows = kSliceRows;
  while (rows * vectors > kRegisters * 3 / 4) rows /= 2;
  return rows;
}

// The address of a column in a tile of x^T that is kWidth tokens wide.
template <int kWidth>
TSX_INLINE const float* column_at(const float* tile, size_t column) {
  const float* address = tile + column * kWidth;
  // Keeps the address in one register: Intel cores split an indexed multiply-add in two.
  asm("" : "+r"(address));
  return address;
}

// Prefetches one slice's share of the next tile of x^T. Its columns will be read in no regular
// order, which the hardware prefetcher cannot follow.
template <int kWidth>
TSX_INLINE void prefetch_next_tile(const float* next, int64_t slice_in_tile) {
  constexpr int kShare = kTileColumns * kWidth / (kBandRows / kSliceRows);
  for (int at = 0; at < kShare; at += 16) {
    __builtin_prefetch(next + slice_in_tile * kShare + at, 0, kL2);
  }
}

}  // namespace tsx::cpu::TSX_ISA
