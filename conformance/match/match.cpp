#include "conformance/match/match.h"

#include <deque>
#include <ranges>

#include "conformance/comparison.h"
#include "conformance/match/search.h"
#include "core/error.h"
#include "core/float_environment.h"
#include "core/graph.h"
#include "ulpgate/backends.h"

namespace ulpgate {
namespace {

using match::Candidate;
using match::Reading;

constexpr std::array<std::string_view, 3> kPromptNames = {"input_ids", "attention_mask", "position_ids"};
// In a name map, between a tensor's name and its layout.
constexpr std::string_view kLayoutSeparator = " as ";

// The reading that a name map's entry states, or the usual one if it states none.
std::optional<Reading> find_reading(const Model& model, const Tensors& dump, const std::string& key,
                                    const std::string& target_name, Index token_count) {
  const std::size_t end = dump.contains(key) ? std::string::npos : key.rfind(kLayoutSeparator);
  const auto tensor = dump.find(key.substr(0, end));
  if (tensor == dump.end()) return std::nullopt;
  for (const Stage& stage : model.stages) {
    if (stage.name != target_name && stage.tags.parts.empty()) continue;
    for (const match::Target& target : match::list_targets(stage, token_count)) {
      if (target.name != target_name) continue;
      std::vector<Reading> readings = match::list_readings(model, target, token_count, {*tensor});
      for (const Reading& reading : readings) {
        if (end == std::string::npos ? reading.is_usual
                                     : key.ends_with(std::string(kLayoutSeparator) + reading.layout))
          return reading;
      }
    }
  }
  return std::nullopt;
}

// Adds a tensor for each entry of the map that states a layout.
Tensors apply_layouts(const Model& model, Tensors dump, const NameMap& names, const std::string& origin) {
  const auto ids = std::ranges::find(dump, "input_ids",
                                     [&](const auto& entry) { return apply_name_map(entry.first, names); });
  for (const auto& [key, target_name] : names) {
    if (dump.contains(key) || !key.contains(kLayoutSeparator) || ids == dump.end()) continue;
    const std::optional<Reading> reading = find_reading(model, dump, key, target_name, ids->second.size());
    if (!reading) fail("{}: has no tensor that can be read as {} for {}", origin, key, target_name);
    dump[key] = reading->to_tensor();
  }
  return dump;
}

// The one list of integers that is neither a mask nor consecutive positions.
std::string find_token_tensor(const Tensors& dump, const std::string& origin) {
  std::map<std::vector<Index>, std::string> lists;
  for (const auto& [name, tensor] : dump) {
    if ((tensor.dtype != "I64" && tensor.dtype != "I32") || tensor.shape.empty() || tensor.shape.size() > 2)
      continue;
    lists.emplace(tensor.read_integers(), name);
  }
  const auto is_index_list = [](const auto& entry) {
    const auto is_step = [](Index a, Index b) { return b == a + 1 || b <= 1; };
    return std::ranges::all_of(entry.first | std::views::pairwise_transform(is_step), std::identity());
  };
  if (lists.size() > 1) std::erase_if(lists, is_index_list);
  if (lists.size() != 1)
    fail(
        "{}: input_ids: is missing, and {} of integers could be it; dump the prompt's token ids under that "
        "name",
        origin, format_count(std::ssize(lists), "list"));
  return lists.begin()->second;
}

// Every layout has the batch first, perhaps merged with the heads or the tokens. Others are shared tables.
Tensors select_sequence(Tensors tensors, Index index, Index batch_size) {
  for (Tensor& tensor : tensors | std::views::values) {
    if (tensor.shape.empty() || tensor.shape[0] % batch_size != 0) continue;
    tensor.shape[0] /= batch_size;
    tensor.fetch = [fetch = tensor.fetch, first = index * tensor.bytes()](Range bytes) {
      return fetch(bytes.shifted(first));
    };
  }
  return tensors;
}

class SequenceMatcher {
 public:
  // `tensors` has the prompt's under their usual names.
  SequenceMatcher(const Model& model, Tensors tensors, const NameMap& pins, const std::string& origin)
      : model_(model),
        origin_(origin),
        tensors_(std::move(tensors)),
        prompt_(read_prompt(model, tensors_, origin)),
        index_(model, tensors_, prompt_) {
    for (const std::string_view name : kPromptNames) {
      if (auto entry = tensors_.extract(std::string(name))) named_.insert(std::move(entry));
    }
    for (const auto& [key, stage_name] : pins) {
      const std::optional<Reading> reading =
          find_reading(model, tensors_, key, stage_name, std::ssize(prompt_.tokens));
      const Stage* stage = model.find_stage([&](const Stage& other) { return other.name == stage_name; });
      if (!reading && tensors_.contains(key) && key != stage_name && !stage_name.empty())
        fail("{}: {}: has shape {}, and cannot be read as {}", origin, key, describe(tensors_.at(key).shape),
             stage_name);
      if (reading && stage != nullptr)
        pinned_[stage->index] = {{&pinned_readings_.emplace_back(*reading)}, 0};
    }
  }

  PortTrace match(const Progress& progress) && {
    std::optional<match::SearchResult> best;
    for (const Index first_position : prompt_.first_positions) {
      match::SearchResult result =
          match::search_stages(shift_positions(model_, first_position),
                               std::span(prompt_.tokens).subspan(prompt_.kept.begin, prompt_.kept.size()),
                               index_, pinned_, progress);
      if (!best || result.equal_count > best->equal_count) best = std::move(result);
    }
    const match::SearchResult& result = best.value();
    if (result.matches.empty())
      fail("{}: has nothing to judge: no tensor is near a stage of this model on these {}", origin_,
           format_count(prompt_.kept.size(), "token"));
    Matching matching;
    for (const auto& [index, candidate] : result.matches) {
      const std::vector<match::Target> targets =
          match::list_targets(model_.stages[index], std::ssize(prompt_.tokens));
      for (const auto& [target, reading] :
           std::views::zip(targets | std::views::drop(candidate.parts.size() > 1 ? 1 : 0), candidate.parts)) {
        named_[target.name] = reading->to_tensor();
        const bool is_plain = reading->is_usual && !matching.names.contains(reading->tensor.name);
        matching
            .names[reading->tensor.name + (is_plain ? "" : std::string(kLayoutSeparator) + reading->layout)] =
            target.name;
        matching.matches.push_back({target.name, reading->tensor.name, reading->layout, candidate.distance});
      }
    }
    if (const auto& lost = result.first_lost) {
      const Reading& nearest = *lost->second.parts[0];
      matching.first_lost = {model_.stages[lost->first].name, nearest.tensor.name, nearest.layout,
                             lost->second.distance};
    }
    PortTrace trace = adapt_dump(model_, named_, {}, origin_);
    if (!pinned_.contains(model_.get_logits().index))
      matching.other_output = find_other_output(result, trace);
    trace.matching = std::move(matching);
    return trace;
  }

 private:
  // A dump has no order, so any tensor of the logits' size might be the run's output. It cannot be if it is a
  // matched stage or a step between two.
  std::string find_other_output(const match::SearchResult& result, const PortTrace& trace) {
    const Stage& logits = model_.get_logits();
    if (!result.matches.contains(logits.index)) return "";
    const Kernels kernels;
    const Range last_row = index_.get_sampled_rows(logits);
    const Expr formula = inline_stages(model_, logits.formula, [&](const Stage& input) {
      return input.tags.is_head && !trace.stages.contains(input.index);
    });
    std::vector<Matrix> steps;
    if (std::ranges::all_of(list_stage_inputs(formula),
                            [&](Index input) { return trace.stages.contains(input); })) {
      PortSource source(trace, kernels, true);
      for (const Expr& node : sort_topologically(formula)) {
        if (node != formula && node->is_rounded() && node->shape == formula->shape)
          steps.push_back(Evaluator(kernels, source, trace.tokens).evaluate(node, last_row));
      }
    }
    for (const Reading& reading : index_.list_readings(logits)) {
      const auto is_step = [&](const Matrix& step) {
        return index_.measure_distance(logits, {{&reading}}, step) <= get_ulp(model_.dtype, 1);
      };
      const auto is_copy = [&](const auto& entry) {
        const auto is_this_tensor = [&](const Reading* part) {
          return part->tensor.name == reading.tensor.name;
        };
        if (std::ranges::any_of(entry.second.parts, is_this_tensor)) return true;
        return model_.stages[entry.first].tags.has_vocabulary_axis &&
               has_same_values(kernels, reading, *entry.second.parts[0]);
      };
      if ((reading.tensor.shape.size() == 1 || reading.tensor.shape.back() == reading.get_width()) &&
          std::ranges::none_of(result.matches, is_copy) && std::ranges::none_of(steps, is_step))
        return reading.tensor.name;
    }
    return "";
  }

  // After rounding to the run's dtype, and but for the padding.
  [[nodiscard]] bool has_same_values(const Kernels& kernels, const Reading& a, const Reading& b) const {
    const Range rows = a.rows.within(b.rows).within(prompt_.kept);
    return std::ranges::all_of(std::views::iota(rows.begin, rows.end), [&](Index row) {
      const auto read = [&](const Reading& reading) {
        return kernels.cast(
            model_.dtype,
            reading.read({row, row + 1}).slice_cols({0, model_.vocabulary_size - model_.padding_row_count}));
      };
      return count_differences(read(a), read(b)) == 0;
    });
  }

  const Model& model_;
  const std::string& origin_;
  Tensors tensors_;
  Tensors named_;
  const Prompt prompt_;
  match::CandidateIndex index_;
  std::deque<Reading> pinned_readings_;
  std::map<Index, Candidate> pinned_;
};

}  // namespace

std::vector<PortTrace> read_port_traces(const Model& model, const Dump& dump, const NameMap& names,
                                        const std::string& origin, const Progress& progress) {
  if (!dump.is_unnamed)
    return {adapt_dump(model, apply_layouts(model, dump.tensors, names, origin), names, origin)};
  const DefaultFloatEnvironment environment;
  Tensors tensors;
  NameMap pins = names;
  NameMap prompt_names;
  for (const auto& [name, tensor] : dump.tensors) {
    const std::string mapped = apply_name_map(name, names);
    const bool is_prompt = std::ranges::contains(kPromptNames, mapped);
    if (is_prompt) prompt_names[name] = mapped;
    const auto stated = names.lower_bound(name + std::string(kLayoutSeparator));
    const bool has_layout =
        stated != names.end() && stated->first.starts_with(name + std::string(kLayoutSeparator));
    if (!mapped.empty() || has_layout) (tensors[is_prompt ? mapped : name] = tensor).name = name;
    if (mapped != name || name == model.get_logits().name) pins[name] = mapped;
  }
  if (!tensors.contains("input_ids")) {
    const std::string name = find_token_tensor(tensors, origin);
    tensors["input_ids"] = tensors.at(name);
    prompt_names[name] = "input_ids";
  }
  const Shape shape = tensors.at("input_ids").shape;
  const Index batch_size = shape.size() == 2 && shape[1] > 1 ? std::max<Index>(1, shape[0]) : 1;
  std::vector<PortTrace> traces;
  for (Index i = 0; i < batch_size; ++i) {
    const std::string sequence = batch_size == 1 ? origin : format_text("{}: sequence {}", origin, i);
    Matching& matching =
        traces
            .emplace_back(SequenceMatcher(model, select_sequence(tensors, i, batch_size), pins, sequence)
                              .match(progress))
            .matching.value();
    matching.names.insert_range(prompt_names);
    for (const std::string& name : dump.tensors | std::views::keys) matching.names.emplace(name, "");
    matching.tensor_count = std::ssize(dump.tensors);
    matching.sequence_index = i;
    matching.sequence_count = batch_size;
  }
  return traces;
}

PortTrace get_only_trace(std::vector<PortTrace> traces) {
  if (traces.size() > 1) fail("the trace has {} sequences; expected one", traces.size());
  return std::move(traces.at(0));
}

}  // namespace ulpgate
