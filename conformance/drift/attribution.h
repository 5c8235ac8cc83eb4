#pragma once

#include "conformance/results/export_comparison.h"
#include "core/model.h"
#include "core/progress.h"

namespace ulpgate {

// The fraction of an export's KL that each weight tensor causes, from the largest. Tensors that equal the
// source's are left out, and all are if they cause under a quarter of `measured_kl`.
std::vector<TensorError> attribute_error(const Model& source, const Model& exported,
                                         std::span<const Index> tokens, double measured_kl,
                                         const Progress& progress);

}  // namespace ulpgate
