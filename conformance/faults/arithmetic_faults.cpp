// Faults of rounding, of linear maps and of activation functions.

#include <cmath>
#include <numbers>

#include "conformance/faults/operator_faults.h"

namespace ulpgate {
namespace {

using enum Verdict;

Expr approximate_gelu_by_tanh(const FormulaSite& /*site*/, const Expr& node) {
  const Expr& x = node->args[0];
  const Expr cubic = f(x + f(constant(0.044715) * f(f(square(x)) * x)));
  const Expr gate = f(constant(1) + f(tanh(f(constant(std::sqrt(2 / std::numbers::pi)) * cubic))));
  return Rounding{node->format}(f(constant(0.5) * x) * gate);
}

// The evaluator passes a bias as the last term of the sum, which a fault that drops products must keep.
Expr separate_bias(const Expr& node) {
  if (!node->is<op::MatMul>() || node->args.size() < 3) return {};
  return Rounding{node->format}(f(linear(node->args[0], node->args[1])) + node->args[2]);
}

}  // namespace

Expr widen_to_fp32(const Expr& formula) {
  return rewrite(formula, [](const Expr& node) {
    return node->is_rounded() && !node->is_weight && is_16_bit(node->format) ? node.with_format(Format::fp32)
                                                                             : Expr();
  });
}

void add_rounding_faults(std::vector<Fault>& faults) {
  const auto add = [&](std::string name, std::string description, Verdict verdict, Narrowing narrowing,
                       std::string operator_name) {
    const FaultRewrite applies = where_any_node([narrowing](const Node& node) {
      return node.is_rounded() && (narrowing == Narrowing::flush_subnormals ? node.format == Format::fp16
                                                                            : is_16_bit(node.format));
    });
    faults.push_back({std::move(name),
                      std::move(description),
                      verdict,
                      applies,
                      {.narrowing = narrowing},
                      std::move(operator_name)});
  };
  add("truncation", "results are cut to 16 bits, not rounded to nearest", wrong, Narrowing::truncate,
      "linear");
  add("ties-away", "ties are rounded away from zero, not to even", wrong, Narrowing::ties_away, "linear");
  add("double-rounding", "results are rounded to fp32 and then to 16 bits", conforming,
      Narrowing::through_fp32, "linear");
  add("flushed-subnormals", "fp16 subnormals are flushed to zero", wrong, Narrowing::flush_subnormals,
      "silu");
  add("negative-zero-lost", "-0 becomes +0", conforming, Narrowing::unsigned_zero, "silu");

  faults.push_back({"loss-in-16-bits", "the loss is rounded to 16 bits", wrong,
                    at_kind<op::Loss>([](const FormulaSite& site, const Expr& node) {
                      return round_trip(site.dtype, node);
                    })});
}

void add_linear_faults(std::vector<Fault>& faults) {
  const auto add = [&](std::string name, std::string description, Summation summation,
                       Verdict verdict = wrong) {
    const FaultRewrite has_products =
        where_any_node([](const Node& node) { return node.is<op::MatMul, op::QueryKey>(); });
    const bool drops_terms =
        summation == Summation::dropped_tail || summation == Summation::dropped_last_term;
    const auto apply_fault = [has_products, drops_terms](const FormulaSite& site) {
      const Expr formula = has_products(site);
      return formula && drops_terms ? rewrite(formula, separate_bias) : formula;
    };
    faults.push_back(
        {std::move(name), std::move(description), verdict, apply_fault, Arithmetic{summation}, "linear"});
  };
  add("16-bit-accumulator", "the running sum is rounded to 16 bits after every term",
      Summation::narrow_accumulator);
  add("16-bit-block-accumulator", "the running sum is rounded to 16 bits after every 16 terms",
      Summation::narrow_block_accumulator);
  add("16-bit-split-k", "the partial sums of split-K are rounded to 16 bits", Summation::narrow_split_k,
      narrower);
  add("dropped-tail", "the terms past the last multiple of 32 are left out", Summation::dropped_tail);
  add("dropped-last-term", "the last term of each sum is left out", Summation::dropped_last_term);

  faults.push_back({"bias-missing", "the linear map's bias is not added", wrong,
                    at_kind<op::MatMul>([](const FormulaSite&, const Expr& node) {
                      return node->args.size() == 3 ? node.with_args({node->args[0], node->args[1]}) : Expr();
                    })});
}

void add_activation_faults(std::vector<Fault>& faults) {
  faults.push_back({"fp32-activations",
                    "the stage keeps fp32 where the contract rounds to 16 bits",
                    wider,
                    [](const FormulaSite& site) {
                      const bool applies =
                          site.formula->is<op::Elementwise>() && is_16_bit(site.formula->format);
                      return applies ? widen_to_fp32(site.formula) : Expr();
                    },
                    {},
                    "silu"});
  faults.push_back({"gelu-by-tanh",
                    "gelu is the tanh approximation, not the erf form",
                    wrong,
                    at_scalar(Scalar::gelu, approximate_gelu_by_tanh),
                    {},
                    "gelu"});
  faults.push_back({"gelu-by-erf", "gelu is the erf form, not the tanh approximation", wrong,
                    at_scalar(Scalar::gelu_tanh, [](const FormulaSite&, const Expr& node) {
                      return node.with_kind(op::Elementwise{Scalar::gelu});
                    })});
}

}  // namespace ulpgate
