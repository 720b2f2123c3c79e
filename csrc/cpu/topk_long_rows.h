// Top-k of a row that does not fit in cache. A sample brackets the threshold; one pass over memory
// then decides everything outside the bracket, and collects the few percent inside for a search.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "parallel.h"
#include "topk_threshold.h"

namespace tsx::cpu::TSX_ISA {

// Writes the keys at `indices` to `target`, padded to a whole vector.
template <class Keys>
TSX_NOINLINE void gather_keys(const Keys keys, const int64_t* indices, int64_t size,
                              int32_t* target) {
  constexpr int64_t kBatch = 256;
  typename Keys::Score scores[kBatch];
  uint8_t prefer[kBatch];
  for (int64_t start = 0; start < size; start += kBatch) {
    const int64_t count = std::min(kBatch, size - start);
    for (int64_t i = 0; i < count; ++i) {
      scores[i] = keys.scores[indices[start + i]];
      if constexpr (Keys::kHasPrefer) prefer[i] = keys.prefer[indices[start + i]];
    }
    store_keys(Keys{scores, prefer}, count, target + start);
  }
}

// The keys inside the bracket, which need an exact search, in index order.
struct Candidates {
  std::vector<int64_t> indices;
  std::vector<int32_t> keys;  // padded as StoredKeys are

  void reserve(size_t count) {
    indices.reserve(count);
    keys.reserve(count + kLanes);
  }

  template <class Keys>
  void append(const Keys source, const int64_t* begin, const int64_t* end) {
    const size_t first = indices.size();
    indices.insert(indices.end(), begin, end);
    keys.resize(indices.size() + kLanes);
    gather_keys(source, begin, end - begin, keys.data() + first);
    store(keys.data() + indices.size(), splat(kNoKey));
  }
};

// Keys in (low, high], which should be about `share` of all. Leaving `low` itself out keeps the
// zeros of a pruned weight, which may be nine tenths of it, from becoming candidates. `guess` is
// the sample's own threshold, which is right about nine candidates in ten.
struct Bracket {
  int32_t low, high, guess;
  double share;
};

// The sample's rank of the true threshold is binomial; four deviations miss once in 16,000 calls.
template <class Keys>
Bracket bracket_threshold(const Keys keys, int64_t size, int64_t k) {
  // Each draw is a cache miss and the candidates fall as its square root, hence the power 2/3.
  // A smaller sample gains nothing: the extra candidates cost what it saves.
  const int64_t draws = std::min<int64_t>(std::pow(size, 2.0 / 3), 1 << 20);
  const int64_t stride = size / draws;
  std::vector<int64_t> indices(draws);
  uint64_t random = 0;
  for (int64_t i = 0; i < draws; ++i) {  // jittered, or every draw could fall in one column
    random = random * 6364136223846793005 + 1442695040888963407;
    indices[i] = i * stride + int64_t((random >> 32) * stride >> 32);
  }
  Candidates sample;
  sample.append(keys, indices.data(), indices.data() + draws);
  const StoredKeys drawn{sample.keys.data()};

  const double share = double(k) / size;
  const double margin = 4 * std::sqrt(draws * share * (1 - share)) + 4;
  const auto key_at = [&](double deviation) {
    const int64_t rank = share * draws + deviation;
    if (rank <= 0) return kMagnitudeBits;
    Hint none;
    return rank < draws ? int32_t(ThresholdSearch(drawn, draws, rank).run(none).key) : kNoKey;
  };
  return {key_at(margin), key_at(-margin), key_at(0), 2 * margin / draws};
}

// Counts and marks the keys of [begin, end) above the bracket. Those in it are collected, and
// marked by the guess while their part of the mask is still in cache.
template <class Keys>
int64_t mark_above_bracket(const Keys keys, int64_t begin, int64_t end, Bracket bracket,
                           uint8_t* mask, Candidates& candidates) {
  constexpr int64_t kRun = 2048;  // short enough for the candidates' scores to be still in L1
  constexpr int kBlind = 4;
  int64_t above = 0;
  int64_t found[kRun + kBlind];
  int64_t* next = found;
  const auto record = [&](int64_t at, Comparison bits) TSX_LAMBDA {
    above += __builtin_popcountll(bits.above_high);
    // A block has 1 or 2 candidates on average, but never a predictable number. Writing four
    // indices blindly and counting only the real ones avoids a missed branch in most blocks.
    uint64_t inside = bits.above_low & ~bits.above_high;
    int64_t* out = next;
    next += __builtin_popcountll(inside);
    do {
      unroll<kBlind>([&](auto) TSX_LAMBDA {
        *out++ = at + __builtin_ctzll(inside | uint64_t{1} << 63);
        asm("" : "+r"(out));  // or GCC assembles a vector of them, which takes longer
        inside &= inside - 1;
      });
    } while (inside);
  };
  for (int64_t at = begin; at < end; next = found) {
    const int64_t stop = std::min(at + kRun, end);
    for (; at + kBlock <= stop; at += kBlock) {
      keys.prefetch(at, kBlock);
      prefetch_ahead<kL2>(mask + at, kBlock);
      const Comparison bits = compare_whole_block(keys, at, bracket.low, bracket.high);
      store_bits(mask + at, bits.above_high);
      record(at, bits);
    }
    if (at < stop) {
      const Comparison bits = compare_block(keys, at, end, bracket.low, bracket.high);
      store_block(mask, at, end, bits.above_high);
      record(std::exchange(at, end), bits);
    }
    candidates.append(keys, found, next);
    const int32_t* key = candidates.keys.data() + candidates.indices.size() - (next - found);
    for (const int64_t* index = found; index < next; ++index) mask[*index] = *key++ > bracket.guess;
  }
  return above;
}

// Corrects the guess, so that the highest `wanted` of all threads' candidates are marked; returns
// by how many the candidates fell short.
TSX_NOINLINE inline int64_t choose_among(std::vector<Candidates>& parts, int64_t wanted,
                                         int32_t guess, uint8_t* mask) {
  std::vector<int32_t>& merged = parts[0].keys;
  int64_t total = parts[0].indices.size();
  for (size_t i = 1; i < parts.size(); total += parts[i++].indices.size()) {
    merged.resize(total);
    merged.insert(merged.end(), parts[i].keys.begin(), parts[i].keys.end());
  }
  std::vector<uint8_t> chosen(total + kBlock, 1);
  if (wanted < total) {
    Hint none;
    merged.resize(total + kLanes, kNoKey);
    select_by_threshold(StoredKeys{merged.data()}, total, wanted, none, chosen.data());
  }
  const uint8_t* verdicts = chosen.data();
  for (const Candidates& part : parts) {
    const int64_t size = part.indices.size();
    for (int64_t at = 0; at < size; at += kBlock) {
      const uint64_t guessed =
          compare_block(StoredKeys{part.keys.data()}, at, size, guess, guess).above_low;
      uint64_t wrong = guessed ^ load_bits(verdicts + at);
      if (size - at < kBlock) wrong &= (uint64_t{1} << (size - at)) - 1;
      for (; wrong; wrong &= wrong - 1) {
        const int64_t i = at + __builtin_ctzll(wrong);
        mask[part.indices[i]] = verdicts[i];
      }
    }
    verdicts += size;
  }
  return std::max<int64_t>(wanted - total, 0);
}

// Returns false, with the mask unfinished, if the threshold lies outside the bracket.
template <class Keys>
bool select_by_sampling(const Keys keys, int64_t size, int64_t k, uint8_t* mask, int threads) {
  const Bracket bracket = bracket_threshold(keys, size, k);
  const int64_t share = round_up(ceil_div(size, threads), kBlock);
  std::vector<Candidates> candidates(threads);
  std::vector<int64_t> above(threads);
  parallel_for(threads, threads, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      candidates[i].reserve(1.25 * bracket.share * (i ? share : size));
      const int64_t end = std::min(size, (i + 1) * share);
      above[i] = mark_above_bracket(keys, i * share, end, bracket, mask, candidates[i]);
    }
  });

  const int64_t wanted = k - std::accumulate(above.begin(), above.end(), int64_t{0});
  if (wanted < 0) return false;
  // If every candidate was needed, the rest must come from the keys equal to the lower bound.
  const int64_t missing = choose_among(candidates, wanted, bracket.guess, mask);
  return missing == 0 || write_mask(keys, size, bracket.low, missing, true, mask) == 0;
}

}  // namespace tsx::cpu::TSX_ISA
