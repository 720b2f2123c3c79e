// Bitmasks: one bit a column, lowest first, with each row starting on a byte.
#include <atomic>

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// An 8 x 8 square of bits, a row to a byte, transposed by swapping ever larger blocks.
TSX_INLINE uint64_t transpose_bits(uint64_t square) {
  const auto swap = [&](uint64_t upper_right, int distance) {
    const uint64_t differing = (square ^ square >> distance) & upper_right;
    square ^= differing | differing << distance;
  };
  swap(0x00aa00aa00aa00aa, 7);
  swap(0x0000cccc0000cccc, 14);
  swap(0x00000000f0f0f0f0, 28);
  return square;
}

}  // namespace

int64_t pack_mask(const uint8_t* mask, int64_t rows, int64_t cols, uint8_t* bitmask, int threads) {
  std::atomic<int64_t> total = 0;
  const int team = threads_for(rows * cols / 8, threads);
  parallel_for(rows, team, [=, &total](int64_t begin, int64_t end) {
    int64_t count = 0;
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t* source = mask + row * cols;
      uint8_t* target = bitmask + row * ceil_div(cols, 8);
      for (int64_t left = cols; left >= 64; left -= 64, source += 64, target += 8) {
        prefetch_ahead(source, 64);
        const uint64_t bits = load_bits(source);
        store(target, bits);
        count += __builtin_popcountll(bits);
      }
      if (const int64_t rest = cols % 64) {
        uint8_t padded[64] = {};
        std::memcpy(padded, source, rest);
        const uint64_t bits = load_bits(padded);
        std::memcpy(target, &bits, ceil_div(rest, 8));
        count += __builtin_popcountll(bits);
      }
    }
    total += count;
  });
  return total;
}

void transpose_bitmask(const uint8_t* bitmask, int64_t rows, int64_t cols, uint8_t* out,
                       int threads) {
  const int64_t across = ceil_div(cols, 8), down = ceil_div(rows, 8);
  parallel_for(across, threads_for(across * rows, threads), [=](int64_t begin, int64_t end) {
    // A strip of 128 rows stays in cache while the loop moves across it.
    for (int64_t strip = 0; strip < down; strip += 16) {
      for (int64_t x = begin; x < end; ++x) {
        for (int64_t y = strip; y < std::min(strip + 16, down); ++y) {
          uint64_t square = 0;
          unroll<8>([&](auto i) TSX_LAMBDA {
            if (8 * y + i < rows) square |= uint64_t{bitmask[(8 * y + i) * across + x]} << 8 * i;
          });
          square = transpose_bits(square);
          unroll<8>([&](auto i) TSX_LAMBDA {
            if (8 * x + i < cols) out[(8 * x + i) * down + y] = square >> 8 * i;
          });
        }
      }
    }
  });
}

}  // namespace tsx::cpu::TSX_ISA
