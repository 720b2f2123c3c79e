// Scores as 32-bit integers that sort the same way, so that selection needs only integer compares.
//
//   NaN > +inf > ... > +0 = -0 > ... > -inf        all NaNs are equal
//
// Ranking magnitudes drops the sign, which frees the negative keys for a second tier: an element
// whose `prefer` byte is 0 ranks below every preferred one, and by magnitude among its own kind.
#pragma once

#include <limits>

#include "simd.h"

namespace tsx::cpu::TSX_ISA {

// Below every key, so it pads ragged ends without changing any count.
constexpr int32_t kNoKey = std::numeric_limits<int32_t>::min();

enum class Order { kSigned, kMagnitude, kPreferred };

// Keys computed from the scores as they are read.
template <class T, Order kOrder>
struct ScoreKeys {
  using Score = T;
  static constexpr bool kHasPrefer = kOrder == Order::kPreferred;

  const T* scores;
  const uint8_t* prefer;  // or null

  ScoreKeys from(int64_t start) const {
    return {scores + start, kHasPrefer ? prefer + start : nullptr};
  }

  TSX_INLINE Ints read(int64_t at, int64_t count) const {
    const Ints bits = Ints(load_floats(scores + at, count));
    Ints key = min(bits & kMagnitudeBits, splat(kInfinityBits + 1));
    if constexpr (kOrder == Order::kSigned) {
      key = (key > kInfinityBits ? key : bits) < 0 ? -key : key;
    } else if constexpr (kHasPrefer) {
      key -= (load_bytes(prefer + at, count) == 0) & kMagnitudeBits;
    }
    return count >= kLanes ? key : lane_numbers() < int32_t(count) ? key : splat(kNoKey);
  }

  TSX_INLINE void prefetch(int64_t at, int64_t count) const {
    prefetch_ahead<kL2>(scores + at, count);
    if constexpr (kHasPrefer) prefetch_ahead<kL2>(prefer + at, count);
  }
};

// Keys in memory, padded with kNoKey to a whole vector, for data that is read many times.
struct StoredKeys {
  const int32_t* keys;

  StoredKeys from(int64_t start) const { return {keys + start}; }
  TSX_INLINE Ints read(int64_t at, int64_t) const { return load<Ints>(keys + at); }
  TSX_INLINE void prefetch(int64_t, int64_t) const {}
};

template <class Keys>
TSX_NOINLINE StoredKeys store_keys(const Keys keys, int64_t size, int32_t* target) {
  for_each_vector(size, [&](int64_t at, int64_t count) TSX_LAMBDA {
    keys.prefetch(at, kLanes);
    store(target + at, keys.read(at, count));
  });
  return {target};
}

}  // namespace tsx::cpu::TSX_ISA
