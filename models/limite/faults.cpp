#include "models/common/faults.h"

#include "models/limite/limite.h"

namespace ulpgate::limite {
namespace {

constexpr Rounding f = to_fp32;

Expr leave_head_unrounded(const FormulaSite& site) {
  return is_16_bit(site.formula->format) ? widen_to_fp32(site.formula) : Expr();
}

Expr round_head(const FormulaSite& site) {
  return is_16_bit(site.formula->format) ? Expr() : f(site.formula.with_format(site.dtype));
}

Expr mask_padding(const FormulaSite& site) {
  const Index padding = site.model->padding_row_count;
  if (padding == 0 || padding == site.model->vocabulary_size) return {};
  return concat({slice(site.formula, 1, {0, site.model->vocabulary_size - padding}),
                 expand(constant(-kInfinity), {kTokenAxis, padding})},
                1);
}

FaultRewrite replace_rope_exponents(float (*get_exponent)(float p, float pair_count)) {
  return at_scalar(Scalar::pow, [get_exponent](const FormulaSite&, const Expr& power) {
    const Index pair_count = power->width;
    const Matrix values = Matrix::generate(Format::fp32, 1, pair_count, [&](Index, Index p) {
      return p == 0 ? 0 : get_exponent(static_cast<float>(p), static_cast<float>(pair_count));
    });
    return power.with_arg(1, literal("exponents", values, power->shape));
  });
}

// Matches a projection whose weight is scale · matrix, which it is not in an export that is folded already.
FaultRewrite at_folded_projection(Expr (*replace)(Rounding b, const Expr& x, const Expr& scale,
                                                  const Expr& matrix)) {
  return at_roles({"attn.qkv", "attn.out"},
                  at_kind<op::MatMul>([replace](const FormulaSite& site, const Expr& node) {
                    const auto [scale, matrix] = match_binary(node->args[1], Scalar::multiply);
                    return scale ? replace({site.dtype}, node->args[0], scale, matrix) : Expr();
                  }));
}

Expr scale_result(Rounding b, const Expr& x, const Expr& scale, const Expr& matrix) {
  return b(scale * f(linear(x, matrix)));
}

Expr fold_fp32_scale(Rounding b, const Expr& x, const Expr& scale, const Expr& matrix) {
  const Expr stored = match_unary(scale, Scalar::cast);
  return stored ? b(linear(x, b(stored * matrix))) : Expr();
}

Expr omit_scale(Rounding b, const Expr& x, const Expr& /*scale*/, const Expr& matrix) {
  return b(linear(x, matrix));
}

Expr read_values_before_ve(const FormulaSite& site, const Expr& node) {
  const Expr projected = match_binary(site.resolve(node->args[1]), Scalar::add)[0];
  return projected ? node.with_arg(1, projected) : Expr();
}

Expr read_previous_stage(const FormulaSite& site, const Expr& /*leaf*/) {
  return flatten_rows(site.model->stages[site.stage->index - 1].make_reference());
}

Expr mix_in_fp32(const FormulaSite& site) {
  return Rounding{site.dtype}(rewrite(site.formula, [](const Expr& node) {
    return node->is<op::Elementwise>() && node->width > 1 && node->has_token_axis()
               ? node.with_format(Format::fp32)
               : Expr();
  }));
}

}  // namespace

std::span<const Fault> list_faults() {
  using enum Verdict;
  using Site = const FormulaSite&;
  static const std::vector<Fault> faults = {
      {"scale-after-projection",
       "the projection's scale is applied to its result, not folded into its weights", wider,
       at_folded_projection(scale_result)},
      {"scale-kept-in-fp32",
       "the projection's scale keeps its fp32 bits when it is folded, as one of shape [1] does", wider,
       at_folded_projection(fold_fp32_scale)},
      {"scale-not-applied", "the projection's scale is left out", wrong, at_folded_projection(omit_scale)},
      {"values-cached-before-ve", "attention reads the values from before the value embedding is added",
       wrong, at_kind<op::Context>(read_values_before_ve)},
      {"xsa-length-plus-epsilon", "XSA divides by length + epsilon, not by the larger of the two", wrong,
       at_roles({"attn.v_unit"}, at_scalar(Scalar::max,
                                           [](Site, const Expr& node) {
                                             return node.with_kind(op::Elementwise{Scalar::add});
                                           }))},
      {"xsa-result-in-fp32", "XSA's result stays fp32, and widens the stages after it", wider,
       at_roles({"attn.xsa"}, [](Site site) { return site.formula.with_format(Format::fp32); })},
      {"xsa-alpha-narrowed", "xsa_alpha is rounded to 16 bits, as model.to(dtype) does", wrong,
       at_roles({"attn.xsa"}, at_scalar(Scalar::tanh,
                                        [](Site site, const Expr& node) {
                                          return node.with_arg(0, round_trip(site.dtype, node->args[0]));
                                        }))},
      {"xsa-tanh-missing", "xsa_alpha is used without its tanh", wrong,
       at_roles({"attn.xsa"}, at_scalar(Scalar::tanh, [](Site, const Expr& node) { return node->args[0]; }))},
      {"gate-from-attention-output", "the gate reads the attention's output, not attn.norm", wrong,
       at_roles({"attn.gate_logit"}, at_kind<op::StageInput>(read_previous_stage))},
      {"mudd-in-one-contraction", "MUDD's taps are mixed in one sum, not rounded one by one", wider,
       at_roles({"mudd.attn_mix", "mudd.resid_mix"}, mix_in_fp32)},
      make_swapped_gate_fault(),
      {"rope-exponent-p-over-P", "RoPE's exponent is p / P, not p / (P - 1)", wrong,
       replace_rope_exponents([](float p, float pair_count) { return p / pair_count; })},
      {"rope-exponent-by-division", "RoPE's exponent is a rounded quotient, not torch.linspace's", wider,
       replace_rope_exponents([](float p, float pair_count) { return p / (pair_count - 1); })},
      {"rope-sign-lost", "the sine is not negated on odd channels", wrong,
       at_roles({"rope.sin"}, [](Site site) { return match_binary(site.formula, Scalar::multiply)[0]; })},
      {.name = "head-unrounded",
       .description = "the head is left in fp32, though the config's oracle_exact rounds it",
       .expected_verdict = wrong,
       .rewrite = at_roles({"head.raw"}, leave_head_unrounded),
       .advice = "if that is meant, pass --head-mode fp32_accumulate"},
      {"head-rounded", "the head is rounded to 16 bits, though the config asks for fp32_accumulate", wrong,
       at_roles({"head.raw"}, round_head)},
      {"padding-masked", "the logits of the vocabulary's padding rows are -inf", exact,
       at_roles({"logits"}, mask_padding)},
  };
  return faults;
}

}  // namespace ulpgate::limite
