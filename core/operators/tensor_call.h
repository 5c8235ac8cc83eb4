#pragma once

#include <optional>
#include <span>

#include "core/operators/table.h"

// Converts between an operator's tensors in PyTorch's layouts and the matrices of an OperatorCall.
namespace ulpgate {

class TensorCall {
 public:
  // An optional input may be nullopt. Fails on a shape that contradicts its layout.
  TensorCall(std::string_view name, std::span<const std::optional<TensorView>> inputs,
             const OperatorOptions& options);

  // One call, or one for each matrix of a batched weight. Their results' rows follow each other.
  [[nodiscard]] const std::vector<OperatorCall>& get_calls() const { return calls_; }
  [[nodiscard]] TensorView run(const Operators& operators) const;
  // Fails unless `output` has the shape of the result.
  [[nodiscard]] Matrix to_result_matrix(const TensorView& output) const;

 private:
  void split_batches(const TensorView& x, const TensorView& weight);
  [[nodiscard]] Shape get_result_shape(Index column_count) const;

  const OperatorSpec& spec_;
  std::vector<OperatorCall> calls_;
  Shape first_shape_;
};

// The inputs of a call as contiguous tensors. If `example` is the shape of another first input with the same
// channels and heads, they get its rank and its batch axes.
std::vector<TensorView> to_tensors(const OperatorCall& call, const Shape& example = {});

// The permutation that moves one axis to another index.
Shape move_axis(Index rank, Index source, Index destination);

}  // namespace ulpgate
