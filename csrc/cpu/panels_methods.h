// Exact ways to multiply words of codes, one row to a lane, by the same columns of one token.
//
// A method splits a word into `kParts` operands: as it is, or its even and then its odd columns. A
// token is stored to match, as `Element`s that fill one 32-bit broadcast for each part.
#pragma once

#include "panels.h"
#include "simd_dot.h"

namespace tsx::cpu::TSX_ISA {

// The defaults that each method starts from.
template <int kCodeBits, class TokenElement, int kWordParts>
struct Method {
  using Element = TokenElement;
  using Partial = Ints;
  static constexpr int kCodes = 32 / kCodeBits, kParts = kWordParts;
  static constexpr bool kHasShortSums = false;  // whether a Partial holds only four words' products
  static constexpr int kCodeShift = 0;          // subtracted from each code by `split`
  // The register tile for many tokens.
  static constexpr int kVectors = std::max(2, kPanelVectors), kTokens = kLanes == 16 ? 8 : 4;

  static TSX_INLINE Ints widen(Ints partial) { return partial; }
};

TSX_INLINE Words nibbles(Words word, int part) { return word >> 4 * part & 0x0f0f0f0f; }

#ifdef TSX_DOT

struct Nibbles : Method<4, int8_t, 2> {
  static TSX_INLINE Words split(Words word, int part) { return nibbles(word, part); }
  static TSX_INLINE Ints add(Ints sum, const Words* codes, const Ints* x) {
    return add_dot_bytes(add_dot_bytes(sum, codes[0], x[0]), codes[1], x[1]);
  }
};

struct Octets : Method<8, int8_t, 1> {
  // Two dot products start in each cycle and take five, so eight sums would leave them waiting.
  static constexpr int kVectors = kLanes == 8 ? 3 : Method::kVectors;
  static constexpr int kCodeShift = kDotTakesSignedCodes ? 128 : 0;

  static TSX_INLINE Words split(Words word, int) { return word ^ 0x01010101u * kCodeShift; }
  static TSX_INLINE Ints add(Ints sum, const Words* codes, const Ints* x) {
    return add_dot_bytes(sum, codes[0], x[0]);
  }
};

#else

// 16 products of at most 15 * 128 fit in 16 bits, so four words are summed before widening.
struct Nibbles : Method<4, int8_t, 2> {
  using Partial = Shorts;
  static constexpr bool kHasShortSums = true;

  static TSX_INLINE Words split(Words word, int part) { return nibbles(word, part); }
  static TSX_INLINE Shorts add(Shorts sum, const Words* codes, const Ints* x) {
    return sum + dot_byte_pairs(codes[0], x[0]) + dot_byte_pairs(codes[1], x[1]);
  }
  static TSX_INLINE Ints widen(Shorts partial) { return dot_shorts(partial, Shorts{} + 1); }
};

// Two products of whole bytes can saturate 16 bits, so these are multiplied as 16-bit numbers.
struct Octets : Method<8, int16_t, 2> {
  static TSX_INLINE Words split(Words word, int part) {
    return Words(part ? high_bytes(word) : low_bytes(word));
  }
  static TSX_INLINE Ints add(Ints sum, const Words* codes, const Ints* x) {
    return sum + (dot_shorts(Shorts(codes[0]), Shorts(x[0])) +
                  dot_shorts(Shorts(codes[1]), Shorts(x[1])));
  }
};

#endif

}  // namespace tsx::cpu::TSX_ISA
