// The CUDA kernels' interface, free of CUDA's headers.
//
// Kernels trust their arguments: Python has checked dtypes, shapes, devices and contiguity. They
// only queue work on the stream that they are given. None allocates, waits or reads back, so all
// can be captured in a graph. A CUDA call that fails throws std::runtime_error.
#pragma once

#include <cstdint>

#include "../dtype.h"

namespace tsx::cuda {

// Throws unless the driver can run this build's kernels on `device`.
void check_device(int device);

// The scratch memory that `topk_mask` needs, aligned to 8 bytes. It is often none.
int64_t topk_workspace_bytes(int64_t rows, int64_t cols, int multiprocessors);

// mask[rows, cols] = the k highest scores of each row, in the order of keys.cuh; among equals, the
// first. `multiprocessors` sizes the grid, and no result depends on it.
void topk_mask(const void* scores, Dtype dtype, int64_t rows, int64_t cols, int64_t k,
               bool absolute, const uint8_t* prefer, uint8_t* mask, void* workspace,
               int multiprocessors, int device, void* stream);

}  // namespace tsx::cuda
