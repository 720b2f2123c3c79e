// Chooses a top-k kernel by the shape of the rows, and queues it.
#include <algorithm>

#include "kernels.h"
#include "launch.cuh"
#include "radix_select.cuh"
#include "rank_select.cuh"

namespace tsx::cuda {
namespace {

// Up to this length, one block finishes a row sooner than segments could be launched.
constexpr int64_t kMaxUnsplitCols = 16 * kTile;
// A segment clears and merges its bins on every pass, and counts in 32 bits.
constexpr int64_t kMinSegment = 4 * kTile, kMaxSegment = int64_t{1} << 31;
constexpr int kBlocksPerMultiprocessor = 8;

// How rows are cut into segments, and where each array of `Segments` starts in the workspace.
struct Plan {
  int64_t size, count;
  int64_t totals_at, finals_at, end;

  Plan(int64_t rows, int64_t cols, int multiprocessors) {
    const int64_t wanted = std::max<int64_t>(multiprocessors * kBlocksPerMultiprocessor / rows, 1);
    size = std::clamp(ceil_div(cols, wanted * kTile) * kTile, kMinSegment, kMaxSegment);
    count = cols <= kMaxUnsplitCols ? 1 : ceil_div(cols, size);
    totals_at = rows * sizeof(Cut);
    finals_at = totals_at + rows * kMaxPasses * kBins * sizeof(Count);
    end = finals_at + rows * count * kMaxLastBins * sizeof(uint32_t);
  }
};

template <class Bits>
void select_in_segments(Span<Bits> all, int64_t rows, int64_t k, const Plan& plan, char* workspace,
                        cudaStream_t stream) {
  const Segments segments = {all.size / rows,
                             plan.size,
                             int(plan.count),
                             reinterpret_cast<Cut*>(workspace),
                             reinterpret_cast<Count*>(workspace + plan.totals_at),
                             reinterpret_cast<uint32_t*>(workspace + plan.finals_at)};
  check(cudaMemsetAsync(workspace, 0, plan.finals_at, stream), "clear the workspace");
  for (int pass = 0; pass < kPasses<Bits>; ++pass) {
    launch(count_segment<Bits>, rows * plan.count, stream, all, segments, pass);
    launch(choose_for_row, rows, stream, segments, Span<Bits>::kKeyBits, pass, k);
  }
  launch(write_segment<Bits>, rows * plan.count, stream, all, segments);
}

template <class Bits>
void select(Span<Bits> all, int64_t rows, int64_t k, void* workspace, int multiprocessors,
            cudaStream_t stream) {
  const int64_t cols = all.size / rows;
  if (k == 0 || k == cols) {
    check(cudaMemsetAsync(all.mask, k != 0, all.size, stream), "fill the mask");
  } else if (cols == 4 || cols == 8) {
    const auto kernel = cols == 4 ? rank_in_registers<Bits, 4> : rank_in_registers<Bits, 8>;
    launch(kernel, ceil_div(all.size, kTile), stream, all, int(k));
  } else if (cols <= kMaxRankedCols) {
    const int64_t tiles = ceil_div(all.size, ranked_tile(int(cols)));
    launch(rank_in_shared<Bits>, tiles, stream, all, int(cols), int(k));
  } else if (const Plan plan(rows, cols, multiprocessors); plan.count == 1) {
    launch(select_in_block<Bits>, rows, stream, all, cols, k);
  } else {
    select_in_segments(all, rows, k, plan, static_cast<char*>(workspace), stream);
  }
}

}  // namespace

void check_device(int device) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device), "select the device");
  check(cudaFuncGetAttributes(&attributes, choose_for_row), "load the kernels");
}

int64_t topk_workspace_bytes(int64_t rows, int64_t cols, int multiprocessors) {
  if (rows == 0) return 0;
  const Plan plan(rows, cols, multiprocessors);
  return plan.count == 1 ? 0 : plan.end;
}

void topk_mask(const void* scores, Dtype dtype, int64_t rows, int64_t cols, int64_t k,
               bool absolute, const uint8_t* prefer, uint8_t* mask, void* workspace,
               int multiprocessors, int device, void* stream) {
  if (rows == 0 || cols == 0) return;
  // This runtime is not torch's, and the calling thread may not have touched the device yet.
  check(cudaSetDevice(device), "select the device");
  const auto run = [&](auto infinity) {
    using Bits = decltype(infinity);
    const Span<Bits> all = {
        static_cast<const Bits*>(scores), prefer, mask, rows * cols, infinity, absolute};
    select(all, rows, k, workspace, multiprocessors, static_cast<cudaStream_t>(stream));
  };
  if (dtype == Dtype::kFloat32) return run(uint32_t{0x7F800000});
  run(uint16_t(dtype == Dtype::kBFloat16 ? 0x7F80 : 0x7C00));
}

}  // namespace tsx::cuda
