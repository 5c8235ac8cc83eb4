#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ulpgate/operators.h"

// Formulas as data. An expression is an N-d tensor whose shape is checked when it is built. Arithmetic
// yields an Unrounded, which only a Rounding turns back into an expression, so no rounding is left unstated:
//
//   const Rounding b{Format::bf16};
//   const Expr act = b(b(silu(gate)) * up);
//
// Operands broadcast as in NumPy. A negative axis counts from the last.
namespace ulpgate {

struct Node;

// An immutable, shared node.
class Expr {
 public:
  Expr() = default;
  // Infers the shape from the arguments, and fails if their shapes or formats do not fit the kind.
  explicit Expr(Node node);

  const Node& operator*() const { return *node_; }
  const Node* operator->() const { return node_.get(); }
  explicit operator bool() const { return node_ != nullptr; }
  friend bool operator==(const Expr&, const Expr&) = default;

  // Checked copies with one part replaced.
  template <typename Kind>
  [[nodiscard]] Expr with_kind(Kind kind) const;
  [[nodiscard]] Expr with_args(std::vector<Expr> args) const;
  [[nodiscard]] Expr with_arg(std::size_t index, Expr arg) const;
  [[nodiscard]] Expr with_format(Format format) const;

 private:
  std::shared_ptr<const Node> node_;
};

// An exact result that has yet to be rounded.
struct [[nodiscard]] Unrounded {
  explicit Unrounded(Node exact);
  std::shared_ptr<const Node> node;
};

struct Rounding {
  Format format;
  Expr operator()(const Unrounded& exact) const;
  // A cast, or x itself if it has this format.
  Expr operator()(const Expr& x) const;
};

inline constexpr Rounding to_fp32{Format::fp32};

// Leaves. A literal shares the matrix's elements, which it reads in row-major order.

Expr literal(std::string name, const Matrix& values, Shape shape);
Expr literal(std::string name, const Matrix& values);
// A scalar rounded to fp32, which is how a config value enters a formula.
Expr constant(double value);

// Data movement.

Expr reshape(const Expr& x, Shape shape);
// Inserts an axis of extent 1, which has this index in the result.
Expr unsqueeze(const Expr& x, Index axis);
Expr expand(const Expr& x, Shape shape);
// Repeats each index of the axis: (a, b) becomes (a, a, b, b).
Expr repeat(const Expr& x, Index axis, Index count);
Expr permute(const Expr& x, Shape axes);
// Swaps the last two axes.
Expr transpose(const Expr& x);
Expr slice(const Expr& x, Index axis, Range range);
Expr concat(std::vector<Expr> parts, Index axis);
// table[indices], along the table's first axis. Evaluation fails on an index that is out of range.
Expr gather(const Expr& table, const Expr& indices);

// Exact operations.

Expr operator-(const Expr& x);
Expr max(const Expr& a, const Expr& b);
Expr compare(const Expr& a, Comparison comparison, const Expr& b);
Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false);
// Over the last axis, which it removes; NaN if any element is.
Expr reduce_max(const Expr& x);

// Arithmetic. An int64 result is exact, and evaluation fails if it overflows.

Unrounded apply(Scalar scalar, std::vector<Expr> operands);
inline Unrounded operator+(const Expr& a, const Expr& b) { return apply(Scalar::add, {a, b}); }
inline Unrounded operator-(const Expr& a, const Expr& b) { return apply(Scalar::subtract, {a, b}); }
inline Unrounded operator*(const Expr& a, const Expr& b) { return apply(Scalar::multiply, {a, b}); }
inline Unrounded operator/(const Expr& a, const Expr& b) { return apply(Scalar::divide, {a, b}); }
inline Unrounded pow(const Expr& base, const Expr& exponent) { return apply(Scalar::pow, {base, exponent}); }
inline Unrounded square(const Expr& x) { return apply(Scalar::square, {x}); }
inline Unrounded exp(const Expr& x) { return apply(Scalar::exp, {x}); }
inline Unrounded sigmoid(const Expr& x) { return apply(Scalar::sigmoid, {x}); }
inline Unrounded silu(const Expr& x) { return apply(Scalar::silu, {x}); }
inline Unrounded gelu(const Expr& x) { return apply(Scalar::gelu, {x}); }
inline Unrounded tanh(const Expr& x) { return apply(Scalar::tanh, {x}); }
inline Unrounded cos(const Expr& x) { return apply(Scalar::cos, {x}); }
inline Unrounded sin(const Expr& x) { return apply(Scalar::sin, {x}); }

// a [..., M, K] times b [..., K, N], whose batch axes broadcast. A bias [N] is part of the exact sum.
Unrounded matmul(const Expr& a, const Expr& b, const Expr& bias = {});
// matmul(x, transpose(weight), bias), with the weight read as it is stored.
Unrounded linear(const Expr& x, const Expr& weight, const Expr& bias = {});
// Both normalize the last axis, and round epsilon to fp32.
Unrounded rms_norm(const Expr& x, double epsilon, const Expr& gain = {});
Unrounded layer_norm(const Expr& x, double epsilon, const Expr& gain, const Expr& bias);
// Both remove the last axis.
Unrounded sum(const Expr& x);
Unrounded length(const Expr& x);
// Over the last axis. Scores with a key axis take a mask; in others, -inf is the mask.
Unrounded softmax(const Expr& scores, const Expr& mask = {});

// x rounded to nearest in a set that no format stores, such as fp8's, and held in fp32. Values beyond the
// set's range become its `overflow`. This is quantization, so even the ideal keeps it.
Expr quantize(const Expr& x, const ValueSet& values);

// With Kernels or Reference as the operators, each step is correctly rounded.
Matrix evaluate_formula(const Operators& operators, const Expr& formula);

// The formula, with b, h and f for a rounding to bf16, fp16 and fp32.
std::string to_text(const Expr& expr);

}  // namespace ulpgate
