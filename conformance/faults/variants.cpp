// What correct libraries do instead of the contract's formula. The judge accepts a result inside the
// intervals of one of these, with that variant's verdict.

#include <cmath>
#include <numbers>

#include "conformance/faults/operator_faults.h"

namespace ulpgate {
namespace {

using Steps = Expr (*)(Rounding b, const Expr& x);

Expr compute_logistic(Rounding b, const Expr& x) { return b(constant(1) / b(constant(1) + b(exp(-x)))); }

Expr compute_mirrored_logistic(Rounding b, const Expr& x) {
  const Expr tail = compute_logistic(b, -max(x, -x));
  return select(compare(x, Comparison::less, constant(0)), tail, b(constant(1) - tail));
}

// 1 + erf(z) = 2·gelu(t) / t, with t = z·√2.
Expr compute_shifted_erf(const Expr& z) {
  const Expr t = f(z * constant(std::numbers::sqrt2));
  return select(compare(f(square(t)), Comparison::less, constant(0x1p-60)), constant(1),
                f(f(f(gelu(t)) / t) * constant(2)));
}

Expr compute_gelu_by_erfc(Rounding b, const Expr& x) {
  return b(b(x * constant(0.5)) * b(compute_shifted_erf(b(x * b(constant(std::numbers::sqrt2 / 2))))));
}

Expr compute_gelu_by_erf(Rounding b, const Expr& x) {
  const Expr erf = b(compute_shifted_erf(b(x / b(constant(std::numbers::sqrt2)))) - constant(1));
  return b(b(x * b(constant(1) + erf)) * constant(0.5));
}

Expr compute_gelu_by_tanh(Rounding b, const Expr& x) {
  const Expr cubic = b(x + b(b(constant(0.044715)) * b(b(square(x)) * x)));
  const Expr gate = b(constant(1) + b(tanh(b(b(constant(std::sqrt(2 / std::numbers::pi))) * cubic))));
  return b(b(x * constant(0.5)) * gate);
}

// Replaces a function whose result has 16 bits. The steps of the sigmoid serve silu too.
Fault make_stepwise_variant(Scalar function, Steps compute) {
  const auto replace = [function, compute](const FormulaSite&, const Expr& node) {
    const bool is_gated = function == Scalar::sigmoid && node->is(Scalar::silu);
    if (!is_16_bit(node->format) || !(node->is(function) || is_gated)) return Expr();
    const Rounding b{node->format};
    const Expr result = compute(b, node->args[0]);
    return is_gated ? b(node->args[0] * result) : result;
  };
  return {.name = "function-in-16-bit-steps",
          .description = "the function's steps are each rounded to 16 bits",
          .expected_verdict = Verdict::narrower,
          .rewrite = at_nodes(replace),
          .advice = "JAX and MLX do so unless the input is cast to fp32",
          .allowance = Allowance::flushed_steps,
          .may_omit_roundings = true};
}

// In fp16 only the inputs are flushed. The other formats share fp32's range, so results are too.
Fault make_flushing_variant(bool is_fp16) {
  const auto flush = [is_fp16](const FormulaSite& site, const Expr& x) {
    if ((site.dtype == Format::fp16) != is_fp16 || x->format != site.dtype || x->has_key_axis() ||
        x->rank() == 0 || !x->is<op::StageInput, op::Literal>())
      return Expr();
    const Expr is_subnormal = compare(max(x, -x), Comparison::less, constant(get_min_normal(x->format)));
    return select(is_subnormal, Rounding{x->format}(x * constant(0)), x);
  };
  return {.name = "subnormal-inputs-flushed",
          .description = "subnormal inputs are read as zero",
          .expected_verdict = Verdict::narrower,
          .rewrite = at_nodes(flush),
          .arithmetic = {.narrowing = is_fp16 ? Narrowing::nearest : Narrowing::flush_subnormals},
          .advice = "turn off the flush-to-zero mode",
          .may_omit_roundings = true};
}

// fp16 holds every bf16 weight but the few below 2^-17, and is the default of llama.cpp's converter.
Fault make_fp16_table_variant() {
  return {.name = "embedding-stored-in-fp16",
          .description = "the embedding is stored in fp16, which rounds its smallest values",
          .expected_verdict = Verdict::wider,
          .rewrite = at_kind<op::Gather>([](const FormulaSite&, const Expr& node) {
            return node->format == Format::bf16 && node->args[0]->is_weight && node->has_token_axis()
                       ? round_trip(Format::fp16, node)
                       : Expr();
          }),
          .may_omit_roundings = true};
}

Fault make_tf32_variant(Narrowing narrowing) {
  const auto has_fp32_operands = [](const Node& node) {
    return node.is<op::MatMul, op::QueryKey, op::Context>() && node.args[0]->format == Format::fp32;
  };
  return {.name = "tf32-operands",
          .description = "the operands of the products keep 10 fraction bits",
          .expected_verdict = Verdict::narrower,
          .rewrite = where_any_node(has_fp32_operands),
          .arithmetic = {.tf32 = narrowing},
          .advice = "input_precision=\"ieee\" turns it off in Triton, and allow_tf32 = False in PyTorch"};
}

Expr add_bias_after_rounding(const FormulaSite& /*site*/, const Expr& node) {
  if (node->args.size() < 3 || !is_16_bit(node->format)) return {};
  return Rounding{node->format}(node.with_args({node->args[0], node->args[1]}) + node->args[2]);
}

// A kernel that fuses two stages stores the first one rounded, and computes the second from the fp32 value.
Expr read_unrounded_input(const FormulaSite& site) {
  if (site.model == nullptr || !find_node(site.formula, &Node::is<op::Norm>)) return {};
  return replace_nodes(site.formula, [&](const Expr& leaf) {
    const Expr input = site.resolve(leaf);
    const bool is_sum = input != leaf && input->is<op::Elementwise>() && is_16_bit(input->format);
    return is_sum ? reshape(widen_to_fp32(input), leaf->shape) : Expr();
  });
}

}  // namespace

Expr divide_scores(const FormulaSite& site) {
  return at_scaled_scores([](const FormulaSite&, const Expr& scores, const Expr&, double scale) {
    return scale == 0 ? Expr() : Rounding{scores->format}(scores->args[0] / constant(1 / scale));
  })(site);
}

std::span<const Fault> list_variants() {
  using enum Verdict;
  const auto has_narrow_softmax = [](const Node& node) {
    return node.is<op::Softmax>() && is_16_bit(node.format);
  };
  const auto has_function = [](const Node& node) {
    return node.is(Scalar::sigmoid) || node.is(Scalar::tanh) || node.is(Scalar::silu) ||
           node.is(Scalar::gelu) || node.is(Scalar::gelu_tanh);
  };
  const auto has_recurrence = [](const Node& node) { return node.is<op::Wkv, op::WkvState>(); };
  const auto round_recurrence = [](const FormulaSite& site) {
    return site.formula->is<op::Wkv>() ? round_trip(site.dtype, site.formula) : site.formula;
  };
  static const std::vector<Fault> variants = {
      {"bias-after-rounding", "the product is rounded before the bias is added", wider,
       at_kind<op::MatMul>(add_bias_after_rounding)},
      {"scale-by-division", "the scores are divided by the reciprocal of their scale", wider, divide_scores},
      {.name = "input-unrounded",
       .description = "the norm reads its input before that is rounded, as a fused add and norm does",
       .expected_verdict = wider,
       .rewrite = read_unrounded_input,
       .may_omit_roundings = true},
      {.name = "chunked-recurrence",
       .description = "the error is within that of the chunked form, which sums the decays' logarithms",
       .expected_verdict = wider,
       .rewrite = where_any_node(has_recurrence),
       .allowance = Allowance::chunked_recurrence},
      make_flushing_variant(true),
      make_fp16_table_variant(),
      make_flushing_variant(false),
      make_tf32_variant(Narrowing::truncate),
      make_tf32_variant(Narrowing::nearest),
      make_tf32_variant(Narrowing::ties_away),
      make_stepwise_variant(Scalar::sigmoid, compute_logistic),
      make_stepwise_variant(Scalar::sigmoid, compute_mirrored_logistic),
      make_stepwise_variant(Scalar::gelu, compute_gelu_by_erfc),
      make_stepwise_variant(Scalar::gelu, compute_gelu_by_erf),
      make_stepwise_variant(Scalar::gelu_tanh, compute_gelu_by_tanh),
      {.name = "softmax-in-16-bit-steps",
       .description = "the softmax's steps are each rounded to 16 bits",
       .expected_verdict = narrower,
       .rewrite = where_any_node(has_narrow_softmax),
       .advice = "JAX does so unless the input is cast to fp32",
       .allowance = Allowance::softmax_in_steps},
      {.name = "softmax-sum-in-16-bits",
       .description = "the softmax's steps, and its running sum, are each rounded to 16 bits",
       .expected_verdict = narrower,
       .rewrite = where_any_node(has_narrow_softmax),
       .advice = "precise=True turns it off in MLX",
       .allowance = Allowance::softmax_with_narrow_sum},
      {.name = "function-with-absolute-error",
       .description = "the function is accurate to 2^-21 of 1, not of its value, so small results lose bits",
       .expected_verdict = narrower,
       .rewrite = where_any_node(has_function),
       .advice = "a short polynomial does that, as in ONNX Runtime, and so does 1 - 2 / (e^2x + 1)",
       .allowance = Allowance::absolute_function_error},
      {.name = "chunked-recurrence-in-16-bits",
       .description = "the error is within that of the chunked form with 16-bit products",
       .expected_verdict = narrower,
       .rewrite =
           [=](const FormulaSite& site) {
             return find_node(site.formula, has_recurrence) ? round_recurrence(site) : Expr();
           },
       .advice = "flash-linear-attention's recurrent kernels keep fp32",
       .allowance = Allowance::chunked_recurrence_in_16_bits,
       .may_omit_roundings = true},
  };
  return variants;
}

}  // namespace ulpgate
