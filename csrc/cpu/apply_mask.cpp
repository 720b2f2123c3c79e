// out = mask ? x : 0, on the bits, so that a masked NaN or infinity becomes zero too.
#include "kernels.h"
#include "parallel.h"

namespace tsx::cpu::TSX_ISA {
namespace {

template <class Bits>
void mask_bits(const void* x, const uint8_t* mask, int64_t count, void* out, int threads) {
  parallel_for(count, threads_for(count, threads), [=](int64_t begin, int64_t end) {
    const Bits* const source = static_cast<const Bits*>(x);
    const uint8_t* const keep = mask;
    Bits* const target = static_cast<Bits*>(out);
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) target[i] = source[i] & -Bits(keep[i] != 0);
  });
}

}  // namespace

void apply_mask(const void* x, int itemsize, const uint8_t* mask, int64_t count, void* out,
                int threads) {
  (itemsize == 4 ? mask_bits<uint32_t> : mask_bits<uint16_t>)(x, mask, count, out, threads);
}

}  // namespace tsx::cpu::TSX_ISA
