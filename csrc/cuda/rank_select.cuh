// Top-k of short rows, N:M masks among them: an element is kept if fewer than k outrank it.
// That is quadratic in the row's length, but needs one pass, no histogram and no care for ties.
#pragma once

#include "keys.cuh"

namespace tsx::cuda {

// Beyond this a block of radix select, with its fixed cost of a few thousand bins, does less work.
constexpr int kMaxRankedCols = 128;

__device__ inline bool outranks(uint32_t key, int index, uint32_t other_key, int other_index) {
  return index < other_index ? key >= other_key : key > other_key;
}

// Rows that divide a pack, as in 2:4 and 4:8. A thread owns a pack, and ranks it in registers.
template <class Bits, int kCols>
__global__ void __launch_bounds__(kThreads) rank_in_registers(Span<Bits> all, int k) {
  const int64_t start = int64_t{blockIdx.x} * kTile + threadIdx.x * kPack;
  if (start >= all.size) return;
  const Pack<uint32_t> keys = all.keys(start);
  uint64_t kept = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    int rank = 0;
#pragma unroll
    for (int col = 0; col < kCols; ++col) {
      const int rival = i / kCols * kCols + col;
      rank += outranks(keys.at[rival], rival, keys.at[i], i);
    }
    kept |= uint64_t{rank < k} << 8 * i;
  }
  all.write(start, kept);
}

// The most whole rows that fit a tile and leave the next tile aligned, in elements.
__host__ __device__ constexpr int ranked_tile(int cols) { return kThreads / cols * kPack * cols; }

// Any other short rows. A block owns a tile of them. Neighbouring threads rank neighbouring
// elements, so a warp reads each rival from shared memory as one broadcast.
template <class Bits>
__global__ void __launch_bounds__(kThreads) rank_in_shared(Span<Bits> all, int cols, int k) {
  __shared__ Pack<uint32_t> packs[kThreads];
  const Span<Bits> tile = all.part(int64_t{blockIdx.x} * ranked_tile(cols), ranked_tile(cols));
  if (threadIdx.x * kPack < tile.size) packs[threadIdx.x] = tile.keys(threadIdx.x * kPack);
  __syncthreads();

  const uint32_t* keys = reinterpret_cast<const uint32_t*>(packs);
  for (int i = threadIdx.x; i < tile.size; i += kThreads) {
    const int first = i / cols * cols;
    int rank = 0;
    for (int rival = first; rival < first + cols; ++rival) {
      rank += outranks(keys[rival], rival, keys[i], i);
    }
    tile.mask[i] = rank < k;
  }
}

}  // namespace tsx::cuda
