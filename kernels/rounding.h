#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "ulpgate/format.h"

// The kernels' scalar rounding. The reference has its own, by another method.
namespace ulpgate::kernels {

// The largest relative error of one rounding.
inline constexpr double kUnit32 = 0x1p-24;
inline constexpr double kUnit64 = 0x1p-53;

// To nearest even. Adding a power of two whose ULP as a double is the format's step at x makes the
// hardware drop the right bits.
inline double round_nearest(const ValueSet& target, double x) {
  const int exponent = static_cast<int>(std::bit_cast<std::uint64_t>(x) >> 52 & 2047) - 1023;
  const double shifter =
      power_of_two(std::clamp(exponent, target.min_exponent, target.max_exponent) + 53 - target.precision);
  const double magnitude = (std::abs(x) + shifter) - shifter;
  return std::copysign(magnitude > target.max_finite ? target.overflow : magnitude, x);
}

inline double round_nearest(Format format, double x) { return round_nearest(get_value_set(format), x); }

// What every number within `radius` of a finite `center` rounds to, if they agree. The radius must
// have kUnit64·|center| to spare, for the rounding of the two ends.
inline std::optional<double> try_round_interval(Format format, double center, double radius) {
  const double low = round_nearest(format, center - radius);
  const double high = round_nearest(format, -(-center - radius));  // keeps the sign of an exact zero
  return !std::isnan(low) && is_same_value(low, high) ? std::optional(low) : std::nullopt;
}

// Knuth's TwoSum: a + b = sum + error exactly, in six operations, unless the sum overflows.
struct TwoSum {
  double sum;
  double error;

  TwoSum(double a, double b) : sum(a + b) {
    const double from_b = sum - a;
    error = (a - (sum - from_b)) + (b - from_b);
  }

  // Rounded to odd: an inexact result has its last bit set, so it is no tie of a shorter format, and
  // rounding it again gives what rounding the exact value would (Boldo and Melquiond, 2008).
  [[nodiscard]] double to_odd() const {
    if (error == 0 || !std::isfinite(sum) || (std::bit_cast<std::uint64_t>(sum) & 1) != 0) return sum;
    return std::nextafter(sum, std::copysign(kInfinity, error));
  }
};

}  // namespace ulpgate::kernels
