#pragma once

#include "core/tensor.h"

namespace ulpgate {

struct ValueScan {
  double largest = 0;  // finite magnitude
  Index tiny = 0;      // not zero, and below the threshold
  Index nans = 0;
  Index infinities = 0;
  Index first_non_finite = -1;  // counted in row-major order

  [[nodiscard]] bool is_all_zero() const { return largest == 0 && first_non_finite < 0; }
};

// One streaming pass over a floating-point tensor, at about the speed of memory.
ValueScan scan_values(const Tensor& tensor, double tiny_below);

}  // namespace ulpgate
