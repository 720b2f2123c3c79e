// Exact top-k masks: in each row the k highest keys, ties going to the lowest index. An N:M mask is
// the same thing over rows of M. Nothing is sorted; the row's length picks one of three methods:
//
//   up to 16       rank every element against its neighbours, many rows to a vector
//   up to 65,536   bisect for the threshold, counting over keys that stay in cache
//   longer         bracket the threshold from a sample, so that memory is read only once
#include <cmath>
#include <vector>

#include "kernels.h"
#include "keys.h"
#include "parallel.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int64_t kShortRow = 16;
constexpr int64_t kCachedRow = 1 << 16;
constexpr int kBlock = 64;  // elements whose comparisons fill one machine word

// ---- Thresholds ---------------------------------------------------------------------------------

// The top k are the `above` keys greater than `key`, and then the first k - above equal to it.
struct Threshold {
  int32_t key;
  int64_t above;
};

template <class Keys>
int64_t count_above(const Keys keys, int64_t size, int32_t threshold) {
  constexpr int64_t kRun = 1 << 30;  // the most that 32-bit counters can be trusted with
  int64_t total = 0;
  for (int64_t start = 0; start < size; start += kRun) {
    Ints counts{};
    for_each_vector(std::min(kRun, size - start), [&](int64_t at, int64_t count) TSX_LAMBDA {
      counts = keys.read(start + at, count) > threshold ? counts + 1 : counts;
    });
    total += reduce_add(counts);
  }
  return total;
}

// Bisects the key range, stopping at the first value with exactly k keys above it.
template <class Keys>
Threshold find_threshold(const Keys keys, int64_t size, int64_t k) {
  Ints least = splat(kMagnitudeBits), most = splat(kNoKey);
  for_each_vector(size, [&](int64_t at, int64_t count) TSX_LAMBDA {
    const Ints key = keys.read(at, count);
    least = min(least, Ints(Words(key) - 1));  // kNoKey wraps around to the top
    most = max(most, key);
  });
  int64_t low = reduce_min(least);
  Threshold high{reduce_max(most), 0};
  while (high.key - low > 1) {
    const int32_t middle = int32_t((low + high.key) >> 1);
    const int64_t above = count_above(keys, size, middle);
    if (above == k) return {middle, above};
    if (above > k) {
      low = middle;
    } else {
      high = {middle, above};
    }
  }
  return high;
}

// ---- Writing masks ------------------------------------------------------------------------------

struct BlockBits {
  uint64_t above_low, above_high;
};

// Compares the block at `at` with two bounds. Bits past `size` are zero.
template <class Keys>
TSX_INLINE BlockBits compare_block(const Keys& keys, int64_t at, int64_t size, int32_t low,
                                   int32_t high) {
  BlockBits bits{};
  const auto compare = [&](int64_t offset, int64_t count) TSX_LAMBDA {
    const Ints key = keys.read(at + offset, count);
    bits.above_low |= greater_bits(key, splat(low)) << offset;
    bits.above_high |= greater_bits(key, splat(high)) << offset;
  };
  if (__builtin_expect(at + kBlock <= size, 1)) {
    unroll<kBlock / kLanes>([&](auto i) TSX_LAMBDA { compare(i * kLanes, kLanes); });
  } else {
    for_each_vector(size - at, compare);
  }
  return bits;
}

TSX_INLINE void store_block(uint8_t* mask, int64_t at, int64_t size, uint64_t bits) {
  if (__builtin_expect(at + kBlock <= size, 1)) return store_bits(mask + at, bits);
  for (; at < size; ++at, bits >>= 1) mask[at] = bits & 1;
}

// Keeps the keys above `threshold` and the first `ties` equal to it; returns how many ties it did
// not find. With `patch`, the mask already holds the former, so the pass ends with the last tie.
template <class Keys>
int64_t write_mask(const Keys keys, int64_t size, int32_t threshold, int64_t ties, bool patch,
                   uint8_t* mask) {
  const int32_t just_below = threshold == kNoKey ? kNoKey : threshold - 1;
  for (int64_t at = 0; at < size && (ties > 0 || !patch); at += kBlock) {
    auto [at_least, kept] = compare_block(keys, at, size, just_below, threshold);
    uint64_t equal = at_least & ~kept;
    if (const int count = __builtin_popcountll(equal); count <= ties) {
      kept = at_least;
      ties -= count;
    } else {
      for (; ties > 0; --ties, equal &= equal - 1) kept |= equal & -equal;
    }
    store_block(mask, at, size, kept);
  }
  return ties;
}

template <class Keys>
void select_by_bisection(const Keys keys, int64_t size, int64_t k, uint8_t* mask) {
  const Threshold threshold = find_threshold(keys, size, k);
  write_mask(keys, size, threshold.key, k - threshold.above, false, mask);
}

// ---- Short rows ---------------------------------------------------------------------------------

// An element's rank is the number of earlier keys in its row that are not lower, plus later ones
// that are higher. Neighbours come from unaligned loads, so any row length works at any width.
template <class T>
void select_in_short_rows(ScoreKeys<T> keys, int64_t rows, int cols, int k, uint8_t* mask) {
  constexpr int64_t kBatch = 2048;  // keys that stay in L1
  constexpr int kMargin = 2 * kShortRow;
  alignas(64) int32_t buffer[kMargin + kBatch + kMargin] = {};
  int32_t* const batch = buffer + kMargin;
  const int64_t batch_size = kBatch / (cols * kLanes) * (cols * kLanes);
  const Ints first_columns = from_lanes<Ints>([&](int lane) { return lane % cols; });
  const int advance = kLanes % cols;

  for (int64_t start = 0; start < rows * cols; start += batch_size) {
    const int64_t size = std::min(batch_size, rows * cols - start);
    store_keys(keys.from(start), size, batch);
    Ints column = first_columns;
    for_each_vector(size, [&](int64_t at, int64_t count) TSX_LAMBDA {
      const Ints key = load<Ints>(batch + at);
      Ints rank{};
      // Each lane meets the key `distance` after it, wrapping to the start of its row. One that
      // wraps is earlier and wins ties, which adding 1 to it expresses.
      for (int distance = 1; distance < cols; ++distance) {
        const Ints later = load<Ints>(batch + at + distance);
        const Ints earlier = load<Ints>(batch + at + distance - cols);
        rank = (column < cols - distance ? later : earlier + 1) > key ? rank + 1 : rank;
      }
      store_bytes(mask + start + at, rank < k ? splat(1) : Ints{}, count);
      column += advance;
      column = column < cols ? column : column - cols;
    });
  }
}

// ---- Long rows ----------------------------------------------------------------------------------

// Scores set aside for a closer look, in index order.
template <class T>
struct Candidates {
  std::vector<int64_t> indices;
  std::vector<T> scores;
  std::vector<uint8_t> prefer;

  // Copies the scores at `indices`, from the `first` on.
  void fetch(const ScoreKeys<T>& source, size_t first) {
    scores.resize(indices.size());
    for (size_t i = first; i < indices.size(); ++i) scores[i] = source.scores[indices[i]];
    if (!source.prefer) return;
    prefer.resize(indices.size());
    for (size_t i = first; i < indices.size(); ++i) prefer[i] = source.prefer[indices[i]];
  }

  StoredKeys keys(const ScoreKeys<T>& source, int32_t* target) const {
    const ScoreKeys<T> own{scores.data(), source.prefer ? prefer.data() : nullptr, source.absolute};
    return store_keys(own, scores.size(), target);
  }
};

// Keys in (low, high]. Leaving `low` itself out keeps the zeros of a pruned weight, which may be
// nine tenths of it, from becoming candidates.
struct Bracket {
  int32_t low, high;
};

// The sample's rank of the true threshold is binomial; four deviations miss once in 16,000 calls.
template <class T>
Bracket bracket_threshold(const ScoreKeys<T> keys, int64_t size, int64_t k) {
  // Each draw is a cache miss and the candidates fall as its square root, hence the power 2/3.
  const int64_t draws = std::min<int64_t>(std::pow(size, 2.0 / 3) / 2, 1 << 20);
  const int64_t stride = size / draws;
  Candidates<T> sample;
  sample.indices.resize(draws);
  uint64_t random = 0;
  for (int64_t i = 0; i < draws; ++i) {  // jittered, or every draw could fall in one column
    random = random * 6364136223846793005 + 1442695040888963407;
    sample.indices[i] = i * stride + int64_t((random >> 32) * stride >> 32);
  }
  sample.fetch(keys, 0);
  std::vector<int32_t> storage(draws + kLanes);
  const StoredKeys drawn = sample.keys(keys, storage.data());

  const double share = double(k) / size;
  const double margin = 4 * std::sqrt(draws * share * (1 - share)) + 4;
  const int64_t most = share * draws + margin, least = share * draws - margin;
  return {most < draws ? find_threshold(drawn, draws, most).key : kNoKey,
          least > 0 ? find_threshold(drawn, draws, least).key : kMagnitudeBits};
}

// Marks the keys of [begin, end) above the bracket, collects those in it, and counts the former.
template <class T>
int64_t sift(const ScoreKeys<T> keys, int64_t begin, int64_t end, Bracket bracket, uint8_t* mask,
             Candidates<T>& candidates) {
  constexpr int64_t kRun = 2048;  // short enough for the candidates' scores to be still in L1
  constexpr int kBlind = 4;
  int64_t above = 0;
  for (int64_t run = begin; run < end; run += kRun) {
    int64_t found[kRun + kBlind];
    int64_t* next = found;
    for (int64_t at = run; at < std::min(run + kRun, end); at += kBlock) {
      const BlockBits bits = compare_block(keys, at, end, bracket.low, bracket.high);
      store_block(mask, at, end, bits.above_high);
      above += __builtin_popcountll(bits.above_high);
      // A block has 2 or 3 candidates on average, but never a predictable number. Writing four
      // indices blindly and counting only the real ones avoids a missed branch in most blocks.
      uint64_t inside = bits.above_low & ~bits.above_high;
      int64_t* out = next;
      next += __builtin_popcountll(inside);
      do {
        for (int i = 0; i < kBlind; ++i, inside &= inside - 1) {
          *out++ = at + __builtin_ctzll(inside | uint64_t{1} << 63);
        }
      } while (inside);
    }
    const size_t first = candidates.indices.size();
    candidates.indices.insert(candidates.indices.end(), found, next);
    candidates.fetch(keys, first);
  }
  return above;
}

// Returns false, with the mask unfinished, if the sample misled.
template <class T>
bool select_by_sampling(const ScoreKeys<T> keys, int64_t size, int64_t k, uint8_t* mask,
                        int threads) {
  const Bracket bracket = bracket_threshold(keys, size, k);
  const int64_t share = round_up(ceil_div(size, threads), kBlock);
  std::vector<Candidates<T>> candidates(threads);
  std::vector<int64_t> above(threads);
  parallel_for(threads, threads, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      const int64_t end = std::min(size, (i + 1) * share);
      above[i] = sift(keys, i * share, end, bracket, mask, candidates[i]);
    }
  });

  int64_t wanted = k, total = 0;
  for (int i = 0; i < threads; ++i) {
    wanted -= above[i];
    total += candidates[i].indices.size();
  }
  if (wanted < 0) return false;

  std::vector<uint8_t> chosen(total, 1);
  if (wanted < total) {
    std::vector<int32_t> storage(total + kLanes);
    int32_t* next = storage.data();
    for (const auto& part : candidates) {
      part.keys(keys, next);
      next += part.indices.size();
    }
    select_by_bisection(StoredKeys{storage.data()}, total, wanted, chosen.data());
  }
  const uint8_t* verdict = chosen.data();
  for (const auto& part : candidates) {
    for (const int64_t index : part.indices) mask[index] = *verdict++;
  }
  // If every candidate was needed, the rest must come from the keys equal to the lower bound.
  return wanted <= total || write_mask(keys, size, bracket.low, wanted - total, true, mask) == 0;
}

template <class T>
void select(const ScoreKeys<T> keys, int64_t rows, int64_t cols, int64_t k, uint8_t* mask,
            int threads) {
  const auto select_rows = [&](int64_t begin, int64_t end, int row_threads) {
    if (cols <= kShortRow) {
      return select_in_short_rows(keys.from(begin * cols), end - begin, cols, k,
                                  mask + begin * cols);
    }
    for (int64_t at = begin * cols; at < end * cols; at += cols) {
      if (cols <= kCachedRow) {
        const StoredKeys row = store_keys(keys.from(at), cols, scratch<int32_t>(cols + kLanes));
        select_by_bisection(row, cols, k, mask + at);
      } else if (!select_by_sampling(keys.from(at), cols, k, mask + at, row_threads)) {
        select_by_bisection(keys.from(at), cols, k, mask + at);
      }
    }
  };
  if (cols > kCachedRow && rows < threads) return select_rows(0, rows, threads);
  parallel_for(rows, threads, [&](int64_t begin, int64_t end) { select_rows(begin, end, 1); });
}

}  // namespace

void topk_mask(const void* scores, Dtype dtype, int64_t rows, int64_t cols, int64_t k,
               bool absolute, const uint8_t* prefer, uint8_t* mask, int threads) {
  if (rows * cols == 0) return;
  if (k == 0 || k == cols) return void(std::memset(mask, k != 0, rows * cols));
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    select(ScoreKeys<T>{static_cast<const T*>(scores), prefer, absolute}, rows, cols, k, mask,
           threads_for(rows * cols, threads));
  });
}

}  // namespace tsx::cpu::TSX_ISA
