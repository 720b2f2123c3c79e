// Exact ways to multiply two non-zeros of a row by their two columns of quantized tokens.
//
// Tokens come in units of 2 * kLanes, which is one vector of 16-bit levels. A method says how a
// column stores them, and what it sums a run of products in. A weight is a word that holds the
// levels of both non-zeros.
#pragma once

#include "products.h"
#include "simd_dot.h"
#include "slices.h"

namespace tsx::cpu::TSX_ISA {

constexpr int kPairEntries = 2 * kSliceRows;
constexpr int kUnitTokens = 2 * kLanes;
constexpr int kVectorBytes = sizeof(Floats);

// For 4-bit codes: tokens are bytes, two units to a vector, and the sums have 16 bits.
//
//     column a   a0 a1 a2 ...      zip      a0 b0 a1 b1 ...    dot with     a0 wa + b0 wb, ...
//     column b   b0 b1 b2 ...     ----->                       wa wb ...
//
// That is 3 instructions for each unit. A dot product of four bytes would need as many, as it takes
// a second round of zips, and x86 runs those on fewer ports. Arm multiplies and widens in one
// instruction, so there it needs no zip at all.
struct BytePairs {
  using Code = Code4;
  using Sum = UnsignedShorts;  // may wrap on the way, but ends within 16 signed bits
  static constexpr int kMostUnits = kLanes == 16 ? 4 : 8, kUnitsInVector = 2, kSumsInUnit = 1;
  // A token's level is within 255 of zero, so a run's positive weights may add up to this, and so
  // may its negative ones.
  static constexpr int kLargestTotal = 128;
  static constexpr float kWidenedBy = 0x1p16f;
#ifdef TSX_NEON
  static constexpr int16_t kCodeShift = 128;  // both factors are signed
#else
  static constexpr int16_t kCodeShift = 0;
#endif

  static TSX_INLINE Chars store_tokens(const Shorts* levels, const Shorts* zeros) {
    return narrow(levels[0] + zeros[0], levels[1] + zeros[1]) ^ int8_t(kCodeShift);
  }

  // A weight is the two levels as bytes, twice over.
  struct BytesOfRow {
    static constexpr int lane(int i) { return i / 16 * 16 + i / 4 % kSliceRows / 2 + i % 2 * 4; }
  };
  static TSX_INLINE Words decode(Chars steps, Words zero_points) {
    const Words bytes = Words(shuffle<BytesOfRow>(steps, steps));
    const Words codes = bytes >> Words(lane_numbers() % 2 * 4) & 0x0f0f0f0f;
    return Words(Chars(codes) - Chars(zero_points * 0x01010101));
  }

  // The products are with codes, so a sum starts by taking away zero point * the run's weights.
  static TSX_INLINE Shorts zero_term(Shorts zeros) { return kCodeShift - zeros; }
  static TSX_INLINE Sum start(Shorts zero_term, Words total) { return Sum(zero_term) * Sum(total); }

  template <int kSums>
  static TSX_INLINE void add(Sum* sums, Chars a, Chars b, const uint32_t* weights) {
#ifdef TSX_NEON
    const int8x16x2_t w = vld2q_dup_s8(reinterpret_cast<const int8_t*>(weights));
    const int8x16_t columns[] = {int8x16_t(a), int8x16_t(b)};
    unroll<2>([&](auto i) TSX_LAMBDA {
      sums[0] = Sum(vmlal_s8(int16x8_t(sums[0]), vget_low_s8(columns[i]), vget_low_s8(w.val[i])));
      if (kSums > 1) sums[1] = Sum(vmlal_high_s8(int16x8_t(sums[1]), columns[i], w.val[i]));
    });
#else
    unroll<kSums>([&](auto i) TSX_LAMBDA {
      sums[i] += Sum(dot_byte_pairs(Words(zip<i>(a, b)), splat(int32_t(*weights))));
    });
#endif
  }

  // One of a unit's two vectors. Moving a sum into the upper half of a word keeps its sign.
  template <bool kUpper>
  static TSX_INLINE Ints widen(const Sum* sums) {
    return Ints(zip<kUpper>(Sum{}, sums[0]));
  }
};

// For 8-bit codes, two of whose products can pass 16 bits: tokens are 16-bit levels, one unit to a
// vector, and the sums have 32 bits. A run of 256 columns is far from filling them.
struct ShortPairs {
  using Code = Code8;
  using Sum = Ints;
  static constexpr int kMostUnits = kLanes == 16 ? 2 : 4, kUnitsInVector = 1, kSumsInUnit = 2;
  static constexpr int kLargestTotal = 0;  // no limit
  static constexpr float kWidenedBy = 1;

  static TSX_INLINE Chars store_tokens(const Shorts* levels, const Shorts*) {
    return Chars(levels[0]);
  }

  struct BytesOfRow {
    static constexpr int lane(int i) { return i / 16 * 16 + i / 4 % kSliceRows + i / 2 % 2 * 8; }
  };
  static TSX_INLINE Words decode(Chars steps, Words zero_points) {
    const Words bytes = Words(shuffle<BytesOfRow>(steps, steps));
    return Words(low_bytes(bytes) - Shorts(zero_points * 0x00010001));
  }

  static TSX_INLINE Shorts zero_term(Shorts) { return Shorts{}; }
  static TSX_INLINE Sum start(Shorts, Words) { return Sum{}; }

  template <int kSums>
  static TSX_INLINE void add(Sum* sums, Chars a, Chars b, const uint32_t* weights) {
    const Shorts both = Shorts(splat(int32_t(*weights)));
    unroll<kSums>([&](auto i) TSX_LAMBDA {
      sums[i] = add_dot_shorts(sums[i], zip<i>(Shorts(a), Shorts(b)), both);
    });
  }

  template <bool kUpper>
  static TSX_INLINE Ints widen(const Sum* sums) {
    return sums[kUpper];
  }
};

// The kernel for one token and 4-bit codes, in integer_slices_token.cpp.
Product one_token_product(const Product& product);

}  // namespace tsx::cpu::TSX_ISA
