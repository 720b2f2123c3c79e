// Top-k of long rows by radix select: find the k-th highest key a digit at a time, then compare.
//
//   32-bit key   | 11 bits | 11 bits | 10 bits |        16-bit key   | 11 bits | 5 bits |
//
// Each pass counts the next digit of the keys that match the digits so far, and picks the bin in
// which the k-th falls. Nothing is moved or sorted, so a row is read once a digit and once more to
// write its mask. Of the keys equal to the k-th, a prefix sum keeps the first.
//
// A block owns a row; or, where rows are too few to fill the card, a segment of one. Segments meet
// only between kernels, so no block ever waits for another.
#pragma once

#include "keys.cuh"

namespace tsx::cuda {

constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kThreadBins = kBins / kThreads;
constexpr int kMaxPasses = 3;
constexpr int kMaxLastBins = 1 << 10;

using Count = unsigned long long;  // the 64-bit type that atomicAdd takes

template <class Bits>
constexpr int kPasses = (Span<Bits>::kKeyBits + kDigitBits - 1) / kDigitBits;

// Bits [shift, shift + width) of a key.
struct Digit {
  int shift, width;

  __host__ __device__ Digit(int key_bits, int pass) {
    const int unknown = key_bits - pass * kDigitBits;
    width = unknown < kDigitBits ? unknown : kDigitBits;
    shift = unknown - width;
  }
  __device__ int bins() const { return 1 << width; }
};

// What is known of the k-th highest key.
struct Cut {
  uint32_t key;     // its digits so far, and zeros below
  int64_t wanted;   // how many of the keys with those digits are to be kept
  int64_t matches;  // how many there are
};

// counts[d] = how many keys of the span match the cut and have d as their next digit.
template <class Bits>
__device__ void count_digits(const Span<Bits>& span, uint32_t cut_key, Digit digit,
                             uint32_t* counts) {
  for (int bin = threadIdx.x; bin < digit.bins(); bin += kThreads) counts[bin] = 0;
  __syncthreads();
  for (int64_t start = threadIdx.x * kPack; start < span.size; start += kTile) {
    const Pack<uint32_t> keys = span.keys(start);
    const int count = int(min(span.size - start, int64_t{kPack}));
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const uint32_t bin = (keys.at[i] ^ cut_key) >> digit.shift;  // in range only on a match
      // Weights crowd into a few bins, but a warp's increments of one address merge in hardware.
      if (i < count && bin < uint32_t(digit.bins())) atomicAdd(&counts[bin], 1u);
    }
  }
  __syncthreads();
}

// One thread, whose bins hold the k-th key, writes the cut with one more digit to `next`.
template <class T>
__device__ void choose_digit(const T* counts, Digit digit, Cut cut, Cut* next) {
  const int top = digit.bins() - 1 - int(threadIdx.x) * kThreadBins;  // highest bins first
  T own = 0;
  if (top >= 0) {
#pragma unroll
    for (int i = 0; i < kThreadBins; ++i) own += counts[top - i];
  }
  int64_t wanted = cut.wanted - int64_t(block_sums(own).before);
  if (wanted <= 0 || wanted > int64_t(own)) return;
  int bin = top;
  while (wanted > int64_t(counts[bin])) wanted -= counts[bin--];
  *next = {cut.key | uint32_t(bin) << digit.shift, wanted, int64_t(counts[bin])};
}

// Keeps the keys above `cut.key`, and the first `cut.wanted` of the `cut.matches` equal to it.
template <class Bits>
__device__ void write_mask(const Span<Bits>& span, Cut cut) {
  const bool keeps_every_tie = cut.wanted >= cut.matches;
  for (int64_t tile = 0; tile < span.size; tile += kTile) {
    const int64_t start = tile + threadIdx.x * kPack;
    uint64_t above = 0, tied = 0;  // a byte for each element
    if (start < span.size) {
      const Pack<uint32_t> keys = span.keys(start);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        above |= uint64_t{keys.at[i] > cut.key} << 8 * i;
        tied |= uint64_t{keys.at[i] == cut.key} << 8 * i;
      }
    }
    // Only the one span in which the wanted ties run out has to number them. False ties past the
    // end come last, so they take no one's place.
    if (!keeps_every_tie) {
      int64_t places = 0;
      if (cut.wanted > 0) {
        const Sums<int> ties = block_sums(__popcll(tied));
        places = cut.wanted - ties.before;
        cut.wanted -= ties.total;
      }
      uint64_t late = tied;
      for (; places > 0 && late; --places) late &= late - 1;
      tied ^= late;
    }
    if (start < span.size) span.write(start, above | tied);
  }
}

// A block owns a row, and rereads it from the cache.
template <class Bits>
__global__ void __launch_bounds__(kThreads)
    select_in_block(Span<Bits> all, int64_t cols, int64_t k) {
  __shared__ uint32_t counts[kBins];
  __shared__ Cut chosen;
  const Span<Bits> row = all.part(blockIdx.x * cols, cols);
  Cut cut = {0, k, cols};
  for (int pass = 0; pass < kPasses<Bits>; ++pass) {
    const Digit digit(row.kKeyBits, pass);
    count_digits(row, cut.key, digit, counts);
    choose_digit(counts, digit, cut, &chosen);
    __syncthreads();
    cut = chosen;
  }
  write_mask(row, cut);
}

// Rows cut into segments, a block each, and the workspace through which they meet.
struct Segments {
  int64_t cols, size;
  int count;         // in each row
  Cut* cuts;         // [rows], zeroed
  Count* totals;     // [rows, kMaxPasses, kBins], zeroed
  uint32_t* finals;  // [rows, count, kMaxLastBins]: each segment's own counts of the last digit

  __device__ int64_t row() const { return blockIdx.x / count; }
  __device__ int index() const { return blockIdx.x % count; }
  __device__ Count* totals_of(int64_t row, int pass) const {
    return totals + (row * kMaxPasses + pass) * kBins;
  }
  __device__ uint32_t* finals_of(int segment) const {
    return finals + (row() * count + segment) * kMaxLastBins;
  }
  template <class Bits>
  __device__ Span<Bits> own(const Span<Bits>& all) const {
    return all.part(row() * cols, cols).part(index() * size, size);
  }
};

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    count_segment(Span<Bits> all, Segments segments, int pass) {
  __shared__ uint32_t counts[kBins];
  const Digit digit(all.kKeyBits, pass);
  count_digits(segments.own(all), segments.cuts[segments.row()].key, digit, counts);
  Count* totals = segments.totals_of(segments.row(), pass);
  for (int bin = threadIdx.x; bin < digit.bins(); bin += kThreads) {
    if (counts[bin]) atomicAdd(&totals[bin], Count{counts[bin]});
    if (digit.shift == 0) segments.finals_of(segments.index())[bin] = counts[bin];
  }
}

// A block owns a row.
__global__ void __launch_bounds__(kThreads)
    choose_for_row(Segments segments, int key_bits, int pass, int64_t k) {
  Cut* cut = &segments.cuts[blockIdx.x];
  const Cut known = pass == 0 ? Cut{0, k, segments.cols} : *cut;
  choose_digit(segments.totals_of(blockIdx.x, pass), Digit(key_bits, pass), known, cut);
}

template <class Bits>
__global__ void __launch_bounds__(kThreads) write_segment(Span<Bits> all, Segments segments) {
  const Cut cut = segments.cuts[segments.row()];
  const int bin = cut.key % Digit(all.kKeyBits, kPasses<Bits> - 1).bins();
  Count earlier = 0;  // ties in the segments before this one
  for (int segment = threadIdx.x; segment < segments.index(); segment += kThreads) {
    earlier += segments.finals_of(segment)[bin];
  }
  const int64_t wanted = cut.wanted - int64_t(block_sums(earlier).total);
  write_mask(segments.own(all), {cut.key, wanted, segments.finals_of(segments.index())[bin]});
}

}  // namespace tsx::cuda
