// Top-k by threshold: search for the k-th key by counting, then write the mask in one pass.
#pragma once

#include <algorithm>

#include "keys.h"

namespace tsx::cpu::TSX_ISA {

// ---- Finding the threshold ----------------------------------------------------------------------

// The top k are the `above` keys greater than `key`, and then the first k - above equal to it.
struct Threshold {
  int64_t key, above;
};

template <class Keys>
TSX_NOINLINE int64_t count_above(const Keys keys, int64_t size, int32_t threshold) {
  constexpr int64_t kRun = 1 << 30;  // the most that 32-bit counters can be trusted with
  int64_t total = 0;
  for (int64_t start = 0; start < size; start += kRun) {
    const int64_t end = std::min(size, start + kRun);
    const auto is_above = [&](int64_t at, int64_t count)
                              TSX_LAMBDA { return keys.read(at, count) > threshold; };
    Ints counts{};
    int64_t at = start;
    for (; at + 4 * kLanes <= end; at += 4 * kLanes) {
      unroll<4>([&](auto i) TSX_LAMBDA { counts -= is_above(at + i * kLanes, kLanes); });
    }
    for (; at < end; at += kLanes) counts -= is_above(at, end - at);
    total += reduce_add(counts);
  }
  return total;
}

// What one row's search tells the next. It changes how long a search takes, never its result.
struct Hint {
  double key = 0;
  double spacing = 0;  // between neighbouring keys there; 0 until known
};

// Narrows (low, high] around the k-th key, for k < size. Every probe is a pass over the keys: about
// six find the threshold of a row that resembles the last one, where bisection takes fifteen.
template <class Keys>
class ThresholdSearch {
 public:
  ThresholdSearch(Keys keys, int64_t size, int64_t k)
      : keys_(keys), size_(size), k_(k), low_{kNoKey, size} {}

  TSX_NOINLINE Threshold run(Hint& hint) {
    if (hint.spacing > 0) walk_from(hint);
    bool loose = is_open();
    for (int step = 0; !is_done(); ++step) {
      if (loose) tighten();
      if (is_done()) break;
      const int64_t width = high_.key - low_.key, inside = low_.above - high_.above;
      if (inside >= 4 && inside <= 32) {
        const double spacing = double(width) / inside;
        hint.spacing += (spacing - hint.spacing) * (hint.spacing > 0 ? 0.125 : 1);
      }
      // Interpolation is fast on smooth data; bisecting in between bounds the passes on any.
      const double share = step > 2 && step % 2 ? 0.5 : (low_.above - k_) / double(inside);
      probe(low_.key + std::min(share, 1 - 0.5 / inside) * width);
      loose = low_.above - high_.above == inside;  // a gap, or a run of equal keys
    }
    hint.key = high_.key;
    return high_;
  }

 private:
  bool is_done() const { return high_.above == k_ || high_.key - low_.key <= 1; }
  bool is_open() const { return low_.key == kNoKey || high_.key == kMagnitudeBits; }

  int64_t probe(double near) {
    const int64_t key = int64_t(std::clamp<double>(near, low_.key + 1, high_.key - 1));
    const int64_t above = count_above(keys_, size_, int32_t(key));
    (above > k_ ? low_ : high_) = {key, above};
    return above;
  }

  // Steps towards the threshold, ever further beyond where it should be, until it is passed.
  void walk_from(const Hint& hint) {
    double key = hint.key;
    for (double reach = 1; reach <= 8 && is_open() && !is_done(); reach *= 2) {
      key += (probe(key) - k_) * hint.spacing * reach;
    }
  }

  // Moves both ends in to the keys that lie between them, which changes neither count.
  void tighten() {
    const Ints low = splat(int32_t(low_.key)), high = splat(int32_t(high_.key));
    Ints least = high, most = low;
    for_each_vector(size_, [&](int64_t at, int64_t count) TSX_LAMBDA {
      const Ints key = keys_.read(at, count);
      least = min(least, key > low ? key : high);
      most = max(most, key > high ? low : key);
    });
    low_.key = reduce_min(least) - 1;
    high_.key = reduce_max(most);
  }

  const Keys keys_;
  const int64_t size_, k_;
  Threshold low_, high_{kMagnitudeBits, 0};  // low_.above > k_ >= high_.above
};

// ---- Writing masks ------------------------------------------------------------------------------

constexpr int kBlock = 64;  // elements whose comparisons fill one machine word

template <class Keys>
TSX_INLINE Comparison compare_whole_block(const Keys keys, int64_t at, int32_t low, int32_t high) {
  Comparison bits{};
  unroll<kBlock / (4 * kLanes)>([&](auto part) TSX_LAMBDA {
    constexpr int kFirst = part * 4 * kLanes;
    Ints four[4];
    unroll<4>([&](auto i) TSX_LAMBDA { four[i] = keys.read(at + kFirst + i * kLanes, kLanes); });
    const Comparison own = compare_with_both(four, splat(low), splat(high));
    bits.above_low |= own.above_low << kFirst;
    bits.above_high |= own.above_high << kFirst;
  });
  return bits;
}

TSX_NOINLINE inline Comparison compare_padded(int32_t (&keys)[kBlock], int64_t size, int32_t low,
                                              int32_t high) {
  std::fill(keys + size, keys + kBlock, kNoKey);
  return compare_whole_block(StoredKeys{keys}, 0, low, high);
}

// Compares the block at `at` with two bounds. Bits past `size` are zero.
template <class Keys>
TSX_INLINE Comparison compare_block(const Keys keys, int64_t at, int64_t size, int32_t low,
                                    int32_t high) {
  if (__builtin_expect(at + kBlock <= size, 1)) return compare_whole_block(keys, at, low, high);
  int32_t last[kBlock];
  store_keys(keys.from(at), size - at, last);
  return compare_padded(last, size - at, low, high);
}

TSX_INLINE void store_block(uint8_t* mask, int64_t at, int64_t size, uint64_t bits) {
  if (__builtin_expect(at + kBlock <= size, 1)) return store_bits(mask + at, bits);
  uint8_t last[kBlock];
  store_bits(last, bits);
  copy_few(last, size - at, mask + at);
}

// Keeps the keys above `threshold` and the first `ties` equal to it; returns how many ties it did
// not find. With `patch`, the mask already holds the former, so the pass ends with the last tie.
template <class Keys>
TSX_NOINLINE int64_t write_mask(const Keys keys, int64_t size, int32_t threshold, int64_t ties,
                                bool patch, uint8_t* mask) {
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
void select_by_threshold(const Keys keys, int64_t size, int64_t k, Hint& hint, uint8_t* mask) {
  const Threshold threshold = ThresholdSearch(keys, size, k).run(hint);
  write_mask(keys, size, int32_t(threshold.key), k - threshold.above, false, mask);
}

}  // namespace tsx::cpu::TSX_ISA
