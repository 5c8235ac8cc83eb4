#pragma once

#include <algorithm>
#include <cmath>

#include "conformance/interpreters/intervals.h"
#include "kernels/rounding.h"

// Single intervals. Their ends are doubles, whose own rounding is far below every allowance.
namespace ulpgate::judge {

inline constexpr double kUnit = 0x1p-24;      // u
inline constexpr double kFlushed = 0x1p-126;  // what hardware that flushes fp32 subnormals loses
inline constexpr double kMaxFp32 = get_max_finite(Format::fp32);

inline double get_midpoint(Interval x) { return x.low == x.high ? x.low : x.low / 2 + x.high / 2; }
inline double get_half_width(Interval x) { return x.low == x.high ? 0 : x.high / 2 - x.low / 2; }
inline double get_magnitude(Interval x) { return std::max(std::abs(x.low), std::abs(x.high)); }
inline Interval hull(Interval a, Interval b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }
inline Interval widen_interval(Interval x, double by) {
  return std::isfinite(by) ? Interval{x.low - by, x.high + by} : x;
}

// center ± radius. `partial_sum_bound` bounds the partial results on the way, which fp32 must hold.
inline Interval make_interval(double center, double radius, double partial_sum_bound) {
  if (!std::isfinite(center)) return Interval::not_finite();
  return partial_sum_bound < kMaxFp32 && std::isfinite(radius) ? Interval{center - radius, center + radius}
                                                               : Interval::anything();
}

// What the interval's numbers round to. A 16-bit result may pass through fp32 on its way.
Interval round_interval(Interval x, Format format, BoundOptions options);

// Before rounding, with the error that fp32 hardware and maths libraries are allowed.
Interval enclose(Scalar op, Interval a, Interval b, Allowance allowance = Allowance::none);

}  // namespace ulpgate::judge
