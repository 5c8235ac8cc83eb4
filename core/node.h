#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "core/shape.h"
#include "core/tensor.h"
#include "ulpgate/formula.h"

// The nodes of an expression graph. ulpgate/formula.h and core/expression.h build them.
namespace ulpgate {

// A causal mask. Row r is the query at position first_position + r, and attends to the keys from `window`
// positions before it up to itself.
struct KeyBand {
  Index window = kNoWindow;
  Index first_position = 0;
  // If positive there is no causal order: every row attends to this many keys, and a score of -inf is a mask.
  Index key_count = 0;
  friend bool operator==(KeyBand, KeyBand) = default;
};

// The kinds of node, each with its own fields. The comments list the arguments.
namespace op {

// Leaves.
struct StageInput {
  std::string name;
  Index index;  // in the model
};
struct Stored {
  std::shared_ptr<const Tensor> tensor;
};
struct Literal {
  std::string name;
  Matrix values;
};
struct TokenIds {};
struct Positions {
  Index first;
};
struct BandMask {
  KeyBand band;
};

// These move elements without reading them.
struct Reshape {  // x
  Shape shape;
};
struct Expand {  // x
  Shape shape;
};
struct Permute {  // x
  Shape axes;
};
struct Slice {  // x
  Index axis;
  Range range;
};
struct Concat {  // the parts
  Index axis;
};
struct SwapPairs {  // x
  Index distance;
};
struct Previous {};  // x
struct Gather {};    // table, indices

// These are exact.
struct Compare {  // a, b
  Comparison comparison;
};
struct Select {};  // condition, a, b

// These round to the node's format.
struct Elementwise {  // one or two operands
  Scalar scalar;
};
struct MatMul {};  // a [..., M, K], b transposed to [..., N, K], and optionally a bias [N]
struct Norm {      // x, and optionally a gain and a bias
  double epsilon;
  bool is_centered;
};
struct Reduce {  // x
  enum class Kind : std::uint8_t { sum, length, max } kind;
};
struct QueryKey {};  // q, k, mask
struct Softmax {};   // scores, and a mask if they have a key axis
struct Context {};   // probabilities, v
struct Wkv {         // receptance, key, value, decay, bonus, and optionally the initial state
  enum Argument : std::uint8_t { receptance, key, value, decay, bonus, state };
};
struct WkvState {};  // key, value, decay
struct Loss {};      // logits

}  // namespace op

using NodeKind =
    std::variant<op::StageInput, op::Stored, op::Literal, op::TokenIds, op::Positions, op::BandMask,
                 op::Reshape, op::Expand, op::Permute, op::Slice, op::Concat, op::SwapPairs, op::Previous,
                 op::Gather, op::Compare, op::Select, op::Elementwise, op::MatMul, op::Norm, op::Reduce,
                 op::QueryKey, op::Softmax, op::Context, op::Wkv, op::WkvState, op::Loss>;

// Destroying a graph recurses once for each level.
inline constexpr Index kMaxExpressionDepth = 10'000;

struct Node {
  NodeKind kind;
  std::vector<Expr> args = {};
  Format format = Format::fp32;  // inferred, unless the node is a leaf or rounds
  Shape shape = {};              // inferred, unless the node is a leaf
  KeyBand band = {};             // of the key axis, or of the keys that a Context sums over

  // A value is evaluated as a range of rows of a matrix. The first axis indexes the rows, except that a
  // vector of fixed length is one row.
  Index row_count = 1;  // may be symbolic
  Index width = 1;      // elements of a row; with a key axis, for each key
  // True for stored values, and for the casts, folds and slices that loading applies to them.
  bool is_weight = false;
  Index depth = 0;

  template <typename... Kinds>
  [[nodiscard]] bool is() const {
    return (std::holds_alternative<Kinds>(kind) || ...);
  }
  // Throws if the node is of another kind.
  template <typename Kind>
  [[nodiscard]] const Kind& get() const {
    return std::get<Kind>(kind);
  }
  [[nodiscard]] bool is(Scalar scalar) const {
    return is<op::Elementwise>() && get<op::Elementwise>().scalar == scalar;
  }
  // True if a result depends on many elements of an argument.
  [[nodiscard]] bool is_reduction() const {
    return is<op::MatMul, op::Norm, op::Reduce, op::QueryKey, op::Softmax, op::Context, op::Wkv, op::WkvState,
              op::Loss>();
  }
  [[nodiscard]] bool is_rounded() const {
    return is_reduction() || (is<op::Elementwise>() && is_floating_point(format));
  }
  // A product of rows with one weight matrix, whose columns can be computed separately.
  [[nodiscard]] bool is_linear_map() const {
    return is<op::MatMul>() && shape.size() == 2 && args[1]->shape.size() == 2;
  }

  [[nodiscard]] Index rank() const { return std::ssize(shape); }
  [[nodiscard]] bool has_token_axis() const { return row_count == kTokenAxis; }
  [[nodiscard]] bool has_key_axis() const { return !shape.empty() && shape.back() == kKeyAxis; }
  [[nodiscard]] bool is_summary() const { return row_count == kSummaryAxis; }
  // The first axis whose elements lie within a row.
  [[nodiscard]] Index get_first_column_axis() const { return rank() >= 2 || is_symbolic(row_count) ? 1 : 0; }

  // The keys that these rows attend to.
  [[nodiscard]] Attention get_attention(Range rows) const;
};

template <typename Kind>
Expr Expr::with_kind(Kind kind) const {
  return Expr({std::move(kind), node_->args, node_->format, node_->shape, node_->band});
}

// Combines lambdas into one visitor of a variant.
template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

}  // namespace ulpgate
