#include "conformance/interpreters/interval_arithmetic.h"

#include <cmath>

#include "conformance/interpreters/plain_operators.h"

namespace ulpgate::judge {
namespace {

constexpr double kDivideError = 4 * kUnit;   // a reciprocal and a product
constexpr double kLibraryError = 8 * kUnit;  // 4 ULP
constexpr double kSiluLowestAt = -1.2784645427610738;
constexpr double kGeluTanhLowestAt = -0.7524614220710163;
constexpr double kGeluLowestAt = -0.7517915246935645;

// The operation at the corners, which is its range wherever it is monotone in each operand.
Interval evaluate_corners(Scalar op, Interval a, Interval b) {
  const auto at = [op](double x, double y) {
    const double result = plain::evaluate_naive(op, x, y);
    return Interval{result, result};
  };
  Interval range = at(a.low, b.low);
  if (a.low == a.high && b.low == b.high) return range;
  range = hull(range, at(a.high, b.high));
  return is_binary(op) ? hull(range, hull(at(a.low, b.high), at(a.high, b.low))) : range;
}

Interval include_turning_point(Interval range, Scalar op, Interval x, double turning_point) {
  return x.contains(turning_point) ? hull(range, evaluate_corners(op, {turning_point, turning_point}, {0, 0}))
                                   : range;
}

Interval widen_relatively(Interval x, double error, double floor = kFlushed) {
  return {std::isinf(x.low) ? x.low : x.low - std::abs(x.low) * error - floor,
          std::isinf(x.high) ? x.high : x.high + std::abs(x.high) * error + floor};
}

// exp(x) is often 2^(x·log2 e), whose product is rounded. Below -87, e^-x overflows and the result is 0.
Interval widen_logistic(Interval range, Interval x) {
  const Interval result = widen_relatively(range, kLibraryError + 2 * kUnit * std::clamp(-x.low, 0.0, 200.0));
  return x.low < -87 ? hull(result, {0, 0}) : result;
}

// x times a gate with an absolute error. Far below zero the gate must be 0, or the product would diverge.
double get_gate_error(Interval x) { return kLibraryError * std::max(x.high, std::min(-x.low, 32.0)); }

bool is_power_of_two(Interval x) {
  int exponent = 0;
  return x.low == x.high && std::abs(std::frexp(x.low, &exponent)) == 0.5;
}

}  // namespace

Interval round_interval(Interval x, Format format, BoundOptions options) {
  using kernels::round_nearest;
  if (std::isnan(x.low) || std::isnan(x.high)) return Interval::not_finite();
  Interval result{round_nearest(Format::fp32, x.low), round_nearest(Format::fp32, x.high)};
  const Interval in_fp32 = result;
  if (format != Format::fp32) {
    const auto narrow_ends = [&](Interval ends) {
      if (options.narrowing == Narrowing::nearest)
        return Interval{round_nearest(format, ends.low), round_nearest(format, ends.high)};
      return Interval{narrow(options.narrowing, format, ends.low),
                      narrow(options.narrowing, format, ends.high)};
    };
    result = hull(narrow_ends(x), narrow_ends(in_fp32));
  }
  if (options.allowance == Allowance::flushed_steps && x.low < kFlushed && x.high > -kFlushed)
    result = hull(result, {0, 0});
  return options.wider ? hull(result, hull(x, in_fp32)) : result;
}

Interval enclose(Scalar op, Interval a, Interval b, Allowance allowance) {
  if (allowance == Allowance::absolute_function_error) {
    const Interval range = enclose(op, a, b);
    if (op == Scalar::sigmoid || op == Scalar::tanh) return widen_interval(range, kLibraryError);
    const bool is_gated = op == Scalar::silu || op == Scalar::gelu || op == Scalar::gelu_tanh;
    return is_gated ? widen_interval(range, get_gate_error(a)) : range;
  }
  if (op == Scalar::cast) return a;
  // An operand that may be infinite, or may not, leaves nothing to say.
  const auto is_open = [](Interval x) { return x.low != x.high && !std::isfinite(x.high - x.low); };
  // But 1 + e^x and its reciprocal are monotone up to infinity.
  const bool is_monotone =
      (op == Scalar::add || op == Scalar::divide) && std::isfinite(a.low + a.high) && b.low > 0;
  if ((is_open(a) || is_open(b)) && !is_monotone) {
    const bool is_nan = op != Scalar::max && (std::isnan(a.low) || std::isnan(b.low));
    return is_nan && !is_transcendental(op) && op != Scalar::divide ? Interval::not_finite()
                                                                    : Interval::anything();
  }
  const Interval range = evaluate_corners(op, a, b);
  switch (op) {
    case Scalar::square: return include_turning_point(range, op, a, 0);
    case Scalar::divide:
      if (b.low != b.high && b.contains(0)) return Interval::anything();
      return is_power_of_two(b) ? range : widen_relatively(range, kDivideError);
    case Scalar::exp:
      return widen_relatively(range, kLibraryError + 2 * kUnit * std::min(200.0, get_magnitude(a)));
    case Scalar::sigmoid: return widen_logistic(range, a);
    case Scalar::silu:
      return a.low == -kInfinity ? Interval::anything()
                                 : widen_logistic(include_turning_point(range, op, a, kSiluLowestAt), a);
    case Scalar::gelu:
    case Scalar::gelu_tanh:
      // As x·(1 + erf)/2, its error is absolute in the tail; and x·2 overflows before the halving.
      if (a.low == -kInfinity || a.high >= 0x1p127) return Interval::anything();
      return widen_interval(
          include_turning_point(range, op, a, op == Scalar::gelu ? kGeluLowestAt : kGeluTanhLowestAt),
          get_gate_error(a) + 2 * kFlushed);
    case Scalar::cos:
    case Scalar::sin:
      return widen_relatively(widen_interval(range, std::min(2.0, get_half_width(a) * get_half_width(a))),
                              kLibraryError);
    case Scalar::binade: return a.contains(0) ? hull(range, {0, 0}) : range;
    case Scalar::log:
    case Scalar::log1p:
    case Scalar::expm1:
    case Scalar::sqrt:
    case Scalar::rsqrt:
    case Scalar::erf:
    case Scalar::tanh:
    case Scalar::pow: return widen_relatively(range, kLibraryError);
    case Scalar::cast:
    case Scalar::negate:
    case Scalar::add:
    case Scalar::subtract:
    case Scalar::multiply:
    case Scalar::floor:
    case Scalar::rint:
    case Scalar::max: break;
  }
  return range;
}

}  // namespace ulpgate::judge
