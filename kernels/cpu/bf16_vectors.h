#pragma once

#include <immintrin.h>

#include <algorithm>

#include "kernels/cpu/bf16_dot.h"
#include "kernels/rounding.h"

// Only the functions so marked may hold AVX-512 code: a template from a header must stay portable.
#define ULPGATE_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma,bmi2")))
#define ULPGATE_AVX512_INLINE ULPGATE_AVX512 __attribute__((always_inline)) inline

// Vectors of bf16 elements, on x86-64.
namespace ulpgate::kernels::bf16 {

inline constexpr Index kVectorElements = 32;
inline constexpr float kUnit = kUnit32;

// Clang 16 crashes on this instruction's intrinsic.
ULPGATE_AVX512_INLINE __m512 dot(__m512 sum, __m512i a, __m512i b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

ULPGATE_AVX512_INLINE __m512i load(const Element* elements) { return _mm512_loadu_si512(elements); }

// The first `count` elements, and zeros.
ULPGATE_AVX512_INLINE __m512i load_first(const Element* elements, Index count) {
  return _mm512_maskz_loadu_epi16(
      _bzhi_u32(~0U, static_cast<unsigned>(std::clamp<Index>(count, 0, kVectorElements))), elements);
}

ULPGATE_AVX512_INLINE __m512d add_widened(__m512d total, __m512 x) {
  return total + (_mm512_cvtps_pd(_mm512_castps512_ps256(x)) + _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)));
}

// What the low ends of 32 intervals round to, and a bit for each that is undecided or not finite. The
// conversion flushes subnormals, but the norms' floor makes a radius too wide for both ends to be one.
struct RoundingResult {
  __m512i elements;
  __mmask32 undecided;
};
ULPGATE_AVX512_INLINE RoundingResult try_round_interval(const __m512 (&low)[2], const __m512 (&high)[2]) {
  const auto elements = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(low[1], low[0]));
  const auto other = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(high[1], high[0]));
  const __mmask32 finite =
      _mm512_cmplt_epu16_mask(_mm512_slli_epi16(other, 1), _mm512_set1_epi16(static_cast<short>(0xff00)));
  return {elements, ~_mm512_mask_cmpeq_epi16_mask(finite, elements, other)};
}

}  // namespace ulpgate::kernels::bf16
