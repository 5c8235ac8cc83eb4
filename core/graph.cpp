#include "core/graph.h"

#include <set>
#include <unordered_map>

namespace ulpgate {

std::vector<Expr> sort_topologically(const Expr& root,
                                     const std::function<std::span<const Expr>(const Expr&)>& list_inputs) {
  GraphArena arena;
  std::pmr::set<const Node*> visited(&arena.resource);
  // Each node, with its inputs that are still to be visited.
  std::pmr::vector<std::pair<const Expr*, std::span<const Expr>>> stack(&arena.resource);
  stack.reserve(root->depth + 1);
  stack.emplace_back(&root, list_inputs(root));
  std::vector<Expr> order;
  order.reserve(2 * root->depth + 4);
  while (!stack.empty()) {
    auto& [node, inputs] = stack.back();
    if (inputs.empty()) {
      order.push_back(*node);
      stack.pop_back();
      continue;
    }
    const Expr& input = inputs.front();
    inputs = inputs.subspan(1);
    if (visited.insert(&*input).second) stack.emplace_back(&input, list_inputs(input));
  }
  return order;
}

std::vector<Expr> sort_topologically(const Expr& root) {
  return sort_topologically(root, [](const Expr& node) { return std::span(node->args); });
}

Expr find_node(const Expr& root, const std::function<bool(const Node&)>& predicate) {
  for (const Expr& node : sort_topologically(root)) {
    if (predicate(*node)) return node;
  }
  return {};
}

Expr rewrite(const Expr& root, const std::function<Expr(const Expr&)>& replace) {
  std::unordered_map<const Node*, Expr> results;
  for (const Expr& node : sort_topologically(root)) {
    std::vector<Expr> args = node->args;
    for (Expr& arg : args) arg = results.at(&*arg);
    const Expr rebuilt = args == node->args ? node : node.with_args(std::move(args));
    const Expr replacement = replace(rebuilt);
    results[&*node] = replacement ? replacement : rebuilt;
  }
  return results.at(&*root);
}

Expr match_unary(const Expr& expr, Scalar scalar) {
  return expr && expr->is(scalar) ? expr->args[0] : Expr();
}

std::array<Expr, 2> match_binary(const Expr& expr, Scalar scalar) {
  if (!expr || !expr->is(scalar)) return {};
  return {expr->args[0], expr->args.at(1)};
}

std::optional<double> match_constant(const Expr& expr) {
  if (!expr || !expr->is<op::Literal>() || expr->rank() != 0) return std::nullopt;
  return expr->get<op::Literal>().values.get(0, 0);
}

}  // namespace ulpgate
