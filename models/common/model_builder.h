#pragma once

#include <functional>

#include "core/model.h"
#include "files/checkpoint.h"

namespace ulpgate {

// The base of each family's list of stages, with the blocks that decoders share.
class ModelBuilder {
 protected:
  // The checkpoint must outlive it.
  ModelBuilder(const Checkpoint& checkpoint, Model model)
      : checkpoint_(checkpoint), model_(std::move(model)), b{model_.dtype} {}

  // Appends a stage to the current layer, and returns its reference.
  Expr add_stage(std::string_view role, const Expr& formula, const Shape& row_shape = {},
                 StageTags tags = {}) {
    return model_.add_stage(layer_, role, formula, row_shape, std::move(tags));
  }
  // A tensor of the checkpoint, in its own shape or viewed in another.
  [[nodiscard]] Expr read_stored(const std::string& name, std::optional<Shape> shape = {}) const {
    return weight(checkpoint_.tensors.at(name), std::move(shape));
  }

  // Causal attention with the roundings of PyTorch's eager code: attn.qk, attn.scores, attn.probs and
  // attn.context. A query attends to `window` + 1 keys.
  Expr add_attention(const Expr& q, const Expr& k, const Expr& v, Index window,
                     const std::function<Expr(const Expr& products)>& compute_scores);

  Expr add_layer_output(const Expr& formula, std::string feature = {});
  Expr add_final_norm(const Expr& formula);
  // The logits before a softcap.
  Expr add_raw_logits(const Expr& formula, bool is_rounding_required);
  Expr add_logits(const Expr& formula);

  static constexpr Rounding f = to_fp32;

  const Checkpoint& checkpoint_;
  Model model_;
  const Rounding b;  // to the run's format
  Index layer_ = kNoLayer;
};

}  // namespace ulpgate
