// Stands in for CUDA's header, so that csrc/cuda compiles unchanged as C++ and runs on the CPU.
//
// Each CUDA thread is a fiber, and barriers and shuffles really wait; see scheduler.cpp. Blocks run
// one at a time, so this cannot show races between blocks, weak memory order, misuse of streams or
// anything that nvcc does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __launch_bounds__(...)
#define __syncthreads() shim::sync_block(__FILE__, __LINE__)
#define threadIdx (shim::thread_index())
#define blockIdx (shim::block_index())

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};

namespace shim {
dim3 thread_index();
dim3 block_index();
void sync_block(const char* file, int line);
uint64_t shuffle_up(uint64_t value, int distance);
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
// True for the one runtime call that SHIM_FAIL_CALL numbers, from 0.
bool call_fails();
}  // namespace shim

using std::min;

inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }

template <class T>
T __shfl_up_sync(unsigned lanes, T value, int distance) {
  if (lanes != 0xFFFFFFFF) __builtin_trap();
  return T(shim::shuffle_up(uint64_t(value), distance));
}

template <class T>
T atomicAdd(T* address, T value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

enum cudaError_t { cudaSuccess, cudaErrorUnknown };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "planted error"; }
inline cudaError_t cudaSetDevice(int) { return cudaError_t(shim::call_fails()); }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaError_t(shim::call_fails());
}

// The default stream is refused: the caller's must arrive everywhere.
inline cudaError_t cudaMemsetAsync(void* address, int byte, size_t count, cudaStream_t stream) {
  if (shim::call_fails() || !stream) return cudaErrorUnknown;
  std::memset(address, byte, count);
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  if (shim::call_fails() || !config->stream || config->gridDim.x == 0) return cudaErrorUnknown;
  shim::run_grid(config->gridDim.x, config->blockDim.x, [&] { kernel(arguments...); });
  return cudaSuccess;
}
