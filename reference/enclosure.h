#pragma once

#include <optional>

#include "reference/exact.h"

namespace ulpgate::reference {

// A real number, known to some precision. Either the two ends are equal and are the number itself,
// or it lies strictly between them: each operation is strictly monotone and rounds outward.
//
// Strictness is what makes every rounding decidable. A result that is a tie or a zero is a dyadic
// number, which the operations reach exactly once the precision holds it. A result that misses a tie
// by less than any precision resolves, such as a tie plus e^(-10^30), has that tie as an open end.
class Enclosure {
 public:
  Enclosure(double exact, long precision);
  Enclosure(const Exact& exact, long precision);

  static Enclosure pi(long precision);

  // Empty if the ends round apart.
  [[nodiscard]] std::optional<double> rounded(Format format) const;

  friend Enclosure operator-(const Enclosure& x);
  friend Enclosure operator+(const Enclosure& a, const Enclosure& b);
  friend Enclosure operator-(const Enclosure& a, const Enclosure& b) { return a + -b; }
  // In both, b must not be negative.
  friend Enclosure operator*(const Enclosure& a, const Enclosure& b);
  friend Enclosure operator/(const Enclosure& a, const Enclosure& b);

  friend Enclosure exp(const Enclosure& x) { return x.increasing(mpfr_exp); }
  friend Enclosure log(const Enclosure& x) { return x.increasing(mpfr_log); }
  friend Enclosure sqrt(const Enclosure& x) { return x.increasing(mpfr_sqrt); }
  friend Enclosure tanh(const Enclosure& x) { return x.increasing(mpfr_tanh); }
  friend Enclosure erfc(const Enclosure& x);
  friend Enclosure log1p(const Enclosure& x) { return x.increasing(mpfr_log1p); }
  friend Enclosure expm1(const Enclosure& x) { return x.increasing(mpfr_expm1); }
  friend Enclosure erf(const Enclosure& x) { return x.increasing(mpfr_erf); }
  // These four take exact arguments only.
  friend Enclosure rsqrt(const Enclosure& x) { return x.increasing(mpfr_rec_sqrt); }
  friend Enclosure cos(const Enclosure& x) { return x.increasing(mpfr_cos); }
  friend Enclosure sin(const Enclosure& x) { return x.increasing(mpfr_sin); }
  friend Enclosure pow(const Enclosure& base, const Enclosure& exponent);

 private:
  // Boost's operators on variable-precision numbers set a process-wide default, so the ends are
  // held by its backend and computed by MPFR's directed calls.
  using End = boost::multiprecision::mpfr_float_backend<0>;
  using Function = int (*)(mpfr_ptr, mpfr_srcptr, mpfr_rnd_t);

  explicit Enclosure(long precision);
  [[nodiscard]] long precision() const { return mpfr_get_prec(low_.data()); }
  [[nodiscard]] bool is_exact() const;
  [[nodiscard]] Enclosure increasing(Function function) const;
  // Given the low end rounded down, and MPFR's word on whether that was exact.
  void set_high_from_low(int inexact);

  End low_;
  End high_;
};

inline constexpr long kFirstPrecision = 53;

// Ziv's strategy: evaluates `enclose(precision)` at rising precision until its rounding is decided.
template <typename Enclose>
double decide(Format format, const Enclose& enclose, long precision = kFirstPrecision) {
  for (;; precision *= 2) {
    if (const std::optional<double> result = enclose(precision).rounded(format)) return *result;
  }
}

}  // namespace ulpgate::reference
