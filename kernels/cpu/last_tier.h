#pragma once

#include <boost/multiprecision/gmp.hpp>
#include <span>

#include "core/operators.h"

// For the few results that fp64 leaves undecided. These use GMP and MPFR, but not as the reference
// does: roots are decided on integers, and functions by an error bound around one evaluation.
namespace ulpgate::kernels {

// Each is rounded correctly to `format`.
double function_by_mpfr(Scalar op, Format format, double a, double b);
double length_exactly(Format format, std::span<const double> x);

// The moments of one group of a norm, whose numbers must be finite.
class ExactNorm {
 public:
  ExactNorm(std::span<const double> x, double epsilon, bool centered);
  // An uncentered norm has the bias -0, which changes nothing.
  [[nodiscard]] double result(Format format, double x, double gain, double bias) const;

 private:
  Index count_;
  boost::multiprecision::mpz_int sum_;
  boost::multiprecision::mpz_int radicand_;
};

// Writes out[i], rounded to fp32, for each listed i. -inf is a mask, and the rest of x is finite.
void softmax_by_mpfr(std::span<const double> x, std::span<const std::int32_t> selected, float* out);

std::unique_ptr<LossSum> loss_by_mpfr(long precision);

}  // namespace ulpgate::kernels
