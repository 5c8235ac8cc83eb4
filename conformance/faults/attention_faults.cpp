#include <cmath>

#include "conformance/faults/operator_faults.h"

namespace ulpgate {
namespace {

FaultRewrite change_window(Index (*get_window)(Index)) {
  return [get_window](const FormulaSite& site) {
    const Expr masked = find_node(
        site.formula, [](const Node& node) { return node.is<op::Softmax>() && node.has_key_axis(); });
    if (!masked || masked->band.window == kNoWindow) return Expr();
    const KeyBand band{get_window(masked->band.window), masked->band.first_position};
    if (band.window < 0) return Expr();
    // A longer window needs scores that the contract does not keep, so they are computed again.
    const bool recomputes = site.model != nullptr && band.window > masked->band.window;
    const Expr formula = recomputes
                             ? inline_stages(*site.model, site.formula,
                                             [](const Stage& input) { return input.formula->has_key_axis(); })
                             : site.formula;
    return replace_nodes(
        formula, [&](const Expr& node) { return node->is<op::BandMask>() ? causal_mask(band) : Expr(); });
  };
}

Expr replace_scale(const Expr& scores, double scale) {
  const Expr replacement = constant(scale);
  return match_constant(replacement) == match_constant(scores->args[1]) ? Expr()
                                                                        : scores.with_arg(1, replacement);
}

Expr scale_query_first(const FormulaSite& site, const Expr& /*scores*/, const Expr& products, double scale) {
  return products.with_arg(0, Rounding{site.dtype}(products->args[0] * constant(scale)));
}

Expr scale_by_head_size(const FormulaSite& /*site*/, const Expr& scores, const Expr& products,
                        double /*scale*/) {
  return replace_scale(scores, 1 / std::sqrt(static_cast<double>(products->args[0]->shape.back())));
}

Expr narrow_scale(const FormulaSite& site, const Expr& scores, const Expr& /*products*/, double scale) {
  return scores.with_arg(1, Rounding{site.dtype}(constant(scale)));
}

Expr cache_keys_in_fp16(const FormulaSite& site, const Expr& node) {
  return site.dtype == Format::fp16 ? Expr() : node.with_arg(1, round_trip(Format::fp16, node->args[1]));
}

// Query head h reads key head h mod n, not h / (heads / n).
Expr tile_key_heads(const FormulaSite& /*site*/, const Expr& node) {
  if (!node->is<op::QueryKey, op::Context>()) return {};
  const Expr& shared = node->args[1];
  const Index group_size = node->shape[1] / shared->shape[1];
  return group_size == 1 || shared->shape[1] == 1
             ? Expr()
             : node.with_arg(1, concat(std::vector(group_size, shared), 1));
}

}  // namespace

void add_attention_faults(std::vector<Fault>& faults) {
  const auto add = [&](std::string name, std::string description, FaultRewrite rewrite) {
    faults.push_back(
        {std::move(name), std::move(description), Verdict::wrong, std::move(rewrite), {}, "attention"});
  };
  add("window-one-short", "the sliding window holds one key too few",
      change_window([](Index window) { return window - 1; }));
  add("window-one-long", "the sliding window holds one key too many",
      change_window([](Index window) { return window + 1; }));
  add("window-ignored", "a local layer attends to every earlier key",
      change_window([](Index) { return kNoWindow; }));
  add("kv-heads-tiled", "query heads read the shared key and value heads in rotation, not in runs",
      at_nodes(tile_key_heads));
  add("fp16-key-cache", "keys pass through an fp16 cache, which alters tiny ones",
      at_kind<op::QueryKey>(cache_keys_in_fp16));
  add("query-scaled-first", "the query is scaled, and rounded, before its product with the keys",
      at_scaled_scores(scale_query_first));
  add("scale-by-head-size", "scores are scaled by 1/sqrt(head size), not by the model's own scale",
      at_scaled_scores(scale_by_head_size));
  add("scale-narrowed", "the scale of the scores is rounded to 16 bits", at_scaled_scores(narrow_scale));
}

}  // namespace ulpgate
