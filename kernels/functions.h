#pragma once

#include <cmath>
#include <numbers>

#include "kernels/rounding.h"

// One elementwise step in fp64, on the CPU or the GPU. The operands are fp32 numbers at most.
namespace ulpgate::kernels {

// The maths library's functions are taken to be this accurate, a thousand times worse than any
// claims. gelu needs 2^-44, since erfc magnifies its argument's rounding by x², and
// gelu_tanh 2^-43, since exp magnifies eight roundings by under 2^7 wherever the result is not 0.
inline constexpr double kLibraryError = 0x1p-40;

inline double evaluate_with_libm(Scalar op, double a, double b) {
  switch (op) {
    case Scalar::exp: return std::exp(a);
    case Scalar::sigmoid: return 1 / (1 + std::exp(-a));
    case Scalar::silu: return a / (1 + std::exp(-a));
    case Scalar::gelu: return a * std::erfc(-a / std::numbers::sqrt2) / 2;
    case Scalar::gelu_tanh:
      return a / (1 + std::exp(-a * std::sqrt(8 / std::numbers::pi) * (1 + 0.044715 * a * a)));
    case Scalar::tanh: return std::tanh(a);
    case Scalar::cos: return std::cos(a);
    case Scalar::sin: return std::sin(a);
    case Scalar::log: return std::log(a);
    case Scalar::log1p: return std::log1p(a);
    case Scalar::expm1: return std::expm1(a);
    case Scalar::sqrt: return std::sqrt(a);
    case Scalar::erf: return std::erf(a);
    case Scalar::floor: return std::floor(a);
    case Scalar::rsqrt: return 1 / std::sqrt(std::abs(a) > 0 ? a : std::abs(a));
    case Scalar::rint: return std::nearbyint(a);
    case Scalar::binade: return std::exp2(std::logb(a));
    case Scalar::pow: return std::pow(a, b);
    case Scalar::cast:
    case Scalar::negate:
    case Scalar::square:
    case Scalar::add:
    case Scalar::subtract:
    case Scalar::multiply:
    case Scalar::divide:
    case Scalar::max: break;
  }
  std::unreachable();
}

// A step that is not transcendental, rounded once. Products are exact in fp64, and a quotient that is no tie
// misses one by 2^-49 or more.
inline double round_arithmetic(Scalar op, Format format, double a, double b) {
  double value = a;
  if (op == Scalar::add || op == Scalar::subtract) value = TwoSum(a, op == Scalar::add ? b : -b).to_odd();
  if (op == Scalar::multiply || op == Scalar::square) value = a * b;
  if (op == Scalar::divide) value = a / b;
  if (op == Scalar::negate) value = -a;
  if (op == Scalar::max && (b > a || std::isnan(b) || (b == a && std::signbit(a)))) value = b;
  return round_nearest(format, value);
}

}  // namespace ulpgate::kernels
