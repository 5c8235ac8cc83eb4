#include "reports/stages_report.h"

#include "core/graph.h"
#include "core/text.h"
#include "reports/json_parts.h"

namespace ulpgate {
namespace {

std::vector<std::string> list_input_names(const Model& model, const Stage& stage) {
  const auto reads_tokens = [](const Node& node) { return node.is<op::TokenIds, op::Loss>(); };
  std::vector<std::string> names;
  for (const Index input : list_stage_inputs(stage.formula)) names.push_back(model.stages[input].name);
  if (find_node(stage.formula, reads_tokens)) names.emplace_back("input_ids");
  return names;
}

// With "T" for the axes of tokens and keys.
ResultJson list_axes(const Stage& stage) {
  ResultJson axes = ResultJson::array();
  for (const Index extent : stage.get_traced_shape(kTokenAxis))
    axes.push_back(extent == kTokenAxis ? ResultJson("T") : ResultJson(extent));
  return axes;
}

}  // namespace

Document make_stages_document(const Model& model, const StageFilter& selected) {
  Document document{"ulpgate stages", std::nullopt, {}};
  for (const Stage& stage : model.stages) {
    if (!selected(stage)) continue;
    std::vector<std::string> axes;
    for (const ResultJson& axis : list_axes(stage)) axes.push_back(axis.is_string() ? "T" : axis.dump());
    const std::vector<std::string> inputs = list_input_names(model, stage);
    document.add(
        Paragraph{format_text("{}  [{}] {}{}{}", stage.name, join(axes, ", "), get_name(stage.format()),
                              inputs.empty() ? "" : "  from ", join(inputs, ", "))});
    document.add(Listing{{"= " + to_text(stage.formula)}});
  }
  document.conclude(
      "b, h and f each round an exact value once, to nearest even, into bf16, fp16 and fp32. T is the number "
      "of tokens.");
  return document;
}

std::string make_stages_json(const Model& model, const StageFilter& selected) {
  ResultJson json = make_result_header("stages", Outcome::pass, {});
  json["stages"] = ResultJson::array();
  for (const Stage& stage : model.stages) {
    if (!selected(stage)) continue;
    json["stages"].push_back({{"name", stage.name},
                              {"shape", list_axes(stage)},
                              {"format", get_name(stage.format())},
                              {"inputs", list_input_names(model, stage)},
                              {"formula", to_text(stage.formula)}});
  }
  return to_text(json);
}

}  // namespace ulpgate
