#include "conformance/interpreters/accumulator.h"

#include <cmath>

namespace ulpgate {
namespace {

constexpr int kFp32FractionBits = get_value_set(Format::fp32).precision - 1;

float add_block(std::span<const float> a, std::span<const float> b, int min_exponent, float c,
                int kept_bits) {
  const auto get_exponent = [](float x, int least) {
    return std::max(static_cast<int>(std::bit_cast<std::uint32_t>(x) >> 23 & 255) - 127, least);
  };
  constexpr int kNoTerm = -400;
  int max_exponent = c == 0 ? kNoTerm : get_exponent(c, get_value_set(Format::fp32).min_exponent);
  double plain_sum = c;
  for (std::size_t i = 0; i < a.size(); ++i) {
    plain_sum += double{a[i]} * b[i];
    if (a[i] != 0 && b[i] != 0)
      max_exponent =
          std::max(max_exponent, get_exponent(a[i], min_exponent) + get_exponent(b[i], min_exponent));
  }
  if (!std::isfinite(plain_sum)) return static_cast<float>(plain_sum);

  const int unit = max_exponent - kept_bits;
  auto unit_count = static_cast<std::int64_t>(c * power_of_two(-unit));
  for (std::size_t i = 0; i < a.size(); ++i)
    unit_count += static_cast<std::int64_t>(double{a[i]} * b[i] * power_of_two(-unit));
  const int dropped_bits = std::max(0, kFp32FractionBits - kept_bits);
  const std::uint64_t bits = encode(Format::fp32, static_cast<double>(unit_count) * power_of_two(unit));
  return static_cast<float>(decode(Format::fp32, bits >> dropped_bits << dropped_bits));
}

}  // namespace

// No exponent is above that of Σ|product|. A block truncates block_size + 1 terms, and then their sum. A
// plain adder loses only one unit for each term, and one more covers a last rounding.
double Accumulator::get_error_bound(double term_count) const {
  const auto interval = static_cast<double>(promotion_interval);
  const double chain_length = promotion_interval > 0 ? std::min(term_count, interval) : term_count;
  const double promotions =
      promotion_interval > 0 ? std::ceil(term_count / interval) * power_of_two(-kFp32FractionBits) : 0;
  const double sum_error = power_of_two(-std::min(kept_bits, kFp32FractionBits));
  if (block_size == 1 && kept_bits == kFp32FractionBits) return (chain_length + 1) * sum_error + promotions;
  const auto size = static_cast<double>(block_size);
  return std::ceil(chain_length / size) * ((size + 1) * power_of_two(-kept_bits) + sum_error) + promotions;
}

float Accumulator::add_products(std::span<const float> a, std::span<const float> b, int min_exponent,
                                float c) const {
  const auto add_chain = [&](Range terms, float sum) {
    for_each_block(terms, block_size, [&](Range block) {
      sum = add_block(a.subspan(block.begin, block.size()), b.subspan(block.begin, block.size()),
                      min_exponent, sum, kept_bits);
    });
    return sum;
  };
  if (promotion_interval == 0) return add_chain({0, std::ssize(a)}, c);
  for_each_block({0, std::ssize(a)}, promotion_interval, [&](Range terms) { c += add_chain(terms, 0); });
  return c;
}

}  // namespace ulpgate
