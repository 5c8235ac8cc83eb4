#pragma once

#include <optional>

#include "conformance/results/validation.h"
#include "core/tensor.h"

// In each function, both tensors must have a format, and the same number of elements.
namespace ulpgate {

// `scale` is what the source's matrix would be folded with, if it has one. A `different` relation has no
// detail.
TensorRelation relate(const Tensor& exported, const Tensor& source, std::optional<double> scale = {});

// Whether both are the same once rounded to `format`.
bool are_equal_in_format(const Tensor& a, const Tensor& b, Format format);

// An fp32 tensor with transform(index, value) for each element of `source`.
Tensor transform_tensor(const Tensor& source, const std::function<float(Index, float)>& transform);

}  // namespace ulpgate
