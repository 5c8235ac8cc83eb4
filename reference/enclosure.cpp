#include "reference/enclosure.h"

namespace ulpgate::reference {

Enclosure::Enclosure(long precision) {
  mpfr_set_prec(low_.data(), precision);
  mpfr_set_prec(high_.data(), precision);
}

Enclosure::Enclosure(double exact, long precision) : Enclosure(precision) {
  set_high_from_low(mpfr_set_d(low_.data(), exact, MPFR_RNDD));
}

Enclosure::Enclosure(const Exact& exact, long precision) : Enclosure(precision) {
  set_high_from_low(mpfr_set(low_.data(), exact.backend().data(), MPFR_RNDD));
}

Enclosure Enclosure::pi(long precision) {
  Enclosure y(precision);
  y.set_high_from_low(mpfr_const_pi(y.low_.data(), MPFR_RNDD));
  return y;
}

void Enclosure::set_high_from_low(int inexact) {
  mpfr_set(high_.data(), low_.data(), MPFR_RNDN);
  if (inexact != 0) mpfr_nextabove(high_.data());
}

bool Enclosure::is_exact() const { return mpfr_lessgreater_p(low_.data(), high_.data()) == 0; }

std::optional<double> Enclosure::rounded(Format format) const {
  // The high end has the sign that rounding to nearest gives a zero: x - x is -0 only rounded down.
  if (is_exact()) return round_to(format, high_.data());
  const double low = round_to(format, low_.data(), +1);
  return is_same_value(low, round_to(format, high_.data(), -1)) ? std::optional(low) : std::nullopt;
}

Enclosure Enclosure::increasing(Function function) const {
  Enclosure y(precision());
  const int inexact = function(y.low_.data(), low_.data(), MPFR_RNDD);
  if (is_exact()) {
    y.set_high_from_low(inexact);
  } else {
    function(y.high_.data(), high_.data(), MPFR_RNDU);
  }
  return y;
}

Enclosure operator-(const Enclosure& x) {
  Enclosure y(x.precision());
  mpfr_neg(y.low_.data(), x.high_.data(), MPFR_RNDD);
  mpfr_neg(y.high_.data(), x.low_.data(), MPFR_RNDU);
  return y;
}

Enclosure operator+(const Enclosure& a, const Enclosure& b) {
  Enclosure y(a.precision());
  mpfr_add(y.low_.data(), a.low_.data(), b.low_.data(), MPFR_RNDD);
  mpfr_add(y.high_.data(), a.high_.data(), b.high_.data(), MPFR_RNDU);
  return y;
}

Enclosure operator*(const Enclosure& a, const Enclosure& b) {
  Enclosure y(a.precision());
  mpfr_mul(y.low_.data(), a.low_.data(), (mpfr_signbit(a.low_.data()) ? b.high_ : b.low_).data(), MPFR_RNDD);
  mpfr_mul(y.high_.data(), a.high_.data(), (mpfr_signbit(a.high_.data()) ? b.low_ : b.high_).data(),
           MPFR_RNDU);
  return y;
}

Enclosure operator/(const Enclosure& a, const Enclosure& b) {
  Enclosure y(a.precision());
  mpfr_div(y.low_.data(), a.low_.data(), (mpfr_signbit(a.low_.data()) ? b.low_ : b.high_).data(), MPFR_RNDD);
  mpfr_div(y.high_.data(), a.high_.data(), (mpfr_signbit(a.high_.data()) ? b.high_ : b.low_).data(),
           MPFR_RNDU);
  return y;
}

Enclosure erfc(const Enclosure& x) {
  Enclosure y(x.precision());
  mpfr_erfc(y.low_.data(), x.high_.data(), MPFR_RNDD);
  mpfr_erfc(y.high_.data(), x.low_.data(), MPFR_RNDU);
  return y;
}

Enclosure pow(const Enclosure& base, const Enclosure& exponent) {
  Enclosure y(base.precision());
  y.set_high_from_low(mpfr_pow(y.low_.data(), base.low_.data(), exponent.low_.data(), MPFR_RNDD));
  return y;
}

}  // namespace ulpgate::reference
