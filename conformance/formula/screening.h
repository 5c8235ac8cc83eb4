#pragma once

#include "core/expression.h"

namespace ulpgate::formula {

// One pass over every element of an output, beside the ideal. An element's score is its error in units of its
// own ULP plus that of its row's RMS; it is infinite if only one of the two values is finite.
struct Screening {
  std::vector<std::vector<float>> scores;  // for each index of each axis, the largest
  Index defined_count = 0;                 // elements whose ideal is not NaN
  bool is_rounded_ideal = true;            // no element is further from the ideal than one rounding puts it
  // Elements whose score is above the threshold, and those of them that are zero or not finite.
  Index high_count = 0;
  Index zero_count = 0;
  Index non_finite_count = 0;
};

// `actual` has the formula's shape, of at least one axis, and values of the set `stored`.
Screening screen_output(const Expr& formula, const Expr& actual, const ValueSet& stored,
                        double threshold = kInfinity);

// The scores of the values of some whole rows.
void compute_scores(const ValueSet& stored, std::span<const double> ideal, std::span<const double> actual,
                    std::span<float> scores);

// The distance from |value| to the next larger number of the set.
inline double get_step(const ValueSet& values, double value) {
  const int exponent = static_cast<int>(std::bit_cast<std::uint64_t>(value) >> 52 & 2047) - 1023;
  return power_of_two(std::clamp(exponent, values.min_exponent, values.max_exponent) + 1 - values.precision);
}

}  // namespace ulpgate::formula
