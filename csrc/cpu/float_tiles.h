// A register tile of a dense float product whose lanes are tokens. Attention and plain weights
// share it.
#pragma once

#include <algorithm>

#include "parallel.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {

constexpr int kStripVectors = 3;
constexpr int kStripTokens = kStripVectors * kLanes;
constexpr int kMostTileRows = 8;

// The sums, one row of tokens and a broadcast must fit in the registers. Eight sums hide the
// latency of a multiply-add.
constexpr int tile_rows(int vectors) { return kRegisters == 16 && vectors > 1 ? 4 : kMostTileRows; }

// Calls body(row, vector, sum) for each sum of a tile.
template <int kRows, int kVectors, class Body>
TSX_INLINE void for_each_sum(Floats (&sums)[kRows][kVectors], const Body& body) {
  unroll<kRows * kVectors>([&](auto i) TSX_LAMBDA {
    body(i / kVectors, i % kVectors, sums[i / kVectors][i % kVectors]);
  });
}

// sums[r] += the sum over i < depth of a[r * row_stride + i * depth_stride] * row i of b, where b
// has kVectors in a row. Only the first `rows` of a are read; the other sums are meaningless.
template <int kRows, int kVectors>
TSX_INLINE void multiply_floats(const float* a, int64_t rows, int64_t row_stride,
                                int64_t depth_stride, const float* b, int64_t depth,
                                Floats (&sums)[kRows][kVectors]) {
  const float* starts[kRows];
  unroll<kRows>([&](auto r)
                    TSX_LAMBDA { starts[r] = a + std::min<int64_t>(r, rows - 1) * row_stride; });
  const float* const end = b + depth * kVectors * kLanes;
  int64_t at = 0;
#pragma GCC unroll 2
  for (; b < end; b += kVectors * kLanes, at += depth_stride) {
    Floats tokens[kVectors];
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      tokens[v] = load_floats(b + v * kLanes);
      keep_in_register(tokens[v]);
    });
    unroll<kRows>([&](auto r) TSX_LAMBDA {
      const Floats factor = splat(starts[r][at]);
      unroll<kVectors>([&](auto v) TSX_LAMBDA { sums[r][v] += factor * tokens[v]; });
    });
  }
}

// Calls body(first token, vectors as a constant) for strips that cover `tokens`. Four vectors go as
// two and two, since a strip of one is bound by its loads.
template <class Body>
TSX_INLINE void for_each_strip(int64_t tokens, const Body& body) {
  for (int64_t left = ceil_div(tokens, kLanes), first = 0; left > 0;) {
    const int64_t vectors = left == 4 ? 2 : std::min<int64_t>(left, kStripVectors);
    with_constant<kStripVectors>(vectors, [&](auto kVectors) TSX_LAMBDA { body(first, kVectors); });
    left -= vectors, first += vectors * kLanes;
  }
}

}  // namespace tsx::cpu::TSX_ISA
