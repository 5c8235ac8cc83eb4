#pragma once

#include <map>

#include "core/expression.h"

namespace ulpgate::formula {

// Increasing indices of one axis.
struct AxisSelection {
  Index axis;
  std::vector<Index> indices;
};

// Restricts expressions to some of their elements, moving the restriction towards the leaves so that only
// what those elements read is computed. It remembers its results, so similar expressions share their leaves.
class Restrictor {
 public:
  // Without `keeps_values`, the results are good only for their shapes.
  explicit Restrictor(bool keeps_values = true) : keeps_values_(keeps_values) {}

  Expr apply(const Expr& expr, const AxisSelection& selection);
  Expr apply(Expr expr, std::span<const AxisSelection> selections);

 private:
  Expr restrict_node(const Expr& expr, const AxisSelection& selection);
  Expr restrict_reshape(const Expr& expr, const AxisSelection& selection);
  Expr restrict_concat(const Expr& expr, const AxisSelection& selection);
  Expr restrict_operands(const Expr& expr, const AxisSelection& selection);

  bool keeps_values_;
  // Each entry keeps its key's node alive.
  std::map<std::tuple<const Node*, Index, std::vector<Index>>, std::pair<Expr, Expr>> results_;
};

// About the number of elementwise operations that evaluating it takes.
double estimate_cost(const Expr& expr);
// The same for as many indices of each axis.
double estimate_cost(Expr expr, const Shape& counts);

AxisSelection select_range(Index axis, Range range);

// All the values of an expression that reads no stage, in row-major order.
std::vector<double> evaluate_all(const Operators& operators, const Expr& expr);

}  // namespace ulpgate::formula
