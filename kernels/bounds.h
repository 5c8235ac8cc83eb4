#pragma once

#include "kernels/rounding.h"
#include "ulpgate/base.h"

// The error bounds of the fp64 tiers, on the CPU or the GPU. Each holds for sums in any order.
namespace ulpgate::kernels {

// Products in fp32, which are exact unless they overflow or underflow, added in fp64.
struct DotTotals {
  double sum;
  float magnitude;  // Σ|term|, with up to one rounding for each term
};

inline constexpr Index kMax16BitDepth = 1
                                        << 16;  // the margins of the 16-bit tiers' bounds are sized for this

// No term passes through more than `depth` additions, and a product that underflows loses at most 2^-150. The
// 1% covers the rounding of Σ|x·w|; the 4, the ends of the interval.
inline std::optional<double> try_round_dot(Format format, const DotTotals& totals, Index depth) {
  if (!std::isfinite(totals.magnitude)) return std::nullopt;
  return try_round_interval(format, totals.sum,
                            static_cast<double>(depth + 4) * (1.01 * kUnit64 * totals.magnitude + 0x1p-150));
}

// The squares are exact and none is negative, so the sum of `count` is within a relative count·2^-53.
inline std::optional<double> try_round_length(Format format, double sum_of_squares, Index count) {
  const double root = std::sqrt(sum_of_squares);
  if (!std::isfinite(root)) return kNaN;
  return try_round_interval(format, root, static_cast<double>(count + 4) * kUnit64 * root);
}

struct Moments {
  double sum;  // 0 for a norm that is not centered
  double squares;
};

// z = (x - mean)·root lies within |z|·relative + absolute.
struct Scaling {
  double mean;
  double root;  // 1 / sqrt(variance + epsilon)
  double relative;
  double absolute;

  // The bound is of first order, so it needs a small error.
  [[nodiscard]] bool is_accurate() const { return relative < 0x1p-20; }
};

// With γ = (n + 8)·2^-53, the mean square Q is within γ·Q, and the mean m within γ·sqrt(Q). So
// V = Q - m² + ε is within 3γ·Q + γ·V, and 1/sqrt(V) within a relative 1.5γ·Q/V + γ/2. Doubling covers
// the roundings after that. If V is not positive, `relative` is not finite.
inline Scaling compute_scaling(const Moments& moments, Index count, double epsilon, bool is_centered) {
  const auto n = static_cast<double>(count);
  const double gamma = (n + 8) * kUnit64;
  const double mean = moments.sum / n;
  const double mean_square = moments.squares / n;
  const double root = 1 / std::sqrt(mean_square - mean * mean + epsilon);
  return {mean, root, gamma * (3 * mean_square * root * root + 2),
          is_centered ? 2 * gamma * std::sqrt(mean_square) * root : 0};
}

// An uncentered norm has the bias -0, which changes nothing.
inline std::optional<double> try_round_normalized(Format format, const Scaling& scaling, double x,
                                                  double gain, double bias) {
  const double z = (x - scaling.mean) * scaling.root;
  const double radius =
      std::abs(gain) * (std::abs(z) * scaling.relative + scaling.absolute) + 4 * kUnit64 * std::abs(bias);
  return try_round_interval(format, z * gain + bias, radius);
}

// The relative error of Σ e^(x - top), and of each term above e^-128, where the exponential has the relative
// error `exp_error` and a term passes through `addition_count` additions. Such a term's argument is rounded
// by at most 64·2^-53; the smaller terms are 0 as probabilities, and all of them under 2^-160 of the sum.
inline double bound_exponential_sum(double exp_error, Index addition_count) {
  return exp_error + static_cast<double>(66 + addition_count) * kUnit64;
}

// Of a term times the reciprocal of that sum, with the ends of its interval.
inline double bound_probability(double sum_error) { return 2 * sum_error + 4 * kUnit64; }

// A probability is rounded to fp32 first. `error` is relative.
inline std::optional<double> try_round_probability(Format format, double p, double error) {
  const double low = round_nearest(format, round_nearest(Format::fp32, p - p * error));
  return low == round_nearest(format, round_nearest(Format::fp32, p + p * error)) ? std::optional(low)
                                                                                  : std::nullopt;
}

}  // namespace ulpgate::kernels
