#include <cmath>

#include "conformance/faults/operator_faults.h"

namespace ulpgate {
namespace {

Expr round_each_step(const FormulaSite& /*site*/, const Expr& node) {
  const auto [epsilon, is_centered] = node->get<op::Norm>();
  if (is_centered || !is_16_bit(node->format)) return {};
  const Rounding b{node->format};
  const Expr& x = node->args[0];
  const Expr mean = b(f(sum(b(square(x)))) / constant(static_cast<double>(x->shape.back())));
  const Expr z = b(x * unsqueeze(b(pow(b(mean + constant(epsilon)), constant(-0.5))), -1));
  return node->args.size() > 1 ? b(z * node->args[1]) : z;
}

Expr apply_gain_after_rounding(const FormulaSite& /*site*/, const Expr& node) {
  if (node->args.size() < 2 || !is_16_bit(node->format)) return {};
  const Rounding b{node->format};
  const Expr scaled = b(node.with_args({node->args[0]}) * node->args[1]);
  return node->args.size() > 2 ? b(scaled + node->args[2]) : scaled;
}

// Dividing by n - 1 scales the variance by n / (n - 1).
Expr use_sample_variance(const FormulaSite& /*site*/, const Expr& node) {
  const auto [epsilon, is_centered] = node->get<op::Norm>();
  const auto count = static_cast<double>(node->shape.back());
  if (!is_centered || count < 2 || node->args.size() < 2) return {};
  const double ratio = (count - 1) / count;
  return node.with_kind(op::Norm{static_cast<float>(epsilon * ratio), true})
      .with_arg(1, f(node->args[1] * constant(std::sqrt(ratio))));
}

Expr use_bf16_epsilon(const FormulaSite& /*site*/, const Expr& node) {
  const auto [epsilon, is_centered] = node->get<op::Norm>();
  return is_centered || epsilon != 0x1p-23 ? Expr() : node.with_kind(op::Norm{0x1p-7, false});
}

}  // namespace

void add_norm_faults(std::vector<Fault>& faults) {
  using enum Verdict;
  faults.append_range(std::vector<Fault>{
      {"norm-in-16-bit-steps",
       "the norm rounds its squares, their mean and its root to 16 bits",
       wrong,
       at_kind<op::Norm>(round_each_step),
       {},
       "rms_norm"},
      {"gain-after-rounding",
       "the norm is rounded before its gain and bias are applied",
       wider,
       at_kind<op::Norm>(apply_gain_after_rounding),
       {},
       "layer_norm"},
      {"sample-variance",
       "the norm's variance is divided by n - 1",
       wrong,
       at_kind<op::Norm>(use_sample_variance),
       {},
       "group_norm"},
      {"epsilon-of-bf16",
       "the norm's epsilon is bf16's 2^-7, not fp32's 2^-23",
       wrong,
       at_kind<op::Norm>(use_bf16_epsilon),
       {},
       "rms_norm"},
  });
}

}  // namespace ulpgate
