#pragma once

#include "core/tensor.h"

namespace ulpgate {

// Whether `test` holds on every range of a tensor's elements. Each is whole rows of its quantization. It
// stops soon after one fails.
bool holds_for_all_ranges(const Tensor& tensor, const std::function<bool(Range elements)>& test);

// The relative RMS error, if `exported` is within the error that its quantization allows of `expected`, or
// else within two roundings to its format. Both must have a format, and the same number of elements.
std::optional<double> measure_approximation(const Tensor& exported, const Tensor& expected);

}  // namespace ulpgate
