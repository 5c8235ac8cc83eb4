#include "kernels/cpu/last_tier.h"

#include <boost/multiprecision/mpfr.hpp>
#include <cmath>
#include <map>
#include <vector>

#include "core/float_environment.h"
#include "kernels/rounding.h"

namespace ulpgate::kernels {
namespace {

using Integer = boost::multiprecision::mpz_int;

constexpr long kFirstPrecision = 120;
constexpr int kScale = 149;  // every fp32 times 2^149 is an integer

// One MPFR number of a chosen precision, for MPFR's own calls.
class Float {
 public:
  explicit Float(long precision, double value = 0) {
    mpfr_set_prec(number_.data(), precision);
    mpfr_set_d(number_.data(), value, MPFR_RNDN);
  }
  mpfr_ptr operator*() { return number_.data(); }

 private:
  boost::multiprecision::mpfr_float_backend<0> number_;
};

// Rounds to odd, given the value truncated to a double, and whether that dropped anything.
double round_to_odd(double truncated, bool inexact) {
  return std::bit_cast<double>(std::bit_cast<std::uint64_t>(truncated) | (inexact ? 1 : 0));
}

double rounded(Format format, mpfr_ptr x, bool inexact = false) {
  const double truncated = mpfr_get_d(x, MPFR_RNDZ);
  return round_nearest(format, std::isfinite(truncated)
                                   ? round_to_odd(truncated, inexact || mpfr_cmp_d(x, truncated) != 0)
                                   : truncated);
}

// The rounding of a number that lies within 2^lost_bits ULP of x, if that is decided.
std::optional<double> try_round_near(Format format, mpfr_ptr x, long lost_bits) {
  if (!mpfr_regular_p(x)) return rounded(format, x);
  const long precision = mpfr_get_prec(x);
  Float error(precision);
  Float end(precision);
  mpfr_mul_2si(*error, x, lost_bits + 1 - precision, MPFR_RNDN);
  mpfr_sub(*end, x, *error, MPFR_RNDZ);
  const double inner = rounded(format, *end);
  mpfr_add(*end, x, *error, MPFR_RNDA);
  return is_same_value(inner, rounded(format, *end)) ? std::optional(inner) : std::nullopt;
}

Integer scaled_integer(double x, int scale = kScale) { return Integer(std::ldexp(x, scale)); }

// numerator / sqrt(radicand) + offset, where the numerator and the offset count units of 2^-149.
// With two more bits, floor(sqrt(numerator² / radicand)) and whether it is exact decide every rounding.
double quotient_by_root(Format format, const Integer& numerator, const Integer& radicand,
                        const Integer& offset) {
  const Integer square = numerator * numerator << 4;
  Integer value = sqrt(Integer(square / radicand));
  const bool inexact = value * value * radicand != square;
  value = (2 * value + (inexact ? 1 : 0)) * numerator.sign() + 8 * offset;
  Float result(64);
  const bool dropped = mpfr_set_z_2exp(*result, value.backend().data(), -kScale - 3, MPFR_RNDZ) != 0;
  return rounded(format, *result, dropped);
}

// Σ e^(x - top) over all of the row but the first entry equal to top, within (n + 2) ULP or so.
// The differences are exact: two fp32 numbers span at most 278 bits.
void sum_below_top(mpfr_ptr sum, std::span<const double> x, double top) {
  Float difference(280);
  Float power(mpfr_get_prec(sum));
  const double* skipped = &*std::find(x.begin(), x.end(), top);
  for (const double& value : x) {
    if (&value == skipped) continue;
    mpfr_set_d(*difference, value, MPFR_RNDN);
    mpfr_sub_d(*difference, *difference, top, MPFR_RNDN);
    mpfr_exp(*power, *difference, MPFR_RNDN);
    mpfr_add(sum, sum, *power, MPFR_RNDN);
  }
}

// sqrt(8/π) · (1 + 0.044715·x²), so that gelu_tanh(x) = x · sigmoid(x · factor).
Float compute_gelu_tanh_factor(double x, long precision) {
  Float factor(precision, x * x);
  Float root(precision);
  mpfr_mul_ui(*factor, *factor, 44715, MPFR_RNDN);
  mpfr_div_ui(*factor, *factor, 1'000'000, MPFR_RNDN);
  mpfr_add_ui(*factor, *factor, 1, MPFR_RNDN);
  mpfr_const_pi(*root, MPFR_RNDN);
  mpfr_ui_div(*root, 8, *root, MPFR_RNDN);
  mpfr_sqrt(*root, *root, MPFR_RNDN);
  mpfr_mul(*factor, *factor, *root, MPFR_RNDN);
  return factor;
}

// A row's loss is (top - target) + ln(1 + Σ of the other e^(x - top)). The first parts add up exactly.
// The second are positive, so they add up with a small relative error, however tiny they are.
class MpfrLoss final : public LossSum {
 public:
  explicit MpfrLoss(long precision) : precision_(precision), logarithms_(precision) {}

  void add(const Matrix& logits, std::span<const Index> targets) override {
    const DefaultFloatEnvironment environment;
    rows_ += logits.rows();
    has_rivals_ = logits.cols() > 1;
    for (Index t = 0; t < logits.rows(); ++t) {
      const std::vector<double> row = logits.slice_rows({t, t + 1}).to_host().values(0);
      all_finite_ =
          all_finite_ && std::all_of(row.begin(), row.end(), [](double x) { return std::isfinite(x); });
      if (!all_finite_) return;
      const double top = *std::max_element(row.begin(), row.end());
      gaps_ += scaled_integer(top) - scaled_integer(row[targets[t]]);
      Float sum(precision_);
      sum_below_top(*sum, row, top);
      mpfr_log1p(*sum, *sum, MPFR_RNDN);
      mpfr_add(*logarithms_, *logarithms_, *sum, MPFR_RNDN);
    }
  }

  std::optional<Matrix> mean() override {
    const DefaultFloatEnvironment environment;
    if (!all_finite_ || rows_ == 0) return Matrix::scalar(Format::fp32, kNaN);
    // In units of 2^-150, a tie times the number of rows is an integer. So the floor of the
    // logarithms' sum is enough, and that sum is no integer unless it is zero (Lindemann).
    constexpr long kLostBits = 28;  // of up to 2^24 columns and 2^24 rows
    std::array<double, 2> ends{};
    for (const int side : {0, 1}) {
      Float end(precision_);
      mpfr_mul_2si(*end, *logarithms_, kLostBits - precision_, MPFR_RNDN);
      (side == 0 ? mpfr_sub : mpfr_add)(*end, *logarithms_, *end, MPFR_RNDN);
      mpfr_mul_2si(*end, *end, kScale + 1, MPFR_RNDN);
      Integer units;
      mpfr_get_z(units.backend().data(), *end, MPFR_RNDD);
      const Integer quarters = 4 * gaps_ + 2 * units + (has_rivals_ ? 1 : 0);
      ends[side] = quotient_by_root(Format::fp32, quarters, Integer(4 * rows_) * (4 * rows_), 0);
    }
    return ends[0] == ends[1] ? std::optional(Matrix::scalar(Format::fp32, ends[0])) : std::nullopt;
  }

 private:
  long precision_;
  Float logarithms_;
  Integer gaps_ = 0;
  Index rows_ = 0;
  bool has_rivals_ = false;
  bool all_finite_ = true;
};

}  // namespace

double function_by_mpfr(Scalar op, Format format, double a, double b) {
  Float x(53, a);
  // These are exact in fp64.
  if (op == Scalar::floor || op == Scalar::rint)
    return round_nearest(format, op == Scalar::floor ? std::floor(a) : std::nearbyint(a));
  if (op == Scalar::binade) return round_nearest(format, std::exp2(std::logb(a)));
  static const std::map<Scalar, int (*)(mpfr_ptr, mpfr_srcptr, mpfr_rnd_t)> direct = {
      {Scalar::exp, mpfr_exp},     {Scalar::tanh, mpfr_tanh}, {Scalar::cos, mpfr_cos},
      {Scalar::sin, mpfr_sin},     {Scalar::log, mpfr_log},   {Scalar::log1p, mpfr_log1p},
      {Scalar::expm1, mpfr_expm1}, {Scalar::sqrt, mpfr_sqrt}, {Scalar::rsqrt, mpfr_rec_sqrt},
      {Scalar::erf, mpfr_erf}};
  if (op == Scalar::pow || direct.contains(op)) {
    Float y(53);
    const int inexact =
        op == Scalar::pow ? mpfr_pow(*y, *x, *Float(53, b), MPFR_RNDZ) : direct.at(op)(*y, *x, MPFR_RNDZ);
    return rounded(format, *y, inexact != 0);
  }
  // Far out, silu and gelu are x less something that no precision shows.
  if (op != Scalar::sigmoid && a > (op == Scalar::gelu_tanh ? 10 : 100))
    return round_nearest(format, std::nextafter(a, 0.0));
  // These are transcendental, except at 0, so the loop ends. A few roundings lose 3 bits, and erfc
  // magnifies its argument's error by x², which is under 2^8 wherever the result is not 0. In
  // gelu_tanh, exp magnifies nine roundings by under 2^7.
  for (long precision = kFirstPrecision;; precision *= 2) {
    Float y(precision, -a);
    if (op == Scalar::gelu) {
      Float root(precision);
      mpfr_sqrt_ui(*root, 2, MPFR_RNDN);
      mpfr_div(*y, *y, *root, MPFR_RNDN);
      mpfr_erfc(*y, *y, MPFR_RNDN);
      mpfr_mul_d(*y, *y, a / 2, MPFR_RNDN);
    } else {
      if (op == Scalar::gelu_tanh) mpfr_mul(*y, *y, *compute_gelu_tanh_factor(a, precision), MPFR_RNDN);
      mpfr_exp(*y, *y, MPFR_RNDN);
      mpfr_add_ui(*y, *y, 1, MPFR_RNDN);
      mpfr_d_div(*y, op == Scalar::sigmoid ? 1.0 : a, *y, MPFR_RNDN);
    }
    if (const std::optional<double> result = try_round_near(format, *y, 12)) return *result;
  }
}

double length_exactly(Format format, std::span<const double> x) {
  Integer squares = 0;
  for (const double value : x) squares += scaled_integer(value * value, 2 * kScale);
  return squares == 0 ? 0 : quotient_by_root(format, squares, squares, 0);
}

// (x - mean) / sqrt(variance + ε) = (n·x - Σx) / sqrt(n·Σx² - (Σx)² + n²·ε), and the scales cancel.
ExactNorm::ExactNorm(std::span<const double> x, double epsilon, bool centered) : count_(std::ssize(x)) {
  Integer squares = 0;
  for (const double value : x) {
    if (centered) sum_ += scaled_integer(value);
    squares += scaled_integer(value * value, 2 * kScale);
  }
  radicand_ = count_ * (squares + count_ * scaled_integer(epsilon, 2 * kScale)) - sum_ * sum_;
}

double ExactNorm::result(Format format, double x, double gain, double bias) const {
  if (radicand_ <= 0) return kNaN;
  const Integer deviation = count_ * scaled_integer(x) - sum_;
  if (deviation == 0 || gain == 0 || !std::isfinite(gain) || !std::isfinite(bias)) {
    const double sign = deviation == 0 ? std::copysign(0.0, x) : deviation.sign();
    return round_nearest(format, sign * gain + bias);
  }
  return quotient_by_root(format, deviation * scaled_integer(gain), radicand_, scaled_integer(bias));
}

// A probability is irrational unless the scores are all equal, and 1/n is never a tie, so the loop ends.
void softmax_by_mpfr(std::span<const double> x, std::span<const std::int32_t> selected, float* out) {
  const double top = *std::max_element(x.begin(), x.end());
  const long lost_bits = static_cast<long>(std::bit_width(x.size())) + 3;
  std::vector<std::int32_t> left(selected.begin(), selected.end());
  for (long precision = kFirstPrecision; !left.empty(); precision *= 2) {
    Float total(precision, 1);
    sum_below_top(*total, x, top);
    std::erase_if(left, [&](std::int32_t i) {
      Float difference(280, x[i]);
      Float probability(precision);
      mpfr_sub_d(*difference, *difference, top, MPFR_RNDN);
      mpfr_exp(*probability, *difference, MPFR_RNDN);
      mpfr_div(*probability, *probability, *total, MPFR_RNDN);
      const std::optional<double> result = try_round_near(Format::fp32, *probability, lost_bits);
      out[i] = static_cast<float>(result.value_or(0));
      return result.has_value();
    });
  }
}

std::unique_ptr<LossSum> loss_by_mpfr(long precision) { return std::make_unique<MpfrLoss>(precision); }

}  // namespace ulpgate::kernels
