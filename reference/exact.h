#pragma once

#include <boost/multiprecision/mpfr.hpp>

#include "ulpgate/format.h"

// Numbers so long that arithmetic on them loses nothing, and the one place where the reference rounds.
namespace ulpgate::reference {

template <unsigned kDigits>
using Fixed = boost::multiprecision::number<
    boost::multiprecision::mpfr_float_backend<kDigits, boost::multiprecision::allocate_stack>,
    boost::multiprecision::et_off>;

// fp32 numbers lie between 2^-149 and 2^128, so the sum of two has at most 278 bits. This has 300.
// A quotient is rounded, but so far out that it cannot land on a tie of a 24-bit format.
using ExactPair = Fixed<90>;
// Their products lie between 2^-298 and 2^256. With 665 bits, sums of 2^100 of them are exact.
using Exact = Fixed<200>;

// x, to nearest with ties to even. With `nudge` +1 or -1, a number just above or just below x.
double round_to(const ValueSet& target, mpfr_srcptr x, int nudge = 0);

inline double round_to(Format format, mpfr_srcptr x, int nudge = 0) {
  return round_to(get_value_set(format), x, nudge);
}

template <unsigned kDigits>
double round_to(Format format, const Fixed<kDigits>& x) {
  return round_to(format, x.backend().data());
}

}  // namespace ulpgate::reference
