#include "models/common/faults.h"

#include "models/llama/llama.h"

namespace ulpgate::llama {
namespace {

// The frequencies before any scaling are 1 / base^(2i / D).
Expr drop_rope_scaling(const FormulaSite& site) {
  const Expr unscaled = find_node(site.formula, [](const Node& node) {
    return node.is(Scalar::divide) && node.args[1]->is(Scalar::pow);
  });
  return replace_nodes(site.formula, [&](const Expr& node) {
    return node->is<op::Concat>() && node->args[0] != unscaled ? concat({unscaled, unscaled}, 0) : Expr();
  });
}

Expr use_default_rope_base(const FormulaSite& /*site*/, const Expr& node) {
  constexpr double kDefaultBase = 10000;
  return match_constant(node->args[0]) == kDefaultBase ? Expr() : node.with_arg(0, constant(kDefaultBase));
}

// Gemma's gain is 1 + weight.
FaultRewrite at_gemma_gain(Expr (*replace)(const FormulaSite&, const Expr& gain)) {
  return at_kind<op::Norm>([replace](const FormulaSite& site, const Expr& node) {
    const bool is_offset = node->args.size() == 2 && node->args[1]->is(Scalar::add);
    return is_offset ? node.with_arg(1, replace(site, node->args[1])) : Expr();
  });
}

// The operands are Gemma's embedding rows and its scale.
FaultRewrite at_embedding_scale(Expr (*replace)(const Expr& product)) {
  return at_roles({"embed"}, at_scalar(Scalar::multiply, [replace](const FormulaSite&, const Expr& node) {
                    return replace(node);
                  }));
}

}  // namespace

std::span<const Fault> list_faults() {
  using enum Verdict;
  static const std::vector<Fault> faults = {
      {"rope-scaling-ignored", "the config's RoPE scaling is not applied", wrong,
       at_roles({"rope.angle"}, drop_rope_scaling)},
      {"rope-base-default", "RoPE's base is 10000, not the config's rope_theta", wrong,
       at_scalar(Scalar::pow, use_default_rope_base)},
      {"qk-norm-missing", "queries and keys are not normalized", wrong,
       at_roles({"attn.q_norm", "attn.k_norm"},
                [](const FormulaSite& site) { return find_node(site.formula, &Node::is<op::StageInput>); })},
      {"gain-offset-missing", "the norm's gain is the stored weight, not 1 + weight", wrong,
       at_gemma_gain([](const FormulaSite&, const Expr& gain) { return gain->args[1]; })},
      {"gain-offset-narrowed", "the norm's 1 + weight is rounded to 16 bits", wrong,
       at_gemma_gain([](const FormulaSite& site, const Expr& gain) { return gain.with_format(site.dtype); })},
      {"embedding-scale-missing", "the embedding is not multiplied by sqrt(hidden_size)", wrong,
       at_embedding_scale([](const Expr& product) { return product->args[0]; })},
      {"embedding-scale-in-fp32",
       "sqrt(hidden_size) is not rounded to 16 bits before it scales the embedding", wider,
       at_embedding_scale([](const Expr& product) {
         return product.with_arg(1, product->args[1].with_format(Format::fp32));
       })},
      make_swapped_gate_fault(),
  };
  return faults;
}

}  // namespace ulpgate::llama
