#include "core/expression.h"

#include <ranges>

#include "core/error.h"

namespace ulpgate {
namespace {

Index normalize_axis(const Expr& x, Index axis) { return axis < 0 ? axis + x->rank() : axis; }

// The arguments without the optional ones that are null.
std::vector<Expr> drop_null(std::vector<Expr> args) {
  std::erase(args, Expr());
  return args;
}

void require_rank(std::string_view name, const Expr& x, Index min_rank) {
  if (x->rank() < min_rank)
    fail("{}: shape is {}; expected at least {} axes", name, describe(x->shape), min_rank);
}

}  // namespace

Unrounded::Unrounded(Node exact) : node(std::make_shared<const Node>(std::move(exact))) {}

Expr Rounding::operator()(const Unrounded& exact) const {
  return Expr({exact.node->kind, exact.node->args, format});
}

Expr Rounding::operator()(const Expr& x) const {
  return x->format == format ? x : (*this)(apply(Scalar::cast, {x}));
}

Expr weight(const Tensor& tensor, std::optional<Shape> shape) {
  return Expr({.kind = op::Stored{std::make_shared<Tensor>(tensor)},
               .format = tensor.require_format(),
               .shape = std::move(shape).value_or(tensor.shape)});
}

Expr literal(std::string name, const Matrix& values, Shape shape) {
  return Expr(
      {.kind = op::Literal{std::move(name), values}, .format = values.format(), .shape = std::move(shape)});
}

Expr literal(std::string name, const Matrix& values) {
  return literal(std::move(name), values, {values.rows(), values.cols()});
}

Expr literal(std::string name, const TensorView& values) {
  return literal(std::move(name), values.to_matrix(1), values.shape);
}

Expr make_index_literal(std::span<const Index> indices) {
  const Index count = std::ssize(indices);
  return literal("indices", Matrix::view(Format::int64, 1, count, indices.data()).clone(), {count});
}

Expr token_rows(std::string name, const Matrix& values) {
  return literal(std::move(name), values, {kTokenAxis, values.cols()});
}

Expr constant(double value) {
  const auto rounded = static_cast<float>(value);
  return literal(format_text("{}", rounded), Matrix::scalar(Format::fp32, rounded), {});
}

Expr zeros(Format format, Shape shape) {
  return expand(literal("0", Matrix::zeros(format, 1, 1), {}), std::move(shape));
}

Expr token_ids() { return Expr({.kind = op::TokenIds{}, .format = Format::int64, .shape = {kTokenAxis}}); }

Expr positions(Index first) {
  return Expr({.kind = op::Positions{first}, .format = Format::int64, .shape = {kTokenAxis}});
}

Expr causal_mask(KeyBand band) {
  return Expr({.kind = op::BandMask{band}, .format = Format::boolean, .shape = {kTokenAxis, 1, kKeyAxis}});
}

Expr key_rows(std::string name, const Matrix& values, KeyBand band) {
  return Expr({.kind = op::Literal{std::move(name), values},
               .format = values.format(),
               .shape = {kTokenAxis, values.cols() / band.key_count, kKeyAxis},
               .band = band});
}

Expr reshape(const Expr& x, Shape shape) {
  if (shape == x->shape) return x;
  return Expr({op::Reshape{std::move(shape)}, {x}});
}

Expr unsqueeze(const Expr& x, Index axis) {
  if (axis < 0) axis += x->rank() + 1;
  if (axis < 0 || axis > x->rank()) fail("unsqueeze: axis is out of range for shape {}", describe(x->shape));
  Shape shape = x->shape;
  shape.push_back(1);
  std::rotate(shape.begin() + axis, shape.end() - 1, shape.end());
  return reshape(x, std::move(shape));
}

Expr split_heads(const Expr& x, Index size) {
  require_rank("split_heads", x, 1);
  Shape shape = x->shape;
  shape.back() /= std::max<Index>(1, size);
  shape.push_back(size);
  return reshape(x, std::move(shape));
}

Expr flatten_rows(const Expr& x) { return reshape(x, {x->row_count, x->width}); }

Expr expand(const Expr& x, Shape shape) {
  if (shape == x->shape) return x;
  return Expr({op::Expand{std::move(shape)}, {x}});
}

Expr repeat(const Expr& x, Index axis, Index count) {
  if (count == 1) return x;
  axis = normalize_axis(x, axis);
  const Expr column = unsqueeze(x, axis + 1);
  Shape expanded = column->shape;
  expanded.at(axis + 1) = count;
  Shape merged = x->shape;
  merged.at(axis) *= count;
  return reshape(expand(column, std::move(expanded)), std::move(merged));
}

Expr permute(const Expr& x, Shape axes) { return Expr({op::Permute{std::move(axes)}, {x}}); }

Expr transpose(const Expr& x) {
  require_rank("transpose", x, 2);
  auto axes = std::views::iota(Index{0}, x->rank()) | std::ranges::to<Shape>();
  std::swap(axes[x->rank() - 1], axes[x->rank() - 2]);
  return permute(x, std::move(axes));
}

Expr slice(const Expr& x, Index axis, Range range) {
  const Expr result({op::Slice{normalize_axis(x, axis), range}, {x}});
  return result->shape == x->shape ? x : result;
}

Expr concat(std::vector<Expr> parts, Index axis) {
  if (parts.size() == 1) return parts[0];
  const op::Concat kind{normalize_axis(parts.at(0), axis)};
  return Expr({kind, std::move(parts)});
}

Expr swap_pairs(const Expr& x, Index distance) { return Expr({op::SwapPairs{distance}, {x}}); }

Expr previous(const Expr& x) { return Expr({op::Previous{}, {x}}); }

Expr gather(const Expr& table, const Expr& indices) { return Expr({op::Gather{}, {table, indices}}); }

Expr operator-(const Expr& x) { return Rounding{x->format}(apply(Scalar::negate, {x})); }

Expr max(const Expr& a, const Expr& b) {
  const Format format = a->format == b->format ? a->format : Format::fp32;
  return Rounding{format}(apply(Scalar::max, {a, b}));
}

Expr compare(const Expr& a, Comparison comparison, const Expr& b) {
  return Expr({op::Compare{comparison}, {a, b}});
}

Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  return Expr({op::Select{}, {condition, if_true, if_false}});
}

Expr reduce_max(const Expr& x) { return Expr({op::Reduce{op::Reduce::Kind::max}, {x}, x->format}); }

Unrounded apply(Scalar scalar, std::vector<Expr> operands) {
  return Unrounded({op::Elementwise{scalar}, std::move(operands)});
}

Unrounded matmul(const Expr& a, const Expr& b, const Expr& bias) { return linear(a, transpose(b), bias); }

Unrounded linear(const Expr& x, const Expr& weight, const Expr& bias) {
  if (weight->rank() <= 2) return Unrounded({op::MatMul{}, drop_null({x, weight, bias})});
  require_rank("matmul", x, 2);
  const auto get_batch = [](const Expr& operand) {
    return Shape(operand->shape.begin(), operand->shape.end() - 2);
  };
  const std::expected<Shape, std::string> batch = broadcast_shapes(get_batch(x), get_batch(weight));
  if (!batch) fail("matmul: batch {}", batch.error());
  const auto expand_batch = [&](const Expr& operand) {
    Shape shape = *batch;
    shape.insert(shape.end(), operand->shape.end() - 2, operand->shape.end());
    return expand(operand, std::move(shape));
  };
  return Unrounded({op::MatMul{}, drop_null({expand_batch(x), expand_batch(weight), bias})});
}

Unrounded rms_norm(const Expr& x, double epsilon, const Expr& gain) {
  return Unrounded({op::Norm{static_cast<float>(epsilon), false}, drop_null({x, gain})});
}

Unrounded layer_norm(const Expr& x, double epsilon, const Expr& gain, const Expr& bias) {
  return Unrounded({op::Norm{static_cast<float>(epsilon), true}, {x, gain, bias}});
}

// With a step of 2^(max(exponent, least) + 1 - precision), each operation here is exact in fp32.
Expr quantize(const Expr& x, const ValueSet& values) {
  constexpr Rounding f = to_fp32;
  const auto exact = [](double value) { return literal("", Matrix::scalar(Format::fp32, value), {1}); };
  const Expr wide = x->rank() == 0 ? reshape(f(x), {1}) : f(x);
  const Expr binade = max(f(apply(Scalar::binade, {wide})), exact(power_of_two(values.min_exponent)));
  const Expr step = f(binade * exact(power_of_two(1 - values.precision)));
  const Expr rounded = f(f(apply(Scalar::rint, {f(wide / step)})) * step);
  // Between two values, so that noise does not make the largest overflow.
  const double limit = values.max_finite * (1 + 0x1p-10);
  const Expr is_high = compare(exact(limit), Comparison::less, rounded);
  const Expr is_low = compare(rounded, Comparison::less, exact(-limit));
  return reshape(select(is_high, exact(values.overflow), select(is_low, exact(-values.overflow), rounded)),
                 x->shape);
}

Unrounded sum(const Expr& x) { return Unrounded({op::Reduce{op::Reduce::Kind::sum}, {x}}); }

Unrounded length(const Expr& x) { return Unrounded({op::Reduce{op::Reduce::Kind::length}, {x}}); }

Unrounded query_key(const Expr& q, const Expr& k, const Expr& mask) {
  return Unrounded({op::QueryKey{}, {q, k, mask}});
}

Unrounded softmax(const Expr& scores, const Expr& mask) {
  return Unrounded({op::Softmax{}, drop_null({scores, mask})});
}

Unrounded context(const Expr& probabilities, const Expr& v) {
  return Unrounded({op::Context{}, {probabilities, v}});
}

Expr wkv(const Expr& receptance, const Expr& key, const Expr& value, const Expr& decay, const Expr& bonus,
         const Expr& initial_state) {
  return Expr({op::Wkv{}, drop_null({receptance, key, value, decay, bonus, initial_state})});
}

Expr wkv_state(const Expr& key, const Expr& value, const Expr& decay) {
  return Expr({op::WkvState{}, {key, value, decay}});
}

Expr loss(const Expr& logits) { return Expr({op::Loss{}, {logits}}); }

}  // namespace ulpgate
