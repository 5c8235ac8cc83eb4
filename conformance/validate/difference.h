#pragma once

#include "core/tensor.h"

namespace ulpgate {

// How a tensor differs from its source.
struct Difference {
  std::string description;         // a predicate, such as "is the source's tensor times 1.5"
  double relative_error = 0;       // RMS, over the values that are finite in both
  bool is_transformation = false;  // a factor, an offset or another order explains all of it
};

// Both must have a format, and the same number of elements. Finding a transformation takes some more passes.
Difference describe_difference(const Tensor& exported, const Tensor& source, bool seeks_transformation);

}  // namespace ulpgate
