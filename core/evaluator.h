#pragma once

#include <map>
#include <memory>
#include <span>

#include "core/expression.h"
#include "core/schedule.h"
#include "core/weight_cache.h"

namespace ulpgate {

// Where a formula's input stages come from: a running forward pass, or someone's trace.
class StageSource {
 public:
  virtual ~StageSource() = default;
  // Rows of the stage that the leaf names. A key axis covers leaf.get_attention(rows).keys().
  virtual Matrix read(const Node& leaf, Range rows) = 0;
};

// Interprets expressions with one set of operators. Not for use by two threads at once.
class Evaluator {
 public:
  // The first three must outlive it. Without a cache, only small weights are kept.
  Evaluator(const Operators& operators, StageSource& source, std::span<const Index> tokens,
            std::shared_ptr<WeightCache> weights = nullptr);
  // For formulas that read no stage.
  explicit Evaluator(const Operators& operators, std::span<const Index> tokens = {});

  // Any rows, in any order; a recurrence is cheapest when each call starts where the last one ended.
  // A summary is one row, as it stands after `rows`. The loss is empty until `rows` reaches the end.
  Matrix evaluate(const Expr& expr, Range rows) { return evaluate_on_device(expr, rows).to_host(); }
  // The same, but the result may stay on the operators' device.
  Matrix evaluate_on_device(const Expr& expr, Range rows);

 private:
  class Execution;
  struct Value {
    Range rows;
    Matrix matrix;
  };
  // What a recurrence or the loss has accumulated from the rows before `next_row`.
  struct ScanState {
    Expr node;
    Index next_row = 0;
    Matrix state;
    std::unique_ptr<LossSum> loss;
  };

  Matrix compute(const Expr& expr, Range rows);
  Matrix run_schedule(const Schedule& schedule, Range rows, std::span<const Value> parameters = {});
  ScanState& advance_scan(const Expr& node, Index row);

  const Operators& operators_;
  const Device* device_ = operators_.get_device();
  StageSource* source_ = nullptr;
  std::span<const Index> tokens_;
  std::shared_ptr<WeightCache> weights_;
  std::map<const Node*, Schedule> schedules_;
  std::map<const Node*, ScanState> scans_;
};

// The value of an expression that reads no stage, such as a weight, or a formula over literals.
// `tokens` selects the rows of one that has a token axis.
Matrix evaluate_fixed(const Operators& operators, const Expr& expr, Range tokens = {});

// Rows of a node's value, from a tensor that is shaped as in a trace of `token_count` tokens.
Matrix read_stored(const Tensor& tensor, const Node& node, Range rows, Index token_count);

// Some of the rows that `values` has of a node's value. A key axis covers the keys of those rows alone.
Matrix select_rows(const Node& node, const Matrix& values, Range available_rows, Range rows);

}  // namespace ulpgate
