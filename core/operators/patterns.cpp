#include "core/operators/patterns.h"

#include <cmath>
#include <numeric>

namespace ulpgate {
namespace {

double draw_extreme(Format format, Index row, Random& random) {
  const ValueSet& limits = get_value_set(format);
  const double size = 1 + random.uniform();
  const double sign = random.sign();
  const double tiniest = get_ulp(format, 0);
  switch (row % 5) {
    case 0: return sign * tiniest * static_cast<double>(random.below(1 << (limits.precision - 1)));
    case 1:
      return sign * size *
             power_of_two(static_cast<int>(
                 random.between(limits.min_exponent - limits.precision, limits.max_exponent)));
    case 2: return sign * size * power_of_two(limits.min_exponent / 2);
    case 3: return sign * size * power_of_two(limits.max_exponent / 2);
    default:
      return sign *
             choose_from({0.0, 0.0, 1.0, tiniest, get_min_normal(format), get_max_finite(format)}, random);
  }
}

}  // namespace

std::string_view get_name(Pattern pattern) {
  static constexpr std::array<std::string_view, kPatterns.size()> kNames = {
      "normal", "positive", "outliers", "cancellation", "ties",
      "sparse", "absorbed", "extremes", "non-finite"};
  return kNames[static_cast<int>(pattern)];
}

Matrix generate_matrix(Pattern pattern, Format format, Index rows, Index cols, Random& random) {
  return make_misaligned(format, rows, cols, [&](Index r, Index c) {
    const double normal = random.normal();
    switch (pattern) {
      case Pattern::positive: return std::abs(normal);
      case Pattern::outliers: return c % 97 == 5 ? normal * 64 : normal / 16;
      case Pattern::cancellation: return r % 3 == 2 ? 7.0 : 24 + normal / 4;
      case Pattern::ties:
        return std::round(normal * 4) *
               power_of_two(-static_cast<int>(random.below(get_value_set(format).precision + 2)));
      case Pattern::sparse: return random.below(8) == 0 && r % 4 != 3 ? normal : 0.0;
      case Pattern::absorbed: return c == 0 ? 1.0 : std::abs(normal) * 0x1p-12;
      case Pattern::extremes: return draw_extreme(format, r, random);
      case Pattern::non_finite:
        return r % 3 == 1 && random.below(cols) < 2
                   ? choose_from({kInfinity, -kInfinity, -kInfinity, kNaN}, random)
                   : normal;
      case Pattern::normal: break;
    }
    return normal;
  });
}

Matrix enumerate_values(Format format) {
  Matrix elements(format, 256, 256);
  std::iota(elements.at<std::uint16_t>(0), elements.at<std::uint16_t>(256), 0);
  return elements;
}

}  // namespace ulpgate
