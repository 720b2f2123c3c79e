// Top-k by rank, for rows so short that a vector holds several. An element's rank is the number of
// earlier keys in its row that are not lower, plus the later ones that are higher.
#pragma once

#include <algorithm>

#include "keys.h"

namespace tsx::cpu::TSX_ISA {

constexpr int64_t kShortRow = 16;

// Neighbours come from unaligned loads, so any row length works at any width.
TSX_NOINLINE inline void select_by_rank(const int32_t* keys, int64_t size, int cols, int k,
                                        uint8_t* mask) {
  Ints column = from_lanes<Ints>([&](int lane) { return lane % cols; });
  const int advance = kLanes % cols;
  for_each_vector(size, [&](int64_t at, int64_t count) TSX_LAMBDA {
    const Ints key = load<Ints>(keys + at);
    Ints rank{};
    // Each lane meets the key `distance` after it, wrapping to the start of its row. One that
    // wraps is earlier and wins ties, which adding 1 to it expresses.
    for (int distance = 1; distance < cols; ++distance) {
      const Ints later = load<Ints>(keys + at + distance);
      const Ints earlier = load<Ints>(keys + at + distance - cols);
      rank -= (column < cols - distance ? later : earlier + 1) > key;
    }
    store_bytes(mask + at, (rank < k) & 1, count);
    column += advance;
    column = column < cols ? column : column - cols;
  });
}

template <class Keys>
void select_in_short_rows(const Keys keys, int64_t rows, int cols, int k, uint8_t* mask) {
  constexpr int64_t kBatch = 2048;  // keys that stay in L1
  constexpr int kMargin = 2 * kShortRow;
  alignas(64) int32_t buffer[kMargin + kBatch + kMargin] = {};
  const int64_t batch_size = kBatch / (cols * kLanes) * (cols * kLanes);
  for (int64_t start = 0; start < rows * cols; start += batch_size) {
    const int64_t size = std::min(batch_size, rows * cols - start);
    store_keys(keys.from(start), size, buffer + kMargin);
    select_by_rank(buffer + kMargin, size, cols, k, mask + start);
  }
}

// After `transpose_fours`, lane 4q + v holds row q of the v-th vector. This puts them in order.
struct RowsInOrder {
  static constexpr int lane(int row) { return row % (kLanes / 4) * 4 + row / (kLanes / 4); }
};

// Rows of 4, as in 2:4: a lane is a whole row, each pair of columns is compared once, and the four
// ranks are the bytes of one word, which is also how the mask lies in memory.
template <class Keys>
void select_in_rows_of_four(const Keys keys, int64_t rows, int k, uint8_t* mask) {
  const int64_t whole = rows / kLanes * kLanes;
  for (int64_t at = 0; at < whole * 4; at += 4 * kLanes) {
    keys.prefetch(at, 4 * kLanes);
    Floats column[4];
    unroll<4>([&](auto v) TSX_LAMBDA { column[v] = Floats(keys.read(at + v * kLanes, kLanes)); });
    transpose_fours(column);
    // Byte i starts at 127 + k - i, as if every earlier key won, and keeps bit 7 if rank < k.
    Words room = Words{} + (0x01010101u * (127 + k) - 0x03020100);
    unroll<4>([&](auto j) TSX_LAMBDA {
      unroll<j>([&](auto i) TSX_LAMBDA {
        room += Words(Ints(column[j]) > Ints(column[i])) & ((1u << 8 * j) - (1u << 8 * i));
      });
    });
    const Ints kept = Ints(room >> 7 & 0x01010101);
    store(mask + at, shuffle<RowsInOrder>(kept, kept));
  }
  select_in_short_rows(keys.from(whole * 4), rows - whole, 4, k, mask + whole * 4);
}

}  // namespace tsx::cpu::TSX_ISA
