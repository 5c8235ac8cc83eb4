#include "models/common/model_builder.h"

namespace ulpgate {

Expr ModelBuilder::add_attention(const Expr& q, const Expr& k, const Expr& v, Index window,
                                 const std::function<Expr(const Expr&)>& compute_scores) {
  const Expr mask = causal_mask({window});
  const Expr products = add_stage("attn.qk", b(query_key(q, k, mask)));
  const Expr scores = add_stage("attn.scores", compute_scores(products));
  const Expr probabilities = add_stage("attn.probs", b(softmax(scores, mask)));
  return add_stage("attn.context", b(context(probabilities, v)));
}

Expr ModelBuilder::add_layer_output(const Expr& formula, std::string feature) {
  return add_stage("out", formula, {}, {.is_layer_output = true, .feature = std::move(feature)});
}

Expr ModelBuilder::add_final_norm(const Expr& formula) {
  layer_ = kNoLayer;
  return add_stage("final_norm", formula, {}, {.is_head = true});
}

Expr ModelBuilder::add_raw_logits(const Expr& formula, bool is_rounding_required) {
  return add_stage(
      "head.raw", formula, {},
      {.is_head = true, .has_vocabulary_axis = true, .is_rounding_required = is_rounding_required});
}

Expr ModelBuilder::add_logits(const Expr& formula) {
  return add_stage("logits", formula, {}, {.is_logits = true, .is_head = true, .has_vocabulary_axis = true});
}

}  // namespace ulpgate
