// Finds the builds of the CPU kernels that this processor can run. This file is compiled with no
// instruction-set flags. setup.py defines TSX_BUILDS(ROW) as ROW(name) for each build that it made,
// and each name needs a function below that tests for the features of that build's flags.
#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tsx::cpu {
namespace can_run {

bool baseline() { return true; }

#if defined(__x86_64__)
// F16C and POPCNT are older than AVX2 on every vendor's processors.
bool avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
}
bool avxvnni() {  // __builtin_cpu_supports knows this one only in recent compilers
  unsigned eax, unused;
  return avx2() && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) && eax & 1 << 4;
}
bool avx512() {
  return avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
bool avx512vnni() { return avx512() && __builtin_cpu_supports("avx512vnni"); }
// Linux saves the tiles' registers only for a process that has asked. It may refuse.
bool amx() {
#ifdef __linux__
  constexpr unsigned kTileAndInt8 = 3 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned edx, unused;
  return avx512vnni() && __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx) &&
         (edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#elif defined(__aarch64__)
bool neon() { return true; }
#if defined(__linux__)
bool neondot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__APPLE__)
bool neondot() { return true; }
#else
bool neondot() { return false; }
#endif
#endif

}  // namespace can_run

#define TSX_DECLARE_TABLE(name)  \
  namespace name {               \
  extern const Kernels kKernels; \
  }
TSX_BUILDS(TSX_DECLARE_TABLE)

Builds supported_kernels() {
  Builds builds;
#define TSX_ADD_IF_SUPPORTED(name) \
  if (can_run::name()) builds.emplace_back(#name, name::kKernels);
  TSX_BUILDS(TSX_ADD_IF_SUPPORTED)
  return builds;
}

}  // namespace tsx::cpu
