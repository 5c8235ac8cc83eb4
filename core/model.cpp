#include "core/model.h"

#include <map>
#include <ranges>
#include <set>

#include "core/error.h"
#include "core/graph.h"
#include "core/range.h"
#include "core/text.h"

namespace ulpgate {

Shape Stage::get_traced_shape(Index token_count) const {
  Shape traced = shape;
  std::erase(traced, kSummaryAxis);
  std::ranges::replace_if(traced, is_symbolic, token_count);
  return traced;
}

Expr Stage::make_reference() const {
  return Expr({.kind = op::StageInput{name, index},
               .format = format(),
               .shape = shape,
               .band = formula->has_key_axis() ? formula->band : KeyBand{}});
}

std::vector<Index> list_stage_inputs(const Expr& formula) {
  std::set<Index> inputs;
  for (const Expr& node : sort_topologically(formula)) {
    if (node->is<op::StageInput>()) inputs.insert(node->get<op::StageInput>().index);
  }
  return {inputs.begin(), inputs.end()};
}

Expr Model::add_stage(Index layer, std::string_view role, const Expr& formula, const Shape& row_shape,
                      StageTags tags) {
  std::string name = layer == kNoLayer ? std::string(role) : format_text("layers.{}.{}", layer, role);
  if (!is_symbolic(formula->row_count))
    fail("{}: shape {} has no token axis", name, describe(formula->shape));
  Shape shape = {formula->row_count};
  shape.append_range(row_shape);
  stages.push_back({std::move(name), std::string(role), layer, std::ssize(stages),
                    row_shape.empty() ? formula->shape : reshape(formula, shape)->shape, formula,
                    std::move(tags)});
  return stages.back().make_reference();
}

const Stage* Model::find_stage(const StageFilter& predicate) const {
  const auto found = std::ranges::find_if(stages, predicate);
  return found == stages.end() ? nullptr : &*found;
}

const Stage& Model::get_stage(std::string_view name) const {
  const Stage* found = find_stage([&](const Stage& stage) { return stage.name == name; });
  return found != nullptr ? *found : stages[find_name_index("stage", name, list_stage_names())];
}

const Stage& Model::get_logits() const {
  const Stage* found = find_stage(is_logits);
  if (found == nullptr) fail("{}: no stage is tagged as the logits", architecture);
  return *found;
}

std::vector<std::string> Model::list_stage_names() const {
  return stages | std::views::transform(&Stage::name) | std::ranges::to<std::vector>();
}

StageFilter Model::make_filter(const std::vector<std::string>& patterns) const {
  for (const std::string& pattern : patterns) {
    if (find_stage([&](const Stage& stage) { return matches_any({&pattern, 1}, stage.name); }) == nullptr)
      fail("no stage matches {}; did you mean {}?", pattern, find_nearest_name(pattern, list_stage_names()));
  }
  return [patterns](const Stage& stage) { return matches_any(patterns, stage.name); };
}

Index Model::count_weight_bytes() const {
  std::set<std::string> seen;
  Index byte_count = 0;
  for (const Stage& stage : stages) {
    for (const Expr& node : sort_topologically(stage.formula)) {
      const auto* stored = std::get_if<op::Stored>(&node->kind);
      if (stored != nullptr && seen.insert(stored->tensor->name).second)
        byte_count += stored->tensor->bytes();
    }
  }
  return byte_count;
}

Expr FormulaSite::resolve(const Expr& expr) const {
  return model != nullptr && expr && expr->is<op::StageInput>() ? model->get_stage(*expr).formula : expr;
}

Expr inline_stages(const Model& model, const Expr& formula, const StageFilter& selected) {
  // A stage reads only earlier ones, so one pass down finds them all and one pass up substitutes them.
  std::map<Index, Expr> inlined;
  const auto add_inputs = [&](const Expr& reader) {
    for (const Index input : list_stage_inputs(reader)) {
      if (selected(model.stages[input])) inlined[input];
    }
  };
  add_inputs(formula);
  for (auto entry = inlined.end(); entry != inlined.begin();)
    add_inputs(model.stages[(--entry)->first].formula);
  if (inlined.empty()) return formula;

  const auto substitute = [&](const Expr& node) {
    const auto found =
        node->is<op::StageInput>() ? inlined.find(model.get_stage(*node).index) : inlined.end();
    return found == inlined.end() ? Expr() : found->second;
  };
  for (auto& [index, expr] : inlined)
    expr = reshape(rewrite(model.stages[index].formula, substitute), model.stages[index].shape);
  return rewrite(formula, substitute);
}

Model compile_model(const Backend& backend, const Model& model) {
  Model compiled = model;
  for (const Stage& stage : model.stages)
    compiled.stages[stage.index].formula = backend.compile({stage.formula, model.dtype, &model, &stage});
  return compiled;
}

Expr select_columns(const Expr& formula, std::span<const Index> cols) {
  if (!formula->is_linear_map())
    fail("select_columns: the formula is {}; expected a linear map", to_text(formula));
  const Expr indices = make_index_literal(cols);
  std::vector<Expr> args = formula->args;
  for (Expr& parameter : args | std::views::drop(1)) parameter = gather(parameter, indices);
  return formula.with_args(std::move(args));
}

Expr select_head(const Expr& formula, Index head) {
  std::vector<Expr> args = formula->args;
  for (Expr& arg : args) arg = slice(arg, -2, get_block(head, 1));
  return formula.with_args(std::move(args));
}

}  // namespace ulpgate
