#include "conformance/formula/sampling.h"

#include <ranges>
#include <set>

#include "core/evaluator.h"
#include "core/graph.h"
#include "ulpgate/backends.h"

namespace ulpgate::formula {
namespace {

// The selected elements of a value that is computed whole.
Expr take_indices(const Expr& expr, const AxisSelection& selection) {
  std::vector<Expr> parts;
  for (const auto run : selection.indices | std::views::chunk_by([](Index a, Index b) { return b == a + 1; }))
    parts.push_back(slice(expr, selection.axis, {run.front(), run.back() + 1}));
  return concat(std::move(parts), selection.axis);
}

Shape get_restricted_shape(Shape shape, const AxisSelection& selection) {
  shape[selection.axis] = std::ssize(selection.indices);
  return shape;
}

}  // namespace

Expr Restrictor::apply(const Expr& expr, const AxisSelection& selection) {
  // This recurses once for each level.
  constexpr Index kMaxDepth = 2000;
  if (std::ssize(selection.indices) == expr->shape[selection.axis]) return expr;
  if (expr->depth > kMaxDepth) return take_indices(expr, selection);
  auto& [key, result] = results_[{&*expr, selection.axis, selection.indices}];
  if (!result) std::tie(key, result) = std::pair(expr, restrict_node(expr, selection));
  return result;
}

Expr Restrictor::apply(Expr expr, std::span<const AxisSelection> selections) {
  for (const AxisSelection& selection : selections) expr = apply(expr, selection);
  return expr;
}

Expr Restrictor::restrict_node(const Expr& expr, const AxisSelection& selection) {
  const auto& [axis, indices] = selection;
  const bool is_last = axis == expr->rank() - 1;
  const auto restrict_arg = [&](std::size_t index, Index arg_axis) {
    return apply(expr->args[index], {arg_axis, indices});
  };
  if (expr->args.empty() && !keeps_values_)
    return Expr({.kind = op::StageInput{"", 0},
                 .format = expr->format,
                 .shape = get_restricted_shape(expr->shape, selection)});
  if (expr->is<op::Literal>()) {
    static const Kernels mover;
    const Expr taken = take_indices(expr, selection);
    return literal(expr->get<op::Literal>().name, evaluate_fixed(mover, taken), taken->shape);
  }
  if (expr->is<op::Elementwise, op::Compare, op::Select, op::Expand>() ||
      (expr->is<op::Norm, op::Softmax>() && !is_last))
    return restrict_operands(expr, selection);
  if (expr->is<op::Reshape>()) return restrict_reshape(expr, selection);
  if (expr->is<op::Concat>()) return restrict_concat(expr, selection);
  if (expr->is<op::Permute>()) return expr.with_arg(0, restrict_arg(0, expr->get<op::Permute>().axes[axis]));
  if (expr->is<op::Slice>() && expr->get<op::Slice>().axis == axis) {
    AxisSelection shifted = selection;
    for (Index& index : shifted.indices) index += expr->get<op::Slice>().range.begin;
    return apply(expr->args[0], shifted);
  }
  if (expr->is<op::Slice, op::Reduce>()) return expr.with_arg(0, restrict_arg(0, axis));
  if (expr->is<op::Gather>()) {
    const Index index_rank = expr->args[1]->rank();
    return axis < index_rank ? expr.with_arg(1, restrict_arg(1, axis))
                             : expr.with_arg(0, restrict_arg(0, axis - index_rank + 1));
  }
  if (!expr->is<op::MatMul>()) return take_indices(expr, selection);
  std::vector<Expr> args = expr->args;
  if (!is_last) args[0] = restrict_arg(0, axis);
  if (is_last) args[1] = restrict_arg(1, args[1]->rank() - 2);
  if (is_last && args.size() > 2) args[2] = restrict_arg(2, 0);
  if (axis < args[1]->rank() - 2 && !is_last) args[1] = restrict_arg(1, axis);
  return expr.with_args(std::move(args));
}

Expr Restrictor::restrict_operands(const Expr& expr, const AxisSelection& selection) {
  std::vector<Expr> args = expr->args;
  for (Expr& arg : args) {
    const Index axis = selection.axis - expr->rank() + arg->rank();
    if (axis >= 0 && arg->shape[axis] > 1) arg = apply(arg, {axis, selection.indices});
  }
  return expr->is<op::Expand>() ? expand(args[0], get_restricted_shape(expr->shape, selection))
                                : expr.with_args(std::move(args));
}

Expr Restrictor::restrict_concat(const Expr& expr, const AxisSelection& selection) {
  const Index axis = expr->get<op::Concat>().axis;
  std::vector<Expr> parts;
  for (Index first = 0; const Expr& part : expr->args) {
    AxisSelection local{selection.axis, {}};
    for (const Index index : selection.indices) {
      if (axis != selection.axis) local.indices.push_back(index);
      if (axis == selection.axis && index >= first && index < first + part->shape[axis])
        local.indices.push_back(index - first);
    }
    if (!local.indices.empty()) parts.push_back(apply(part, local));
    first += part->shape[axis];
  }
  return concat(std::move(parts), axis);
}

// An axis is a digit of the flat index. The selection passes to an axis of the argument whose digit contains
// that one, or to one that is a part of it, if the selection depends on that part alone.
Expr Restrictor::restrict_reshape(const Expr& expr, const AxisSelection& selection) {
  const Expr& arg = expr->args[0];
  const Index stride = get_row_major_strides(expr->shape)[selection.axis];
  const Index extent = expr->shape[selection.axis];
  const Shape arg_strides = get_row_major_strides(arg->shape);
  for (Index axis = 0; axis < arg->rank(); ++axis) {
    const Index arg_extent = arg->shape[axis];
    std::set<Index> digits;
    if (stride % arg_strides[axis] == 0 && arg_strides[axis] * arg_extent % (stride * extent) == 0) {
      for (Index i = 0; i < arg_extent; ++i) {
        if (std::ranges::binary_search(selection.indices, i * arg_strides[axis] / stride % extent))
          digits.insert(digits.end(), i);
      }
    } else if (arg_strides[axis] % stride == 0 && stride * extent % (arg_strides[axis] * arg_extent) == 0) {
      for (const Index index : selection.indices)
        digits.insert(index * stride / arg_strides[axis] % arg_extent);
    }
    if (std::ssize(digits) * extent == std::ssize(selection.indices) * arg_extent)
      return reshape(apply(arg, {axis, std::ranges::to<std::vector>(digits)}),
                     get_restricted_shape(expr->shape, selection));
  }
  return take_indices(expr, selection);
}

double estimate_cost(const Expr& expr) {
  constexpr double kProductsPerOperation = 32;
  double cost = 0;
  for (const Expr& node : sort_topologically(expr)) {
    const auto size = static_cast<double>(count_elements(node->shape));
    if (node->is<op::MatMul>()) {
      cost +=
          size * static_cast<double>(node->args[0]->shape.back()) / kProductsPerOperation +
          static_cast<double>(count_elements(node->args[0]->shape) + count_elements(node->args[1]->shape)) /
              2;
    }
    if (node->is<op::Reduce>()) cost += static_cast<double>(count_elements(node->args[0]->shape)) / 2;
    if (!node->args.empty() && !node->is<op::Reshape>()) cost += node->is_rounded() ? size : size / 4;
  }
  return cost;
}

double estimate_cost(Expr expr, const Shape& counts) {
  Restrictor restrictor(false);
  for (const auto [axis, count] : std::views::enumerate(counts))
    expr = restrictor.apply(expr, select_range(axis, {0, count}));
  return estimate_cost(expr);
}

AxisSelection select_range(Index axis, Range range) {
  return {axis, std::ranges::to<std::vector>(std::views::iota(range.begin, range.end))};
}

std::vector<double> evaluate_all(const Operators& operators, const Expr& expr) {
  const Matrix values = evaluate_fixed(operators, expr);
  return values.reshaped(1, values.size()).values(0);
}

}  // namespace ulpgate::formula
