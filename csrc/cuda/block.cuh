// The shape of every block, and the one thing that its threads compute together.
#pragma once

#include <cuda_runtime.h>

namespace tsx::cuda {

constexpr int kWarpSize = 32;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

template <class T>
struct Sums {
  T before;  // over the lower-numbered threads
  T total;
};

// Every thread of the block must call this.
template <class T>
__device__ Sums<T> block_sums(T value) {
  __shared__ T warp_totals[kWarps];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;

  T through = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T lower = __shfl_up_sync(0xFFFFFFFF, through, distance);
    if (lane >= distance) through += lower;
  }
  if (lane == kWarpSize - 1) warp_totals[warp] = through;
  __syncthreads();

  Sums<T> sums = {through - value, 0};
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    if (other < warp) sums.before += warp_totals[other];
    sums.total += warp_totals[other];
  }
  __syncthreads();  // before the next call writes warp_totals
  return sums;
}

}  // namespace tsx::cuda
