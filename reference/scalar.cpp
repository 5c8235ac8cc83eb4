#include "reference/scalar.h"

#include <cmath>

#include "reference/enclosure.h"

namespace ulpgate::reference {
namespace {

Enclosure enclose(Scalar op, double a, double b, long precision) {
  const auto number = [&](double exact) { return Enclosure(exact, precision); };
  const Enclosure x = number(a);
  switch (op) {
    case Scalar::exp: return exp(x);
    case Scalar::sigmoid: return number(1) / (number(1) + exp(-x));
    case Scalar::silu: return x / (number(1) + exp(-x));
    case Scalar::gelu: return x * erfc(-x / sqrt(number(2))) / number(2);
    case Scalar::gelu_tanh: {
      // (1 + tanh(y)) / 2 = sigmoid(2y).
      const Enclosure cubic = number(1) + number(44715) * number(a * a) / number(1e6);
      return x / (number(1) + exp(-x * (sqrt(number(8) / Enclosure::pi(precision)) * cubic)));
    }
    case Scalar::tanh: return tanh(x);
    case Scalar::cos: return cos(x);
    case Scalar::sin: return sin(x);
    case Scalar::log: return log(x);
    case Scalar::log1p: return log1p(x);
    case Scalar::expm1: return expm1(x);
    case Scalar::sqrt: return sqrt(x);
    case Scalar::rsqrt: return rsqrt(x);
    case Scalar::erf: return erf(x);
    case Scalar::pow: return pow(x, number(b));
    case Scalar::floor:
    case Scalar::rint:
    case Scalar::binade:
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

double maximum(double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return kNaN;
  return a > b || (a == b && std::signbit(b)) ? a : b;
}

}  // namespace

double evaluate(Scalar op, Format format, double a, double b) {
  switch (op) {
    case Scalar::cast: return round_to(format, ExactPair(a));
    case Scalar::negate: return round_to(format, ExactPair(-a));
    case Scalar::square: return round_to(format, ExactPair(a) * ExactPair(a));
    case Scalar::add: return round_to(format, ExactPair(a) + ExactPair(b));
    case Scalar::subtract: return round_to(format, ExactPair(a) - ExactPair(b));
    case Scalar::multiply: return round_to(format, ExactPair(a) * ExactPair(b));
    case Scalar::divide: return round_to(format, ExactPair(a) / ExactPair(b));
    case Scalar::max: return round_to(format, ExactPair(maximum(a, b)));
    case Scalar::floor: return round_to(format, ExactPair(std::floor(a)));
    case Scalar::rint:
      return round_to(format, ExactPair(std::isfinite(a) ? std::copysign(a - std::remainder(a, 1), a) : a));
    case Scalar::binade:
      return round_to(format,
                      ExactPair(a == 0 || !std::isfinite(a) ? std::abs(a) : std::ldexp(1, std::ilogb(a))));
    case Scalar::log:
    case Scalar::log1p:
    case Scalar::expm1:
    case Scalar::sqrt:
    case Scalar::rsqrt:
    case Scalar::erf:
    case Scalar::exp:
    case Scalar::sigmoid:
    case Scalar::silu:
    case Scalar::gelu:
    case Scalar::gelu_tanh:
    case Scalar::tanh:
    case Scalar::cos:
    case Scalar::sin:
    case Scalar::pow: return decide(format, [&](long precision) { return enclose(op, a, b, precision); });
  }
  std::unreachable();
}

}  // namespace ulpgate::reference
