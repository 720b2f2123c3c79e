// Scores as unsigned integers of their own width, in the order of cpu/keys.h:
//
//   NaN > +inf > ... > +0 = -0 > ... > -inf        all NaNs are equal
//
// With `absolute` the sign is dropped, and the top bit says whether an element is preferred. No
// score is ever converted, so float16 and bfloat16 differ only in where infinity lies.
#pragma once

#include <cstdint>

#include "block.cuh"

namespace tsx::cuda {

// A thread moves a pack at a time: 16 or 32 bytes of scores in, 8 bytes of mask out.
constexpr int kPack = 8;
constexpr int kTile = kThreads * kPack;

template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Pack {
  T at[kPack];
};

// Reads `count` elements, if there are that few, and zeros after them.
template <class T>
__device__ Pack<T> load_pack(const T* from, int64_t count) {
  if (count >= kPack && reinterpret_cast<uintptr_t>(from) % alignof(Pack<T>) == 0) {
    return *reinterpret_cast<const Pack<T>*>(from);
  }
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack.at[i] = i < count ? from[i] : T{0};
  return pack;
}

// A run of scores, as `Bits` of their width, and the run of the mask that they decide.
template <class Bits>
struct Span {
  static constexpr int kKeyBits = 8 * sizeof(Bits);
  static constexpr uint32_t kSign = 1u << (kKeyBits - 1);

  const Bits* scores;
  const uint8_t* prefer;  // null, or with `absolute`
  uint8_t* mask;
  int64_t size;
  uint32_t infinity;
  bool absolute;

  // Up to `count` elements from `start`.
  __device__ Span part(int64_t start, int64_t count) const {
    const uint8_t* preferred = prefer ? prefer + start : nullptr;
    return {scores + start, preferred, mask + start, min(count, size - start), infinity, absolute};
  }

  // Those past the end mean nothing.
  __device__ Pack<uint32_t> keys(int64_t start) const {
    const Pack<Bits> bits = load_pack(scores + start, size - start);
    Pack<uint32_t> keys;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const uint32_t magnitude = min(bits.at[i] & (kSign - 1), infinity + 1);
      const bool negative = bits.at[i] >= kSign && magnitude <= infinity;
      keys.at[i] = absolute ? magnitude : negative ? kSign - magnitude : kSign + magnitude;
    }
    if (prefer) {
      const Pack<uint8_t> preferred = load_pack(prefer + start, size - start);
#pragma unroll
      for (int i = 0; i < kPack; ++i) keys.at[i] |= preferred.at[i] ? kSign : 0;
    }
    return keys;
  }

  // Byte i of `kept` is 1 to keep element start + i, else 0.
  __device__ void write(int64_t start, uint64_t kept) const {
    if (size - start >= kPack && reinterpret_cast<uintptr_t>(mask + start) % kPack == 0) {
      *reinterpret_cast<uint64_t*>(mask + start) = kept;
      return;
    }
    for (int i = 0; i < kPack && i < size - start; ++i) mask[start + i] = uint8_t(kept >> 8 * i);
  }
};

}  // namespace tsx::cuda
