#pragma once

#include <cstdint>

#include "core/operators.h"
#include "kernels/bounds.h"
#include "kernels/cpu/digits.h"
#include "ulpgate/backends.h"

namespace ulpgate::kernels {

// Arrays of float and double below are scratch space, readable and writable up to padded(count).
// Arrays given as bytes are a matrix's elements: any alignment, and nothing past the end is touched.
constexpr Index padded(Index count) { return (count + 15) / 16 * 16; }

struct Totals {
  double sum;
  double largest;  // magnitude
};

// The numbers center[i] ± radius[i]·scale. With no radii, center[i]·(1 ± scale).
struct Estimates {
  const double* center;
  const double* radius;
  double scale;
  Index count;
  bool through_fp32 = false;  // round twice, as the softmax does
};

// One token of one head of the recurrence. Rows of `state` and `read` are padded(size) long.
struct RecurrenceStep {
  Index size;
  const float* key;
  const float* value;
  const float* decay;
  const float* bonus;  // null if only the state is selected
  const double* receptance;
  float* state;
  float* read;      // out: F(F(u·a) + s)
  double* sum;      // out: Σ_i r[i]·read[i, j]
  double* largest;  // out: max_i |read[i, j]|
};

// One group of a norm, in which every number is finite.
struct NormGroup {
  Index count;
  Scaling scaling;
  const float* gain;  // both below 2^60; both null for an RMS norm with no gain
  const float* bias;
};

inline constexpr Index kTileDepth = 128;  // terms that gemm_tile adds in one call
inline constexpr Index kDotRows = 4;
inline constexpr Index kChainLength = 8;

// The vectorized loops of one instruction set. Tiers, threads and special cases belong to the callers.
struct Simd {
  // Both are exact, and fill the padding with +0.
  void (*to_float)(Format format, const std::byte* elements, Index count, float* out);
  void (*to_double)(Format format, const std::byte* elements, Index count, double* out);
  // Rounds to nearest even.
  void (*from_float)(Format format, const float* values, Index count, std::byte* elements);
  // One step in fp32, then rounded to `format`. With `watch_ties`, returns true if an fp32 result may
  // be a tie of that format, the one case in which rounding twice can differ from rounding once.
  bool (*arithmetic)(Scalar op, Format format, const float* a, const float* b, Index count, float* out,
                     bool watch_ties);
  // Writes what each interval rounds to; lists those whose ends differ and returns how many. A center
  // that is not finite is the result. Each radius needs kUnit64·|center| to spare.
  Index (*try_round_interval)(Format format, const Estimates& estimates, float* out, std::int32_t* undecided);

  // x ← e^(x - shift), within kExpError. Arguments beyond ±700 count as ±700.
  void (*exp)(double* x, Index count, double shift);
  // For the judge, and on any array: raises `largest` to the largest x, and takes x ← e^(x - largest), or 0
  // below e^-40. Returns their sum.
  float (*exp_from_largest)(float* x, Index count, float& largest);
  Totals (*totals)(const double* x, Index count);
  double (*maximum)(const double* x, Index count);
  double (*sum_of_magnitudes)(const double* x, Index count);
  double (*sum_of_squares)(const double* x, Index count);
  void (*scale)(double* x, Index count, double factor);
  // Writes x·y but for runs of zeros, and returns how many that leaves. The padding of both must be zero.
  Index (*nonzero_products)(const double* x, const double* y, Index count, double* out);
  // Removes from each x its multiple of ulp(shifter) / 2. Returns the sum of what was removed, and the
  // largest that is left. Runs of zeros leave the array, and `count` follows.
  Totals (*extract)(double* x, Index& count, double shifter);

  // Σ x·row and the largest magnitude in each of kDotRows rows; no chain has over count additions.
  void (*dot_rows)(Format format, const std::byte* const* rows, const double* x, Index count, Totals* totals);
  // sums[r·stride + t] += Σ_k weights[r·kTileDepth + k] · x[k·tile_tokens + t], for k < depth.
  void (*gemm_tile)(const double* weights, const double* x, Index depth, double* sums, Index stride);
  Index tile_rows;
  Index tile_tokens;

  // These take one 16-bit format. The first is dot_rows in fp32, in chains of kChainLength terms that are
  // added in fp64. It writes Σ w² of each row too, unless `squares` is null.
  void (*dot_rows_fp32)(Format format, const std::byte* const* rows, const float* x, Index count,
                        double* sums, float* squares);
  DotTotals (*dot_fp64)(Format format, const std::byte* a, const std::byte* b, Index count);
  const digits::Routines* digits;  // null without a fast product of 16-bit integers

  void (*recurrence_step)(const RecurrenceStep& step);

  // No chain has over `count` additions. A sum that is not asked for is 0.
  Moments (*moments)(Format format, const std::byte* elements, Index count, bool with_sum);

  // These write their results, list those that they could not decide and return how many. The fp32 tiers
  // take and give one 16-bit format. The norm's needs a root between 2^-40 and 2^40, and the softmax's
  // returns -1 if the scores are too large for its bound. Its Σe^x is within a relative 6·2^-24.
  Index (*norm_fp32)(Format format, const NormGroup& group, const std::byte* x, std::byte* y,
                     std::int32_t* undecided);
  Index (*norm_fp64)(Format format, const NormGroup& group, const double* x, float* y,
                     std::int32_t* undecided);
  Index (*softmax_fp32)(Format format, const std::byte* x, Index count, float* scratch, std::byte* y,
                        std::int32_t* undecided, double& sum_of_powers);
};

inline constexpr double kExpError = 0x1p-50;

// Null if this CPU, or this build, lacks the instruction set.
const Simd* avx512_simd();
const Simd* avx2_simd();
const Simd* portable_simd();
const Simd* get_simd(Path path);

}  // namespace ulpgate::kernels
