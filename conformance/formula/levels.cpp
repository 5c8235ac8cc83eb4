#include "conformance/formula/levels.h"

#include <map>
#include <ranges>
#include <set>

#include "core/graph.h"
#include "core/text.h"

namespace ulpgate::formula {
namespace {

bool is_product(const Node& node) { return node.is<op::MatMul>(); }

bool is_fp32_step(const Node& node) {
  return node.is_rounded() && node.format == Format::fp32 && !node.is(Scalar::cast);
}

// Replaces the node under any changes of shape or format.
Expr rewrite_source(const Expr& expr, const std::function<Expr(const Expr&)>& replace) {
  if (expr->is<op::Reshape, op::Permute>() || expr->is(Scalar::cast))
    return expr.with_arg(0, rewrite_source(expr->args[0], replace));
  return replace(expr);
}

// FlashAttention's backward pass takes Σ_k P_k·(dO·V_k) as dO·O, with the stored output O = Σ_k P_k·V_k. O's
// rounding has the effect of one of V, which is made to round by a factor far below its ULP.
Expr round_saved_output(const Expr& terms, Format format) {
  const std::array factors = match_binary(terms, Scalar::multiply);
  for (std::size_t i = 0; i < factors.size() && factors[0]; ++i) {
    bool is_probability = false;
    rewrite_source(factors[1 - i], [&](const Expr& source) {
      is_probability = source->is<op::Softmax>();
      return source;
    });
    if (!is_probability) continue;
    return terms.with_arg(i, rewrite_source(factors[i], [&](const Expr& source) {
                            if (!is_product(*source)) return source;
                            return source.with_arg(1,
                                                   Rounding{format}(source->args[1] * constant(1 + 0x1p-22)));
                          }));
  }
  return terms;
}

// Roundings that fused kernels add to the formula's, and that cost no more than those.
Expr add_usual_roundings(const Expr& formula, Format format) {
  return rewrite(formula, [&](const Expr& node) -> Expr {
    if (node->is<op::MatMul, op::Norm>() && node->args.size() == 3)
      return Rounding{node->format}(node.with_args({node->args[0], node->args[1]}).with_format(format) +
                                    node->args[2]);
    if (node->is(Scalar::add) && node->format == format && is_product(*node->args[0]) &&
        is_fp32_step(*node->args[0]))
      return node.with_arg(0, node->args[0].with_format(format));
    if (node->is<op::Reduce>() &&
        find_node(node, [](const Node& source) { return source.is<op::Softmax>(); }))
      return node.with_arg(0, rewrite_source(node->args[0], [&](const Expr& terms) {
                             return round_saved_output(terms, format);
                           }));
    return {};
  });
}

// The longest chain of fp32 additions. A long one is a loop's accumulator.
Index count_chained_additions(const Expr& formula) {
  std::map<const Node*, Index> counts;
  for (const Expr& node : sort_topologically(formula)) {
    Index count = 0;
    for (const Expr& arg : node->args) count = std::max(count, counts[&*arg]);
    counts[&*node] = count + (node->is(Scalar::add) && is_fp32_step(*node) ? 1 : 0);
  }
  return counts[&*formula];
}

// All but the steps that lead to a sine or cosine.
Expr narrow_steps(const Expr& formula, Format format) {
  std::set<const Node*> kept;
  for (const Expr& node : sort_topologically(formula) | std::views::reverse) {
    if (kept.contains(&*node) || node->is(Scalar::sin) || node->is(Scalar::cos)) {
      for (const Expr& arg : node->args) kept.insert(&*arg);
    }
  }
  return rewrite(formula, [&](const Expr& node) {
    return is_fp32_step(*node) && !kept.contains(&*node) ? node.with_format(format) : Expr();
  });
}

}  // namespace

std::vector<Level> list_levels(const Expr& formula) {
  constexpr Index kMaxChainLength = 8;
  std::vector<Level> levels = {{Verdict::conforming, "", ""}};
  const bool has_product = static_cast<bool>(find_node(formula, is_product));
  const Expr narrow = find_node(formula, [](const Node& node) { return is_16_bit(node.format); });
  const Format format = narrow ? narrow->format : Format::fp32;
  if (narrow && (has_product || add_usual_roundings(formula, format) != formula)) {
    levels.push_back(
        {Verdict::wider, "", "", {.operand_values = get_value_set(format)}, [=](const Expr& expr) {
           return add_usual_roundings(expr, format);
         }});
  }
  // Hopper's tensor cores, and Ada's.
  for (const Accumulator accumulator :
       {Accumulator{32, 13, 128}, {32, 13}, {32, 13, 64}, {32, 13, 32}, {16, 13}}) {
    if (!has_product) break;
    const Index interval = accumulator.promotion_interval;
    levels.push_back({Verdict::narrower,
                      "13-bit-fp8-sums",
                      format_text("products of fp8 codes are added in 13 bits, {}",
                                  interval > 0 ? format_text("and promoted to fp32 every {} terms", interval)
                                               : "with no promotion to fp32"),
                      {.fp8_accumulator = accumulator}});
  }
  if (has_product && !narrow) {
    levels.push_back({Verdict::narrower,
                      "tf32-operands",
                      "the operands of a matrix product keep 10 fraction bits",
                      {.operand_values = ValueSet{11, -126, 127, 0x1.ffcp127}}});
  }
  // The error of a phase or of an accumulator grows with the sequence, so neither may be narrow.
  if (narrow && find_node(formula, is_fp32_step) && count_chained_additions(formula) <= kMaxChainLength) {
    levels.push_back({Verdict::narrower,
                      "formula-in-16-bit-steps",
                      format_text("steps that the formula has in fp32 are rounded to {}", get_name(format)),
                      {},
                      [=](const Expr& expr) { return narrow_steps(expr, format); }});
  }
  return levels;
}

}  // namespace ulpgate::formula
