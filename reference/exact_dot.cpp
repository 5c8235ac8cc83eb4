#include "reference/exact_dot.h"

#include <array>
#include <cmath>
#include <cstring>

#include "core/error.h"

namespace ulpgate::reference {
namespace {

// A product has at most 48 bits, so this many fit in a 64-bit bin.
constexpr Index kTermsPerPass = 1 << 14;
constexpr int kBins = 512;  // one for each sum of two exponent fields
// Neighbouring terms often share a bin. With copies, an addition need not wait for the one before.
constexpr int kCopies = 4;

Exact scaled(std::int64_t integer, int exponent) {
  Exact result;
  mpfr_set_si_2exp(result.backend().data(), integer, exponent, MPFR_RNDN);
  return result;
}

}  // namespace

template <Format kFormat, typename Bits>
void Factors::split() {
  constexpr int kFractionBits = get_value_set(kFormat).precision - 1;
  constexpr std::int16_t kSpecial = 2 * get_value_set(kFormat).max_exponent + 1;
  const std::byte* elements = row_.at(0);
  std::int16_t lowest = kSpecial;
  std::int16_t highest = 1;
  for (Index i = 0, count = row_.cols(); i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, elements + i * sizeof bits, sizeof bits);
    const auto field = static_cast<std::int16_t>(bits >> kFractionBits & kSpecial);
    const auto magnitude =
        static_cast<Bits>((bits & ((1 << kFractionBits) - 1)) | (field != 0 ? 1 << kFractionBits : 0));
    significands_[i] = static_cast<Bits>(bits < 0 ? -magnitude : magnitude);
    const std::int16_t exponent = std::max<std::int16_t>(field, 1);
    exponents_[i] = exponent;
    lowest = std::min(lowest, exponent);
    highest = std::max(highest, exponent);
  }
  bias_ = -get_value_set(kFormat).max_exponent - kFractionBits;
  lowest_ = lowest;
  highest_ = highest;
  all_finite_ = highest < kSpecial;
}

Factors::Factors(const Matrix& matrix, Index row, Range cols)
    : row_(matrix.slice_rows({row, row + 1}).slice_cols(cols)),
      significands_(cols.size()),
      exponents_(cols.size()) {
  switch (matrix.format()) {
    case Format::bf16: split<Format::bf16, std::int16_t>(); break;
    case Format::fp16: split<Format::fp16, std::int16_t>(); break;
    case Format::fp32: split<Format::fp32, std::int32_t>(); break;
    case Format::fp64:
    case Format::int64:
    case Format::boolean:
    case Format::opaque: fail("exact sums take bf16, fp16 or fp32, not {}", get_name(matrix.format()));
  }
}

Factors Factors::ones(Index count) { return {Matrix::of(Format::fp32, std::vector(count, 1.0)), 0}; }

Exact exact_dot(const Factors& a, const Factors& b) {
  const Index count = a.row_.cols();
  if (!a.all_finite_ || !b.all_finite_) {
    double special = 0;  // finite terms cannot overflow a double, so they change nothing
    for (Index i = 0; i < count; ++i) special += a.row_.get(0, i) * b.row_.get(0, i);
    return special;
  }

  Exact total = 0;
  const int lowest = a.lowest_ + b.lowest_;
  const int highest = a.highest_ + b.highest_;
  for_each_block({0, count}, kTermsPerPass, [&](Range terms) {
    std::array<std::array<std::int64_t, kCopies>, kBins> bins;
    std::fill(&bins[lowest], &bins[highest + 1], std::array<std::int64_t, kCopies>{});
    const auto add_term = [&](Index i, int copy) {
      bins[a.exponents_[i] + b.exponents_[i]][copy] += std::int64_t{a.significands_[i]} * b.significands_[i];
    };
    Index i = terms.begin;
    for (; i + kCopies <= terms.end; i += kCopies) {
      for (int copy = 0; copy < kCopies; ++copy) add_term(i + copy, copy);
    }
    for (; i < terms.end; ++i) add_term(i, 0);

    // Long addition from the lowest bin up, 62 binary digits at a time.
    constexpr int kDigits = 62;
    std::int64_t carry = 0;
    for (int first = lowest; first <= highest; first += kDigits) {
      const int last = std::min(highest, first + kDigits - 1);
      std::int64_t digits = 0;
      for (int exponent = first; exponent <= last; ++exponent) {
        for (const std::int64_t copy : bins[exponent]) carry += copy;
        digits |= (carry & 1) << (exponent - first);
        carry >>= 1;
      }
      if (digits != 0) total += scaled(digits, first + a.bias_ + b.bias_);
    }
    total += scaled(carry, highest + 1 + a.bias_ + b.bias_);
  });
  return total;
}

}  // namespace ulpgate::reference
