// Exact top-k masks: in each row the k highest keys, ties going to the lowest index. An N:M mask is
// the same thing over rows of M. Nothing is sorted; the row's length picks one of three methods:
//
//   up to 16       rank every element against its neighbours, many rows to a vector
//   up to 65,536   search for the threshold, counting over keys that stay in cache
//   longer         bracket the threshold from a sample, so that memory is read only once
#include "kernels.h"
#include "scratch.h"
#include "topk_long_rows.h"
#include "topk_short_rows.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int64_t kCachedRow = 1 << 16;

template <class Keys>
void select_rows(const Keys keys, int64_t rows, int64_t cols, int64_t k, uint8_t* mask,
                 int threads) {
  if (cols == 4) return select_in_rows_of_four(keys, rows, k, mask);
  if (cols <= kShortRow) return select_in_short_rows(keys, rows, cols, k, mask);
  Hint hint;
  const Scratch scratch(cols <= kCachedRow ? (cols + kLanes) * sizeof(int32_t) : 0);
  for (int64_t at = 0; at < rows * cols; at += cols) {
    if (cols <= kCachedRow) {
      const StoredKeys row = store_keys(keys.from(at), cols, scratch.data<int32_t>());
      select_by_threshold(row, cols, k, hint, mask + at);
    } else if (!select_by_sampling(keys.from(at), cols, k, mask + at, threads)) {
      select_by_threshold(keys.from(at), cols, k, hint, mask + at);
    }
  }
}

template <class Keys>
void select(const Keys keys, int64_t rows, int64_t cols, int64_t k, uint8_t* mask, int threads) {
  if (cols > kCachedRow && rows < threads) return select_rows(keys, rows, cols, k, mask, threads);
  parallel_for(rows, threads, [&](int64_t begin, int64_t end) {
    select_rows(keys.from(begin * cols), end - begin, cols, k, mask + begin * cols, 1);
  });
}

}  // namespace

void topk_mask(const void* scores, Dtype dtype, int64_t rows, int64_t cols, int64_t k,
               bool absolute, const uint8_t* prefer, uint8_t* mask, int threads) {
  if (rows * cols == 0) return;
  if (k == 0 || k == cols) return void(std::memset(mask, k != 0, rows * cols));
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const T* const typed = static_cast<const T*>(scores);
    const auto run = [&](auto keys) {
      select(keys, rows, cols, k, mask, threads_for(rows * cols, threads));
    };
    if (prefer) return run(ScoreKeys<T, Order::kPreferred>{typed, prefer});
    if (absolute) return run(ScoreKeys<T, Order::kMagnitude>{typed, nullptr});
    run(ScoreKeys<T, Order::kSigned>{typed, nullptr});
  });
}

}  // namespace tsx::cpu::TSX_ISA
