#include "reference/exact.h"

#include <algorithm>
#include <cmath>

namespace ulpgate::reference {

double round_to(const ValueSet& target, mpfr_srcptr x, int nudge) {
  if (mpfr_zero_p(x) && nudge != 0) return std::copysign(0.0, nudge);
  if (mpfr_inf_p(x)) return std::copysign(target.overflow, mpfr_sgn(x));
  if (!mpfr_regular_p(x)) return mpfr_get_d(x, MPFR_RNDN);

  // |x| = (leading + less than 2^-53) · 2^exponent, with leading in [1/2, 1).
  const int sign = mpfr_sgn(x);
  long exponent = 0;
  const double leading = std::abs(mpfr_get_d_2exp(&exponent, x, MPFR_RNDZ));
  if (exponent > target.max_exponent + 1) return std::copysign(target.overflow, sign);
  if (exponent < target.min_exponent - target.precision) return std::copysign(0.0, sign);

  // Count in steps of the format at this size.
  const int step = std::max(static_cast<int>(exponent) - 1, target.min_exponent) - (target.precision - 1);
  const double steps = leading * power_of_two(static_cast<int>(exponent) - step);
  auto step_count = static_cast<std::int64_t>(steps);
  const double rest = steps - static_cast<double>(step_count);
  if (rest == 0.5) {
    const int outward = mpfr_min_prec(x) > 53 ? 1 : nudge * sign;
    step_count += outward > 0 || (outward == 0 && step_count % 2 == 1) ? 1 : 0;
  } else if (rest > 0.5) {
    ++step_count;
  }
  const double magnitude = static_cast<double>(step_count) * power_of_two(step);
  return std::copysign(magnitude > target.max_finite ? target.overflow : magnitude, sign);
}

}  // namespace ulpgate::reference
