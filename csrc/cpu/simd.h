// Native-width vectors. Arithmetic is written once in GCC/Clang vector extensions; intrinsics
// appear only here and in simd_dot.h, for what compilers do badly from the portable form (widening,
// narrowing and turning comparisons into bits run 5 to 11 times slower under GCC 12).
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "../dtype.h"

#if defined(TSX_AVX512) || defined(TSX_AVX2)
#include <immintrin.h>
#elif defined(TSX_NEON)
#include <arm_neon.h>
#endif

#define TSX_INLINE inline __attribute__((always_inline))
#define TSX_NOINLINE __attribute__((noinline))
#define TSX_LAMBDA __attribute__((always_inline))

namespace tsx::cpu::TSX_ISA {

#if defined(TSX_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(TSX_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(TSX_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

constexpr int32_t kMagnitudeBits = 0x7fffffff;
constexpr int32_t kInfinityBits = 0x7f800000;

// ---- Compile-time loops -------------------------------------------------------------------------

// body(0) ... body(kCount - 1) with constant indices, so that arrays of vectors stay in registers.
template <class Body, int... kIndex>
TSX_INLINE void unroll(const Body& body, std::integer_sequence<int, kIndex...>) {
  (body(std::integral_constant<int, kIndex>{}), ...);
}
template <int kCount, class Body>
TSX_INLINE void unroll(const Body& body) {
  unroll(body, std::make_integer_sequence<int, kCount>{});
}

// Calls body with `value`, which lies in 1 ... kMost, as a compile-time constant.
template <int kMost, class Body>
TSX_INLINE void with_constant(int64_t value, const Body& body) {
  unroll<kMost>([&](auto i) TSX_LAMBDA {
    if (value == i + 1) body(std::integral_constant<int, i + 1>{});
  });
}

// ---- Making and moving vectors ------------------------------------------------------------------

template <class V>
TSX_INLINE V load(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
TSX_INLINE void store(void* target, V value) {
  std::memcpy(target, &value, sizeof value);
}

template <class To, class From>
TSX_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

// Stops the compiler from loading `value` again at each use, or from regrouping sums through it.
template <class V>
TSX_INLINE void keep_in_register([[maybe_unused]] V& value) {
#if defined(__AVX512F__) || defined(__AVX2__) && !defined(TSX_AVX512)
  asm("" : "+v"(value));
#elif defined(TSX_NEON)
  asm("" : "+w"(value));
#endif
}

// Hardware prefetchers stop at every 4 KB page, and fall behind a loop that also computes. A loop
// that is bound by its arithmetic wants its data in L1. One that is bound by memory runs a quarter
// faster if it asks only for L2, which can wait for more lines at once (Zen 4).
enum Cache { kL1 = 3, kL2 = 2 };
constexpr int bytes_ahead(Cache cache) { return cache == kL1 ? 2048 : 4096; }

// For a loop that is about to read `count` elements at `source`: prefetches as many, further on.
template <Cache kCache = kL1, class T>
TSX_INLINE void prefetch_ahead(const T* source, int64_t count) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(source) + bytes_ahead(kCache);
  for (size_t at = 0; at < count * sizeof(T); at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, kCache);
  }
}

// {lane(0), lane(1), ...}
template <class V, class Lane, int... kLane>
TSX_INLINE V from_lanes(const Lane& lane, std::integer_sequence<int, kLane...>) {
  return V{lane(kLane)...};
}
template <class V, class Lane>
TSX_INLINE V from_lanes(const Lane& lane) {
  return from_lanes<V>(lane, std::make_integer_sequence<int, kLanes>{});
}

TSX_INLINE Floats splat(float value) { return value - Floats{}; }
TSX_INLINE Ints splat(int32_t value) { return value - Ints{}; }
TSX_INLINE Ints lane_numbers() {
  return from_lanes<Ints>([](int lane) { return lane; });
}
TSX_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

template <class V>
TSX_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
TSX_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

TSX_INLINE Floats magnitude(Floats value) { return Floats(Ints(value) & kMagnitudeBits); }

// Half to even, for |value| < 2^22: the sum has no bits left for a fraction. Turns -0 into +0.
constexpr float kRounder = 0x1.8p23f;
template <class V>
TSX_INLINE V round_even(V value) {
  return value + kRounder - kRounder;
}

// The same, as integers.
TSX_INLINE Ints round_to_ints(Floats value) {
#if defined(TSX_AVX2)
  return Ints(_mm256_cvtps_epi32(value));
#else
  return Ints(value + kRounder) - Ints(splat(kRounder));
#endif
}

// Lane i of the result is lane Pick::lane(i) of the concatenation of a and b.
template <class Pick, class V, int... kLane>
TSX_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(kLane)...});
#endif
}
template <class Pick, class V>
TSX_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int kDistance>
struct Exchange {
  static constexpr int lane(int i) { return i ^ kDistance; }
};

template <int kLane>
struct LaneOfFour {
  static constexpr int lane(int i) { return i / 4 * 4 + kLane; }
};

// splat(values[kIndex]) for a loop that is bound by its loads: with AVX-512, four of these share
// one. It may read to the end of the four.
template <int kIndex>
TSX_INLINE Floats splat_sharing_loads(const float* values) {
#if defined(TSX_AVX512)
  const Floats four = _mm512_broadcast_f32x4(load<__m128>(values + kIndex / 4 * 4));
  return shuffle<LaneOfFour<kIndex % 4>>(four, four);
#else
  return splat(values[kIndex]);
#endif
}

// Folds all lanes together with `combine`.
template <int kDistance = kLanes / 2, class V, class Combine>
TSX_INLINE auto reduce(V value, const Combine& combine) {
  value = combine(value, shuffle<Exchange<kDistance>>(value, value));
  if constexpr (kDistance > 1) {
    return reduce<kDistance / 2>(value, combine);
  } else {
    return +value[0];
  }
}
template <class V>
TSX_INLINE auto reduce_max(V value) {
  return reduce(value, [](V a, V b) { return max(a, b); });
}
template <class V>
TSX_INLINE auto reduce_min(V value) {
  return reduce(value, [](V a, V b) { return min(a, b); });
}
template <class V>
TSX_INLINE auto reduce_add(V value) {
  return reduce(value, [](V a, V b) { return a + b; });
}

// One half of the swap of the off-diagonal kSide x kSide blocks between two rows.
template <int kSide, bool kUpper>
struct SwapBlocks {
  static constexpr int lane(int i) {
    return (i & kSide ? kLanes + i - kSide : i) + (kUpper ? kSide : 0);
  }
};

// The lower or upper two of every four lanes, alternating between two rows.
template <bool kUpper>
struct Interleave {
  static constexpr int lane(int i) { return i % 2 * kLanes + i / 4 * 4 + i % 4 / 2 + 2 * kUpper; }
};

// Transposes each 4 x 4 square of four rows. No shuffle here leaves its 128 bits, so all are cheap.
TSX_INLINE void transpose_fours(Floats* rows) {
  Floats pairs[4];
  unroll<4>([&](auto i) TSX_LAMBDA {
    pairs[i] = shuffle<Interleave<(i >= 2)>>(rows[i % 2 * 2], rows[i % 2 * 2 + 1]);
  });
  unroll<4>([&](auto i) TSX_LAMBDA {
    rows[i] = shuffle<SwapBlocks<2, i % 2>>(pairs[i / 2 * 2], pairs[i / 2 * 2 + 1]);
  });
}

// Transposes a square of floats in registers, by swapping ever smaller blocks.
template <int kSide = kLanes / 2>
TSX_INLINE void transpose(Floats (&square)[kLanes]) {
  if constexpr (kSide >= 4) {
    unroll<kLanes>([&](auto row) TSX_LAMBDA {
      if constexpr (!(row & kSide)) {
        const Floats a = square[row], b = square[row + kSide];
        square[row] = shuffle<SwapBlocks<kSide, false>>(a, b);
        square[row + kSide] = shuffle<SwapBlocks<kSide, true>>(a, b);
      }
    });
    transpose<kSide / 2>(square);
  } else {
    unroll<kLanes / 4>([&](auto i) TSX_LAMBDA { transpose_fours(square + 4 * i); });
  }
}

// Lane i of the result is the sum of all lanes of square[i], which is used up.
template <int kSide = kLanes / 2>
TSX_INLINE Floats sum_each(Floats (&square)[kLanes]) {
  unroll<kSide>([&](auto row) TSX_LAMBDA {
    const Floats a = square[row], b = square[row + kSide];
    square[row] = shuffle<SwapBlocks<kSide, false>>(a, b) + shuffle<SwapBlocks<kSide, true>>(a, b);
  });
  if constexpr (kSide > 1) return sum_each<kSide / 2>(square);
  return square[0];
}

// ---- Widening and narrowing ---------------------------------------------------------------------

TSX_INLINE Ints widen(Bytes value) {
#if defined(TSX_AVX512)
  return Ints(_mm512_cvtepu8_epi32(__m128i(value)));
#elif defined(TSX_AVX2)
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(value))));
#elif defined(TSX_NEON)
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bit_cast<uint32_t>(value))))));
#else
  return __builtin_convertvector(value, Ints);
#endif
}

TSX_INLINE Words widen(Halves value) {
#if defined(TSX_AVX512)
  return Words(_mm512_cvtepu16_epi32(__m256i(value)));
#elif defined(TSX_AVX2)
  return Words(_mm256_cvtepu16_epi32(__m128i(value)));
#elif defined(TSX_NEON)
  return Words(vmovl_u16(uint16x4_t(value)));
#else
  return __builtin_convertvector(value, Words);
#endif
}

// Each lane must fit in the narrower type.
TSX_INLINE Halves to_halves(Words value) {
#if defined(TSX_AVX2)
  const __m256i wide = __m256i(value);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
#else
  return __builtin_convertvector(value, Halves);
#endif
}

TSX_INLINE Bytes to_bytes(Ints value) {
#if defined(TSX_AVX512)
  return Bytes(_mm512_cvtepi32_epi8(__m512i(value)));
#elif defined(TSX_AVX2)
  const __m128i halves = __m128i(to_halves(Words(value)));
  return bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
#else
  return __builtin_convertvector(value, Bytes);
#endif
}

// ---- Loading and storing as float ---------------------------------------------------------------

TSX_INLINE Floats load_floats(const float* source) { return load<Floats>(source); }
TSX_INLINE void store_floats(float* target, Floats value) { store(target, value); }

TSX_INLINE float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

TSX_INLINE Floats load_floats(const BFloat16* source) {
  return Floats(widen(load<Halves>(source)) << 16);
}

TSX_INLINE void store_floats(BFloat16* target, Floats value) {
  const Words bits = Words(value);
  const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store(target, to_halves(value == value ? nearest_even : Words{} + 0x7fc0));
}

TSX_INLINE Floats load_floats(const Float16* source) {
  const Halves half = load<Halves>(source);
#if defined(TSX_AVX512)
  return _mm512_cvtph_ps(__m256i(half));
#elif defined(TSX_AVX2)
  return _mm256_cvtph_ps(__m128i(half));
#elif defined(TSX_NEON)
  return Floats(vcvt_f32_f16(float16x4_t(half)));
#else
  const Words bits = widen(half);
  const Ints magnitude = Ints(bits & 0x7fff);
  const Ints normal = (magnitude << 13) + ((127 - 15) << 23);
  const Ints subnormal = Ints(to_floats(magnitude) * 0x1p-24f);
  const Ints finite = magnitude < 0x0400 ? subnormal : normal;
  return Floats(Words(magnitude < 0x7c00 ? finite : normal | kInfinityBits) | bits >> 15 << 31);
#endif
}

TSX_INLINE void store_floats(Float16* target, Floats value) {
#if defined(TSX_AVX512)
  store(target, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(TSX_AVX2)
  store(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(TSX_NEON)
  store(target, vcvt_f16_f32(float32x4_t(value)));
#else
  const Ints magnitude = Ints(value) & kMagnitudeBits;
  const Ints normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so this addition rounds to one.
  const Ints subnormal = Ints(Floats(magnitude) + 0.5f) - Ints(splat(0.5f));
  const Ints half = magnitude < (127 - 14) << 23 ? subnormal : min(normal, splat(0x7c00));
  const Words unsigned_half = Words(magnitude > kInfinityBits ? splat(0x7e00) : half);
  store(target, to_halves(unsigned_half | Words(value) >> 31 << 15));
#endif
}

TSX_INLINE Ints load_bytes(const uint8_t* source) { return widen(load<Bytes>(source)); }

// Stays a small loop. As a call to memcpy it would cost the hot loop around it its registers, and
// unrolled it doubles the time that the kernels take to compile.
template <class T>
TSX_INLINE void copy_few(const T* source, int64_t count, T* target) {
  for (int64_t i = 0; i < count; ++i) {
    target[i] = source[i];
    asm("" : "+r"(i));
  }
}

// The ragged forms touch only the first `count` elements (any number above zero); missing lanes
// load as zero. A count that is constant at the call leaves no branch behind.
template <class T, class Load>
TSX_INLINE auto load_ragged(const T* source, int64_t count, const Load& load_whole) {
  if (__builtin_expect(count >= kLanes, 1)) return load_whole(source);
  T padded[kLanes] = {};
  copy_few(source, count, padded);
  return load_whole(padded);
}

template <class T, class Store>
TSX_INLINE void store_ragged(T* target, int64_t count, const Store& store_whole) {
  if (__builtin_expect(count >= kLanes, 1)) return store_whole(target);
  T padded[kLanes];
  store_whole(padded);
  copy_few(padded, count, target);
}

template <class T>
TSX_INLINE Floats load_floats(const T* source, int64_t count) {
  return load_ragged(source, count, [](const T* from) TSX_LAMBDA { return load_floats(from); });
}
TSX_INLINE Ints load_bytes(const uint8_t* source, int64_t count) {
  return load_ragged(source, count,
                     [](const uint8_t* from) TSX_LAMBDA { return load_bytes(from); });
}
template <class T>
TSX_INLINE void store_floats(T* target, Floats value, int64_t count) {
  store_ragged(target, count, [&](T* to) TSX_LAMBDA { store_floats(to, value); });
}
TSX_INLINE void store_bytes(uint8_t* target, Ints value, int64_t count) {
  store_ragged(target, count, [&](uint8_t* to) TSX_LAMBDA { store(to, to_bytes(value)); });
}

// Calls body(offset, count) for each vector of [0, size): whole ones, then the ragged one.
template <class Body>
TSX_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, size - offset);
}

// The largest finite value of each storage type, and `value` brought within it. NaN stays NaN.
constexpr float largest(float) { return 0x1.fffffep127f; }
constexpr float largest(BFloat16) { return 0x1.fep127f; }
constexpr float largest(Float16) { return 65504.0f; }

template <class T>
TSX_INLINE Floats saturate(Floats value) {
  return max(splat(-largest(T{})), min(splat(largest(T{})), value));
}

// ---- Comparisons as bits ------------------------------------------------------------------------

// One bit for each lane of a comparison's result.
TSX_INLINE uint32_t true_lanes(Ints results) {
#if defined(TSX_AVX512)
  return _mm512_movepi32_mask(__m512i(results));
#elif defined(TSX_AVX2)
  return _mm256_movemask_ps(Floats(results));
#else
  return reduce_add(results & Ints{1, 2, 4, 8});
#endif
}

struct Comparison {
  uint64_t above_low, above_high;
};

// One bit for each of 4 * kLanes keys, against each of two bounds with low <= high.
TSX_INLINE Comparison compare_with_both(const Ints (&keys)[4], Ints low, Ints high) {
#if defined(TSX_AVX2)
  // Both answers are narrowed together, as 0, -1 or -2. Packing works within each 128 bits.
  const auto pair = [&](int i) TSX_LAMBDA {
    return _mm256_packs_epi32(__m256i((keys[i] > low) + (keys[i] > high)),
                              __m256i((keys[i + 1] > low) + (keys[i + 1] > high)));
  };
  const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(pair(0), pair(2)),
                                                    _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  return {uint32_t(_mm256_movemask_epi8(bytes)),
          uint32_t(_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(-2))))};
#else
  const auto above = [&](Ints bound) TSX_LAMBDA {
#if defined(TSX_AVX512)
    uint64_t bits = 0;
    unroll<4>([&](auto i) TSX_LAMBDA {
      bits |= uint64_t{_mm512_cmpgt_epi32_mask(__m512i(keys[i]), __m512i(bound))} << i * kLanes;
    });
    return bits;
#else
    Ints bits{};
    unroll<4>([&](auto i) TSX_LAMBDA { bits |= (keys[i] > bound) & Ints{1, 2, 4, 8} << 4 * i; });
    return uint64_t(reduce_add(bits));
#endif
  };
  return {above(low), above(high)};
#endif
}

// One bit for each of 64 bytes that is not 0.
TSX_INLINE uint64_t load_bits(const uint8_t* source) {
#if defined(TSX_AVX512)
  return _mm512_test_epi8_mask(load<__m512i>(source), load<__m512i>(source));
#elif defined(TSX_AVX2)
  const auto zeros = [&](int at) TSX_LAMBDA -> uint64_t {
    return uint32_t(_mm256_movemask_epi8(_mm256_cmpeq_epi8(load<__m256i>(source + at), __m256i{})));
  };
  return ~(zeros(0) | zeros(32) << 32);
#else
  // Carry any set bit up to its byte's top bit; the product then lines those eight up.
  constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
  uint64_t bits = 0;
  for (int byte = 0; byte < 8; ++byte) {
    const uint64_t eight = load<uint64_t>(source + 8 * byte);
    const uint64_t tops = (((eight & kLow) + kLow) | eight) & ~kLow;
    bits |= (tops >> 7) * 0x0102040810204080 >> 56 << 8 * byte;
  }
  return bits;
#endif
}

// Writes 64 bits as 64 bytes of 0 or 1.
TSX_INLINE void store_bits(uint8_t* target, uint64_t bits) {
#if defined(TSX_AVX512)
  store(target, _mm512_maskz_set1_epi8(bits, 1));
#elif defined(TSX_AVX2)
  constexpr int64_t kEach = 0x0101010101010101;
  const __m256i source_byte = _mm256_setr_epi64x(0, kEach, 2 * kEach, 3 * kEach);
  const __m256i own_bit = _mm256_set1_epi64x(0x8040201008040201);
  for (int half = 0; half < 2; ++half) {
    const __m256i spread = _mm256_shuffle_epi8(_mm256_set1_epi32(bits >> 32 * half), source_byte);
    store(target + 32 * half, _mm256_min_epu8(spread & own_bit, _mm256_set1_epi8(1)));
  }
#else
  // Copy each byte eight times, keep bit i in copy i, and carry it up to that byte's top bit.
  constexpr uint64_t kEach = 0x0101010101010101;
  for (int byte = 0; byte < 8; ++byte) {
    const uint64_t spread = (bits >> 8 * byte & 0xff) * kEach & 0x8040201008040201;
    store(target + 8 * byte, (spread + 0x7f * kEach) >> 7 & kEach);
  }
#endif
}

// ---- Gathering ----------------------------------------------------------------------------------

// Fills lanes 0 to 3 from address(0), lanes 4 to 7 from address(4), and so on.
template <class Address>
TSX_INLINE Floats load_fours(const Address& address) {
#if defined(TSX_AVX512)
  Floats all = _mm512_broadcast_f32x4(load<__m128>(address(0)));
  unroll<3>([&](auto i) TSX_LAMBDA {
    all = _mm512_mask_broadcast_f32x4(all, 0xf0 << 4 * i, load<__m128>(address(4 * i + 4)));
  });
  return all;
#elif defined(TSX_AVX2)
  return _mm256_set_m128(load<__m128>(address(4)), load<__m128>(address(0)));
#else
  return load<Floats>(address(0));
#endif
}

// Looks lanes up in 128 consecutive floats. Hardware gathers are slower than the permutes (AVX-512)
// and than the loads and blends (AVX2) below. Indices come in runs of kRun that are equal.
struct Table128 {
  const float* table;
#if defined(TSX_AVX512)
  // The table fits in eight registers: four two-register permutes, then bits 5 and 6 pick one.
  Floats parts[8];

  TSX_INLINE explicit Table128(const float* floats) : table(floats) {
    unroll<8>([&](auto i) TSX_LAMBDA { parts[i] = load<Floats>(table + i * kLanes); });
  }
  template <int kRun>
  TSX_INLINE Floats look_up(const uint8_t* indices) const {
    if constexpr (kRun == 4) {
      Floats found = splat(table[indices[0]]);
      unroll<3>([&](auto i) TSX_LAMBDA {
        found = _mm512_mask_blend_ps(0xf0 << 4 * i, found, splat(table[indices[4 * i + 4]]));
      });
      return found;
    }
    const Ints index = load_bytes(indices);
    const auto quarter = [&](int i) TSX_LAMBDA {
      return Floats(_mm512_permutex2var_ps(parts[2 * i], __m512i(index), parts[2 * i + 1]));
    };
    const __mmask16 odd = _mm512_movepi32_mask(__m512i(index << 26));
    const __mmask16 upper = _mm512_movepi32_mask(__m512i(index << 25));
    return _mm512_mask_blend_ps(upper, _mm512_mask_blend_ps(odd, quarter(0), quarter(1)),
                                _mm512_mask_blend_ps(odd, quarter(2), quarter(3)));
  }
#else
  template <int kRun>
  TSX_INLINE Floats look_up(const uint8_t* indices) const {
#if defined(TSX_AVX2)
    // A broadcast from memory needs only a load port, and a blend runs on any vector port. Each
    // half is built on its own, since some processors take a 256-bit operation as two.
    const auto at = [&](int i) TSX_LAMBDA { return _mm_broadcast_ss(table + indices[i]); };
    const auto pair = [&](int i) TSX_LAMBDA { return _mm_blend_ps(at(i), at(i + 1), 0xa); };
    const auto four = [&](int i) TSX_LAMBDA { return _mm_blend_ps(pair(i), pair(i + 2), 0xc); };
    return kRun == 4 ? _mm256_set_m128(at(4), at(0)) : _mm256_set_m128(four(4), four(0));
#else
    return from_lanes<Floats>([&](int lane) TSX_LAMBDA { return table[indices[lane & -kRun]]; });
#endif
  }
#endif
};

// The same for 256 floats.
#if defined(TSX_AVX512)
struct Table256 {
  Table128 lower, upper;

  TSX_INLINE explicit Table256(const float* floats) : lower(floats), upper(floats + 128) {}
  template <int kRun>
  TSX_INLINE Floats look_up(const uint8_t* indices) const {
    return load_bytes(indices) < 128 ? lower.look_up<1>(indices) : upper.look_up<1>(indices);
  }
};
#else
using Table256 = Table128;
#endif

}  // namespace tsx::cpu::TSX_ISA
