// Integer multiplies that add neighbouring products, so that a 32-bit lane sums several columns.
#pragma once

#include "simd.h"

#if defined(TSX_BASELINE) && defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace tsx::cpu::TSX_ISA {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Chars = int8_t __attribute__((vector_size(4 * kLanes)));

// The lower or upper half of each 128 bits of a, alternating with that of b: x86's unpack.
template <int kElementBytes, bool kUpper>
struct Zip {
  static constexpr int kWhole = 4 * kLanes / kElementBytes, kPart = 16 / kElementBytes;
  static constexpr int lane(int i) {
    return i % 2 * kWhole + i / kPart * kPart + kUpper * kPart / 2 + i % kPart / 2;
  }
};
template <bool kUpper, class V>
TSX_INLINE V zip(V a, V b) {
  return shuffle<Zip<sizeof a[0], kUpper>>(a, b);
}

// Narrows two vectors into one, in the order that zipping it with another sets right again: lower
// gives `a` and upper gives `b`. Each lane must fit a signed short, or an unsigned byte.
struct EvenLanes {
  static constexpr int lane(int i) { return 2 * i; }
};
TSX_INLINE Shorts narrow(Ints a, Ints b) {
#if defined(TSX_AVX512)
  return Shorts(_mm512_packs_epi32(__m512i(a), __m512i(b)));
#elif defined(TSX_AVX2)
  return Shorts(_mm256_packs_epi32(__m256i(a), __m256i(b)));
#else
  return shuffle<EvenLanes>(Shorts(a), Shorts(b));
#endif
}
TSX_INLINE Chars narrow(Shorts a, Shorts b) {
#if defined(TSX_AVX512)
  return Chars(_mm512_packus_epi16(__m512i(a), __m512i(b)));
#elif defined(TSX_AVX2)
  return Chars(_mm256_packus_epi16(__m256i(a), __m256i(b)));
#else
  return shuffle<EvenLanes>(Chars(a), Chars(b));
#endif
}

TSX_INLINE UnsignedShorts load_bytes_as_shorts(const uint8_t* source) {
#if defined(TSX_AVX512)
  return UnsignedShorts(_mm512_cvtepu8_epi16(load<__m256i>(source)));
#elif defined(TSX_AVX2)
  return UnsignedShorts(_mm256_cvtepu8_epi16(load<__m128i>(source)));
#else
  return UnsignedShorts(zip<false>(load<Chars>(source), Chars{}));
#endif
}

// The 16 bytes at `source`, in each 128 bits of the lower 256; above those, the 16 at `upper`.
TSX_INLINE Chars repeat_bytes(const uint8_t* source, [[maybe_unused]] const uint8_t* upper) {
#if defined(TSX_AVX512)
  const __m512i lower = _mm512_broadcast_i32x4(load<__m128i>(source));
  return Chars(_mm512_mask_broadcast_i32x4(lower, 0xff00, load<__m128i>(upper)));
#elif defined(TSX_AVX2)
  return Chars(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)source)));
#else
  return load<Chars>(source);
#endif
}

TSX_INLINE Shorts low_bytes(Words value) { return Shorts(value & 0x00ff00ff); }
TSX_INLINE Shorts high_bytes(Words value) { return Shorts(UnsignedShorts(value) >> 8); }

// Lane i is a[2i] * b[2i] + a[2i + 1] * b[2i + 1].
TSX_INLINE Ints dot_shorts(Shorts a, Shorts b) {
#if defined(TSX_AVX512)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(TSX_AVX2)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(TSX_NEON)
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  const int32x4_t lower = vmull_s16(vget_low_s16(left), vget_low_s16(right));
  return Ints(vpaddq_s32(lower, vmull_high_s16(left, right)));
#elif defined(__SSE2__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto even = [](Shorts value) { return Ints(Words(value) << 16) >> 16; };
  return even(a) * even(b) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

// sum + dot_shorts(a, b), which VNNI has as one instruction.
TSX_INLINE Ints add_dot_shorts(Ints sum, Shorts a, Shorts b) {
#if defined(TSX_DOT) && defined(TSX_AVX512)
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif defined(TSX_DOT) && defined(TSX_AVX2)
  return Ints(_mm256_dpwssd_epi32(__m256i(sum), __m256i(a), __m256i(b)));
#else
  return sum + dot_shorts(a, b);
#endif
}

// dot_shorts for unsigned bytes times signed ones, where the sums fit in 16 bits.
TSX_INLINE Shorts dot_byte_pairs(Words codes, Ints x) {
#if defined(TSX_AVX512)
  return Shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(x)));
#elif defined(TSX_AVX2)
  return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
#else
  const Shorts even = Shorts(UnsignedShorts(x) << 8) >> 8, odd = Shorts(x) >> 8;
  return low_bytes(codes) * even + high_bytes(codes) * odd;
#endif
}

// sum + each two neighbouring signed bytes.
TSX_INLINE Shorts add_byte_pairs(Shorts sum, Chars bytes) {
#if defined(TSX_NEON)
  return Shorts(vpadalq_s8(int16x8_t(sum), int8x16_t(bytes)));
#else
  return sum + dot_byte_pairs(Words{} + 0x01010101, Ints(bytes));
#endif
}

// 256 bytes, in the form in which a vector of them is looked up fastest.
struct ByteTable {
#if defined(TSX_AVX512) || defined(TSX_AVX2)
  // A shuffle searches 16 bytes, and gives zero for a negative index. So each half is 8 parts that
  // hold the xor with the part before: those up to an index's own add up to its byte.
  Chars parts[2][8];

  void fill(const uint8_t* bytes) {
    for (int i = 0; i < 16; ++i) {
      const auto part = [&](int at) { return repeat_bytes(bytes + 16 * at, bytes + 16 * at); };
      parts[i / 8][i % 8] = i % 8 ? part(i) ^ part(i - 1) : part(i);
    }
  }
  TSX_INLINE Chars look_up(Chars indices) const {
    Chars found[2] = {}, rest = indices & 127;
    unroll<8>([&](auto i) TSX_LAMBDA {
      unroll<2>([&](auto half) TSX_LAMBDA {
#if defined(TSX_AVX512)
        found[half] ^= Chars(_mm512_shuffle_epi8(__m512i(parts[half][i]), __m512i(rest)));
#else
        found[half] ^= Chars(_mm256_shuffle_epi8(__m256i(parts[half][i]), __m256i(rest)));
#endif
        keep_in_register(found[half]);
      });
      rest -= 16;
      keep_in_register(rest);
    });
    return indices < 0 ? found[1] : found[0];
  }
#else
  uint8_t all[256];

  void fill(const uint8_t* bytes) { std::memcpy(all, bytes, sizeof all); }
  TSX_INLINE Chars look_up(Chars indices) const {
#if defined(TSX_NEON)
    uint8x16_t found{};
    unroll<4>([&](auto i) TSX_LAMBDA {
      found = vqtbx4q_u8(found, vld1q_u8_x4(all + 64 * i), uint8x16_t(indices) - uint8_t(64 * i));
    });
    return Chars(found);
#else
    for (size_t i = 0; i < sizeof indices; ++i) indices[i] = all[uint8_t(indices[i])];
    return indices;
#endif
  }
#endif
};

#ifdef TSX_DOT
#ifdef TSX_NEON
constexpr bool kDotTakesSignedCodes = true;
#else
constexpr bool kDotTakesSignedCodes = false;
#endif

// sum + the products of each lane's four bytes: VNNI, or Arm's dot product.
TSX_INLINE Ints add_dot_bytes(Ints sum, Words codes, Ints x) {
#if defined(TSX_AVX512)
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(x)));
#elif defined(TSX_AVX2)
  return Ints(_mm256_dpbusd_epi32(__m256i(sum), __m256i(codes), __m256i(x)));
#else
  return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(codes), int8x16_t(x)));
#endif
}
#endif

}  // namespace tsx::cpu::TSX_ISA
