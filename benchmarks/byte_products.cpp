// Prints how many products of bytes one core makes in a second, when it does nothing else: no
// loads, and no additions but those inside the instruction. No kernel can reach this without VNNI.
#include <algorithm>
#include <chrono>
#include <cstdio>

#if defined(__AVX512BW__)
#define TSX_AVX512
#elif defined(__AVX2__)
#define TSX_AVX2
#elif defined(__aarch64__)
#define TSX_NEON
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
#define TSX_DOT
#endif
#define TSX_ISA native

#include "../csrc/cpu/simd_dot.h"

using namespace tsx::cpu::native;

int main() {
  constexpr int kChains = 12, kRounds = 1 << 20;
  double best = 0;
  for (int trial = 0; trial < 20; ++trial) {
    Ints sums[kChains] = {};
    unroll<kChains>([&](auto i) TSX_LAMBDA { sums[i] += trial + i; });  // or they are merged
    Words codes{};
    keep_in_register(codes);
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; ++round) {
      unroll<kChains>([&](auto i) TSX_LAMBDA {
#ifdef TSX_DOT
        sums[i] = add_dot_bytes(sums[i], codes, Ints(codes));
#else
        sums[i] = Ints(dot_byte_pairs(codes, sums[i]));
#endif
      });
    }
    unroll<kChains>([&](auto i) TSX_LAMBDA {
      keep_in_register(sums[i]);  // or GCC 12 copies every sum on each round
      const Ints sum = sums[i];
      asm volatile("" : : "m"(sum));
    });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, double(kRounds) * kChains * sizeof(Words) / seconds.count());
  }
  std::printf("%.0f\n", best);
}
