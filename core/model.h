#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/expression.h"

namespace ulpgate {

inline constexpr Index kNoLayer = -1;

// Some columns of a stage, which a port may dump separately.
struct StagePart {
  std::vector<std::string> names;  // the names that ports give it, most preferred first
  Shape shape;                     // without the token axis
};

// What the commands need to know of a stage, so that they never depend on its name.
struct StageTags {
  bool is_logits = false;
  bool is_layer_output = false;
  bool is_head = false;  // follows the last layer, so an engine may compute only the last position
  bool has_vocabulary_axis = false;   // an engine may cut off or mask the padding
  bool is_rounding_required = false;  // by the config, so a wider result is wrong
  std::string feature = {};           // what only such a stage exercises, such as "a halving layer"
  std::vector<StagePart> parts = {};
};

// A named tensor of a forward pass, and its formula over earlier stages.
struct Stage {
  std::string name;  // "layers.3." and the role, or outside the layers the role alone
  std::string role;
  Index layer = kNoLayer;
  Index index = 0;  // in the model
  Shape shape;      // the formula's, or another with the same rows
  Expr formula;
  StageTags tags = {};

  [[nodiscard]] Format format() const { return formula->format; }
  // The shape in a trace of this many tokens.
  [[nodiscard]] Shape get_traced_shape(Index token_count) const;
  // The leaf by which later formulas read this stage.
  [[nodiscard]] Expr make_reference() const;
};

using StageFilter = std::function<bool(const Stage&)>;

inline bool select_all_stages(const Stage& /*stage*/) { return true; }
inline bool is_logits(const Stage& stage) { return stage.tags.is_logits; }

// The indices of the stages that a formula reads, in the model's order.
std::vector<Index> list_stage_inputs(const Expr& formula);

struct Model {
  std::string architecture;  // the config's model_type
  Format dtype = Format::bf16;
  Index vocabulary_size = 0;
  Index layer_count = 0;
  Index padding_row_count = 0;     // at the end of the vocabulary, which no tokenizer produces
  std::vector<Stage> stages = {};  // in execution order

  // Appends a stage and returns its reference. `row_shape` regroups the axes after the first.
  Expr add_stage(Index layer, std::string_view role, const Expr& formula, const Shape& row_shape = {},
                 StageTags tags = {});
  // Null if there is no such stage.
  [[nodiscard]] const Stage* find_stage(const StageFilter& predicate) const;
  // Fails, suggesting the nearest name, if there is none.
  [[nodiscard]] const Stage& get_stage(std::string_view name) const;
  // The stage that a leaf reads.
  [[nodiscard]] const Stage& get_stage(const Node& leaf) const {
    return stages[leaf.get<op::StageInput>().index];
  }
  [[nodiscard]] const Stage& get_logits() const;
  [[nodiscard]] std::vector<std::string> list_stage_names() const;
  // Selects the stages whose names match one of the shell-style patterns, or all if there are none. Fails on
  // a pattern that matches nothing.
  [[nodiscard]] StageFilter make_filter(const std::vector<std::string>& patterns) const;
  // The bytes of the stored tensors that the formulas read.
  [[nodiscard]] Index count_weight_bytes() const;
};

// A formula, and where it occurs.
struct FormulaSite {
  Expr formula;
  Format dtype;                  // of the run, or of a single call's first input
  const Model* model = nullptr;  // both null for a single call
  const Stage* stage = nullptr;

  // The formula of the stage that a leaf reads; any other expression as it is.
  [[nodiscard]] Expr resolve(const Expr& expr) const;
};

// The formula with the selected stages' own formulas substituted for its references to them, recursively.
Expr inline_stages(const Model& model, const Expr& formula, const StageFilter& selected);

// The model as a back end runs it.
Model compile_model(const Backend& backend, const Model& model);

// The listed columns of a linear map, at a proportional cost.
Expr select_columns(const Expr& formula, std::span<const Index> cols);

// A recurrence or its state, for one head alone.
Expr select_head(const Expr& formula, Index head);

}  // namespace ulpgate
