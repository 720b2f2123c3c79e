// Which builds of the CPU kernels this processor can run. Compiled with no instruction-set flags;
// the features tested here mirror the flags in setup.py.
#include "cpu/kernels.h"

namespace tsx::cpu {

#define TSX_DECLARE_BUILD(name)  \
  namespace name {               \
  extern const Kernels kKernels; \
  }
TSX_DECLARE_BUILD(baseline)
TSX_DECLARE_BUILD(avx2)
TSX_DECLARE_BUILD(avx512)
TSX_DECLARE_BUILD(neon)

std::vector<std::pair<std::string, const Kernels*>> supported_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> builds{{"baseline", &baseline::kKernels}};
#if defined(__x86_64__)
  // F16C and POPCNT are older than AVX2 on every vendor's processors.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("bmi2")) {
    return builds;
  }
  builds.emplace_back("avx2", &avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    builds.emplace_back("avx512", &avx512::kKernels);
  }
#elif defined(__aarch64__)
  builds.emplace_back("neon", &neon::kKernels);
#endif
  return builds;
}

}  // namespace tsx::cpu
