// Which builds of the CPU kernels this processor can run. Compiled with no instruction-set flags;
// the features tested here mirror the flags in setup.py, which defines TSX_DOT_* for each build
// whose dot product the compiler knows.
#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tsx::cpu {

#define TSX_DECLARE_BUILD(name)          \
  namespace name {                       \
  extern const Kernels kKernels;         \
  IntegerLinear integer_linear_with_dot; \
  }
TSX_DECLARE_BUILD(baseline)
TSX_DECLARE_BUILD(avx2)
TSX_DECLARE_BUILD(avx512)
TSX_DECLARE_BUILD(neon)

namespace {

[[maybe_unused]] Kernels with_dot(Kernels kernels, IntegerLinear* integer_linear) {
  kernels.integer_linear = integer_linear;
  return kernels;
}

#if defined(__x86_64__)

void add_vector_builds(Builds& builds) {
  // F16C and POPCNT are older than AVX2 on every vendor's processors.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("bmi2")) {
    return;
  }
  builds.emplace_back("avx2", avx2::kKernels);
#ifdef TSX_DOT_AVX2
  if (unsigned eax, unused;
      __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) && eax & 1 << 4) {
    builds.emplace_back("avxvnni", with_dot(avx2::kKernels, avx2::integer_linear_with_dot));
  }
#endif
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return;
  }
  builds.emplace_back("avx512", avx512::kKernels);
#ifdef TSX_DOT_AVX512
  if (__builtin_cpu_supports("avx512vnni")) {
    builds.emplace_back("avx512vnni", with_dot(avx512::kKernels, avx512::integer_linear_with_dot));
  }
#endif
}

#elif defined(__aarch64__)

void add_vector_builds(Builds& builds) {
  builds.emplace_back("neon", neon::kKernels);
#if defined(TSX_DOT_NEON) && (defined(__linux__) || defined(__APPLE__))
#ifdef __linux__
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return;
#endif
  builds.emplace_back("neondot", with_dot(neon::kKernels, neon::integer_linear_with_dot));
#endif
}

#else

void add_vector_builds(Builds&) {}

#endif

}  // namespace

Builds supported_kernels() {
  Builds builds{{"baseline", baseline::kKernels}};
  add_vector_builds(builds);
  return builds;
}

}  // namespace tsx::cpu
