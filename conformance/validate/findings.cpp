#include <nlohmann/json.hpp>
#include <ranges>

#include "conformance/validate/inspection.h"

// One fault often breaks several rules, or one rule for many tensors.
namespace ulpgate {
namespace {

std::string get_layer(const std::string& name) {
  const std::optional<LayerName> layer = split_layer_name(name);
  return layer ? format_text("{}.{}", layer->stack, layer->index) : "";
}

// Replaces the findings of a rule on whole layers by one.
void merge_layers(const Checkpoint& checkpoint, const std::string& rule, bool is_missing,
                  Problems& findings) {
  std::set<std::string> subjects;
  std::map<std::string, Index> counts_by_layer;
  for (const Problem& finding : findings) {
    if (finding.rule != rule) continue;
    subjects.insert(finding.subject);
    ++counts_by_layer[get_layer(finding.subject)];
  }
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (!is_missing && subjects.contains(tensor.name)) continue;
    counts_by_layer.erase(get_layer(name));
    counts_by_layer.erase(get_layer(tensor.name));
  }
  std::map<std::string, std::set<Index>> indices_by_stack;
  std::string file;
  std::erase_if(findings, [&](const Problem& finding) {
    const std::optional<LayerName> layer = split_layer_name(finding.subject);
    if (finding.rule != rule || !layer || counts_by_layer[get_layer(finding.subject)] < 2) return false;
    indices_by_stack[std::string(layer->stack)].insert(layer->index);
    file = finding.file;
    return true;
  });
  for (const auto& [stack, indices] : indices_by_stack) {
    findings.push_back({rule, file, format_text("{}.{}", stack, *indices.begin()),
                        format_text("every tensor of layer{} {} is {}", indices.size() > 1 ? "s" : "",
                                    format_ranges(std::ranges::to<std::vector>(indices)),
                                    is_missing                    ? "missing"
                                    : rule == "tensor-unexpected" ? "beyond the config's layers"
                                                                  : "absent from the source")});
  }
}

// If no tensor has an extent that the config gives several, then the config is what is wrong.
void merge_shapes(const Inspection& inspection, Problems& findings) {
  std::map<Index, std::vector<const Tensor*>> wrong_tensors;  // by the expected extent
  std::map<Index, std::set<Index>> actual_extents;
  for (const auto& [name, spec] : inspection.table) {
    const auto tensor = inspection.checkpoint.tensors.find(name);
    if (tensor == inspection.checkpoint.tensors.end() || tensor->second.shape.size() != spec.shape.size())
      continue;
    for (const auto [expected, actual] : std::views::zip(spec.shape, tensor->second.shape)) {
      actual_extents[expected].insert(actual);
      if (expected != actual) wrong_tensors[expected].push_back(&tensor->second);
    }
  }
  for (const auto& [field, value] : inspection.checkpoint.config->items()) {
    const Index expected = value.is_number_integer() && field.ends_with("_size") ? value.get<Index>() : -1;
    if (wrong_tensors[expected].size() < 2 || actual_extents[expected].size() > 1) continue;
    const auto names =
        std::ranges::to<std::set>(wrong_tensors[expected] | std::views::transform(&Tensor::name));
    if (std::erase_if(findings, [&](const Problem& finding) {
          return finding.rule == "tensor-shape" && names.contains(finding.subject);
        }) == 0)
      continue;
    findings.push_back({"tensor-shape", inspection.checkpoint.config_file, field,
                        format_text("is {}, but all {} tensors that it sizes have {}, such as {}", expected,
                                    names.size(), *actual_extents[expected].begin(), *names.begin())});
  }
}

// A tensor or field keeps its first error alone, and its warnings only if it has no error.
void keep_first_errors(Validation& result) {
  const auto is_error = [&](const Problem& finding) {
    return result.get_rule(finding).severity == Severity::error;
  };
  std::set<std::string> failed;
  for (const Problem& finding : result.findings) {
    if (is_error(finding)) failed.insert(finding.subject);
  }
  std::set<std::string> reported;
  std::erase_if(result.findings, [&](const Problem& finding) {
    return !finding.subject.empty() && failed.contains(finding.subject) &&
           !(is_error(finding) && reported.insert(finding.subject).second);
  });
}

}  // namespace

void merge_findings(const Inspection& exported, Validation& result) {
  Problems& findings = result.findings;
  keep_first_errors(result);
  const bool has_other_layer_count = std::ranges::any_of(findings, [](const Problem& finding) {
    return finding.rule == "config-changed" && is_layer_count_field(finding.subject);
  });
  for (const auto& [rule, is_missing] : {std::pair("tensor-missing", true),
                                         {"source-tensor-missing", true},
                                         {"tensor-unexpected", false},
                                         {"source-tensor-absent", false}}) {
    merge_layers(exported.checkpoint, rule, is_missing, findings);
    std::erase_if(findings, [&](const Problem& finding) {
      return has_other_layer_count && finding.rule == rule &&
             get_layer(finding.subject + ".") == finding.subject;
    });
  }
  merge_shapes(exported, findings);
  keep_first_errors(result);
}

}  // namespace ulpgate
