// Takes the place of the compiler's header with SIMDe's portable definitions.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstdint>

#include "tiles.h"

// What SIMDe 0.7 lacks.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define __mmask16 simde__mmask16

template <class To, class From, class Result, class Argument>
Result convert_lanes(Argument value) {
  typedef From Source __attribute__((vector_size(16 * sizeof(From))));
  typedef To Target __attribute__((vector_size(16 * sizeof(To))));
  return Result(__builtin_convertvector(Source(value), Target));
}
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtepi32_epi8 convert_lanes<uint8_t, int32_t, __m128i>
#define _mm512_cvtepu8_epi32 convert_lanes<int32_t, uint8_t, __m512i>
#define _mm512_cvtepu16_epi32 convert_lanes<int32_t, uint16_t, __m512i>
#define _mm512_cvtph_ps convert_lanes<float, _Float16, __m512>
#define _mm512_cvtps_ph(value, nearest) convert_lanes<_Float16, float, __m256i>(value)

#undef _mm512_dpwssd_epi32
#undef _mm256_dpwssd_epi32
#define _mm512_dpwssd_epi32(sum, a, b) _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))
#define _mm256_dpwssd_epi32(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))

#undef _mm512_cvtepu8_epi16
inline __m512i _mm512_cvtepu8_epi16(__m256i value) {
  typedef uint8_t Source __attribute__((vector_size(32)));
  typedef uint16_t Target __attribute__((vector_size(64)));
  return __m512i(__builtin_convertvector(Source(value), Target));
}
