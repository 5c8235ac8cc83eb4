#pragma once

#include <array>
#include <functional>
#include <memory_resource>
#include <optional>
#include <span>
#include <vector>

#include "core/expression.h"

// Traversing, matching and rewriting expression graphs. Each node is visited once, however many read it.
namespace ulpgate {

// Temporary memory for a traversal. A single operator's graph fits on the stack, where the allocator would
// otherwise take most of a small call's time.
struct GraphArena {
  std::array<std::byte, 4096> buffer;
  std::pmr::monotonic_buffer_resource resource{buffer.data(), buffer.size()};
};

// The nodes under `root`, itself included, with each after the inputs that `list_inputs` gives for it.
std::vector<Expr> sort_topologically(const Expr& root,
                                     const std::function<std::span<const Expr>(const Expr&)>& list_inputs);
std::vector<Expr> sort_topologically(const Expr& root);

// The first node in topological order that satisfies the predicate, or null.
Expr find_node(const Expr& root, const std::function<bool(const Node&)>& predicate);

// Rebuilds a graph from the leaves up, with the result of `replace` substituted for each node. A null
// result keeps the node. Subgraphs that do not change stay shared with the original.
Expr rewrite(const Expr& root, const std::function<Expr(const Expr&)>& replace);

// Checked structural patterns. Each takes a null expression too, and then does not match, so they compose.

// The operand, or null.
Expr match_unary(const Expr& expr, Scalar scalar);
// The operands, or two nulls.
std::array<Expr, 2> match_binary(const Expr& expr, Scalar scalar);
// The value of a scalar literal.
std::optional<double> match_constant(const Expr& expr);

}  // namespace ulpgate
