#pragma once

#include "conformance/judge/context.h"
#include "core/operators/tensor_call.h"

// The judge, for a single call of an operator.
namespace ulpgate::judge {

struct CallFinding {
  StageVerdict verdict;
  std::optional<Fault> cause;
};

// `result_shape` is that of the user's tensor, in which elements are reported; if empty, the matrix's.
CallFinding examine_call(const OperatorCall& call, const Matrix& output, const CauseSearch& search = {},
                         const Shape& result_shape = {});

// For tensors in PyTorch's layouts. A result that is right in another library's layout gets that as its
// cause.
StageVerdict judge_tensors(std::string_view name, std::span<const std::optional<TensorView>> inputs,
                           const OperatorOptions& options, const TensorView& output);

}  // namespace ulpgate::judge
