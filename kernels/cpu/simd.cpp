// Highway compiles this file once for each instruction set.

#include "kernels/cpu/simd.h"

#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/rounding.h"

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ulpgate::kernels::HWY_NAMESPACE {

// In the order in which they build on each other.
// clang-format off
#include "kernels/cpu/simd/formats-inl.h"
#include "kernels/cpu/simd/intervals-inl.h"
#include "kernels/cpu/simd/arithmetic-inl.h"
#include "kernels/cpu/simd/rows-inl.h"
#include "kernels/cpu/simd/products-inl.h"
#include "kernels/cpu/simd/dots-inl.h"
#include "kernels/cpu/simd/digits-inl.h"
#include "kernels/cpu/simd/norm-inl.h"
#include "kernels/cpu/simd/softmax-inl.h"
// clang-format on

const Simd* routines() {
  static constexpr Simd kRoutines = {to_float,
                                     to_double,
                                     from_float,
                                     arithmetic,
                                     round_all_intervals,
                                     exp_all,
                                     exp_from_largest,
                                     totals,
                                     maximum,
                                     sum_of_magnitudes,
                                     sum_of_squares,
                                     scale,
                                     nonzero_products,
                                     extract,
                                     dot_rows,
                                     gemm_tile,
                                     kTileRows,
                                     kTileTokens,
                                     dot_rows_fp32,
                                     dot_fp64,
                                     kDigitRoutines,
                                     recurrence_step,
                                     moments,
                                     norm_fp32,
                                     norm_fp64,
                                     softmax_fp32};
  return &kRoutines;
}

}  // namespace ulpgate::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ulpgate::kernels {
namespace {

const Simd* if_supported(std::int64_t target, const Simd* (*get)()) {
  static const std::int64_t supported = hwy::SupportedTargets();
  return get != nullptr && (supported & target) != 0 ? get() : nullptr;
}

}  // namespace

const Simd* avx512_simd() { return if_supported(HWY_AVX3, HWY_CHOOSE_AVX3(routines)); }
const Simd* avx2_simd() { return if_supported(HWY_AVX2, HWY_CHOOSE_AVX2(routines)); }
const Simd* portable_simd() { return HWY_STATIC_DISPATCH(routines)(); }

}  // namespace ulpgate::kernels
#endif
