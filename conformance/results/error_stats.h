#pragma once

#include <array>

#include "ulpgate/matrix.h"

namespace ulpgate {

// Errors against true values, gathered piece by piece. A pair in which either is not finite is left out,
// and so is one of two zeros, which is what masked keys and padding are.
struct ErrorStats {
  static constexpr std::array<double, 8> kUlpBins = {0.25, 0.5, 1, 2, 4, 16, 256, kInfinity};  // upper ends

  Index count = 0;
  Index non_finite_count = 0;  // values whose ideal is finite
  double squared_error = 0;
  double squared_size = 0;
  double outward_error = 0;  // Σ error · sign(truth)
  double total_ulp = 0;      // Σ ULP(truth)
  double largest_error = 0;
  double largest_ideal = 0;
  std::array<Index, kUlpBins.size()> histogram = {};

  // ULPs are those of `format` at the true value.
  void add(const Matrix& ideal_values, const Matrix& values, Format format);
  ErrorStats& operator+=(const ErrorStats& other);

  [[nodiscard]] double rms() const;
  // RMS error over RMS truth.
  [[nodiscard]] double relative() const;
  // The mean error away from zero, in mean ULPs: 0 for rounding to nearest, -0.5 for truncation.
  [[nodiscard]] double bias_ulp() const { return outward_error / total_ulp; }
};

}  // namespace ulpgate
