#include "core/formulas.h"

#include "core/graph.h"

namespace ulpgate {

Expr softcap(const Expr& x, const SigmoidSoftcap& constants) {
  constexpr Rounding f = to_fp32;
  return f(constant(constants.a) * f(sigmoid(f(f(x + constant(constants.b)) / constant(constants.c)))));
}

std::optional<SoftcapMatch> match_softcap(const Expr& expr) {
  const auto [a, gate] = match_binary(expr, Scalar::multiply);
  const auto [shifted, c] = match_binary(match_unary(gate, Scalar::sigmoid), Scalar::divide);
  const auto [x, b] = match_binary(shifted, Scalar::add);
  if (!match_constant(a) || !match_constant(b) || !match_constant(c)) return std::nullopt;
  return SoftcapMatch{a, gate, shifted, b, c, x};
}

Expr tanh_softcap(const Expr& x, double cap) {
  const Rounding b{x->format};
  return b(b(tanh(b(x / constant(cap)))) * constant(cap));
}

std::optional<TanhSoftcapMatch> match_tanh_softcap(const Expr& expr) {
  const auto [squashed, factor] = match_binary(expr, Scalar::multiply);
  const auto [x, divisor] = match_binary(match_unary(squashed, Scalar::tanh), Scalar::divide);
  const std::optional<double> cap = match_constant(factor);
  if (!cap || cap != match_constant(divisor)) return std::nullopt;
  return TanhSoftcapMatch{x, *cap};
}

Expr rope_angles(const Expr& frequencies) {
  return to_fp32(to_fp32(unsqueeze(positions(), 1)) * frequencies);
}

Expr match_rope_angles(const Expr& expr) {
  const Expr column = match_unary(match_binary(expr, Scalar::multiply)[0], Scalar::cast);
  return column && column->is<op::Reshape>() && column->args[0]->is<op::Positions>() ? column->args[0]
                                                                                     : Expr();
}

Expr rope(const Expr& x, const Expr& cosine, const Expr& signed_sine, Index distance) {
  const Rounding b{x->format};
  const Shape table_shape = {kTokenAxis, 1, x->shape.back()};
  return b(b(reshape(cosine, table_shape) * x) +
           b(reshape(signed_sine, table_shape) * swap_pairs(x, distance)));
}

std::optional<RopeMatch> match_rope(const Expr& expr) {
  const auto [direct, crossed] = match_binary(expr, Scalar::add);
  const auto [cosine, x] = match_binary(direct, Scalar::multiply);
  const auto [sine, swapped] = match_binary(crossed, Scalar::multiply);
  if (!x || !swapped || !swapped->is<op::SwapPairs>() || swapped->args[0] != x) return std::nullopt;
  return RopeMatch{x, cosine, sine, swapped->get<op::SwapPairs>().distance};
}

Expr relu2(const Expr& x) { return Rounding{x->format}(square(max(x, zeros(x->format)))); }

}  // namespace ulpgate
