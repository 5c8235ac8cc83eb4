#include "conformance/validate/validate.h"

#include <nlohmann/json.hpp>

#include "conformance/cases.h"
#include "conformance/provenance.h"
#include "conformance/range_tracker.h"
#include "conformance/validate/inspection.h"
#include "core/float_environment.h"
#include "core/layout.h"
#include "core/text.h"
#include "files/weights_files.h"
#include "ulpgate/backends.h"

namespace ulpgate {
namespace {

constexpr Index kForwardTokens = 16;

// A value that a format cannot state is taken to be the other checkpoint's.
void complete_config(Checkpoint& checkpoint, const Checkpoint& other) {
  const Family* family = find_family(checkpoint);
  if (!checkpoint.config_is_derived || family == nullptr || family != find_family(other)) return;
  Json config = *checkpoint.config;
  for (const std::string& field : family->list_unstated_fields()) {
    if (!config.contains(field) && other.config->contains(field)) config[field] = other.config->at(field);
  }
  checkpoint.config = std::make_shared<Json>(std::move(config));
}

bool can_run(const Inspection& inspection) {
  return inspection.has_valid_config &&
         std::all_of(inspection.table.begin(), inspection.table.end(), [&](const auto& entry) {
           const auto found = inspection.checkpoint.tensors.find(entry.first);
           return found == inspection.checkpoint.tensors.end()
                      ? !entry.second.is_required
                      : found->second.format() && found->second.shape == entry.second.shape;
         });
}

// Returns the logits, and leaves the ranges in `result`.
Matrix run_with_ranges(const Model& model, std::span<const Index> tokens, const Progress& progress,
                       Validation& result) {
  const Kernels kernels;
  Forward pass(model, tokens, kernels, {.progress = progress});
  RangeTracker tracker(model, tokens, pass);
  std::vector<Matrix> logits;
  while (const std::optional<StageRows> rows = pass.next()) {
    tracker.add(*rows);
    if (is_logits(*rows->stage)) logits.push_back(rows->value);
  }
  result.ranges = tracker.ranges();
  return stack_rows(logits);
}

void run_forward(const Inspection& inspection, const Inspection* source, const ValidateOptions& options,
                 Validation& result) {
  const Kernels kernels;
  const bool is_compared = source != nullptr && source->family == inspection.family && can_run(*source);
  // A GGUF file has no dtype. In the source's, their logits can be equal; but an overflow is then not its
  // own.
  RunOptions run = inspection.options;
  if (is_compared && inspection.checkpoint.gguf) run.dtype = source->dtype;
  Model model = load_model(inspection.checkpoint, run);
  const std::vector<Index> tokens = make_seeded_prompt(model, kForwardTokens, 0);
  Matrix logits = run_with_ranges(model, tokens, options.progress, result);
  if (result.ranges->first_overflow() && model.dtype != inspection.dtype) {
    model = load_model(inspection.checkpoint, inspection.options);
    logits = run_with_ranges(model, tokens, options.progress, result);
  }
  if (const std::optional<Overflow> overflow = result.ranges->first_overflow()) {
    std::string message =
        format_text("is {} at token {}, channel {} of a seeded prompt in {}", overflow->value,
                    overflow->token, overflow->channel, get_name(model.dtype));
    const std::string advice = inspection.family->advise_on_overflow(
        {"", inspection.checkpoint, inspection.options, tokens}, kernels, options.progress);
    if (!advice.empty()) message += "; " + advice;
    result.findings.push_back({model.dtype == Format::fp16 ? "forward-overflow" : "forward-non-finite",
                               inspection.checkpoint.path, overflow->stage, message});
  }

  if (!is_compared) return;
  run = source->options;
  if (inspection.checkpoint.config_is_derived || source->checkpoint.config_is_derived)
    run.dtype = model.dtype;
  const Model original = load_model(source->checkpoint, run);
  if (original.vocabulary_size != model.vocabulary_size) return;
  const Matrix expected =
      run_to_tensors(original, tokens, kernels, {.selected = is_logits, .progress = options.progress})
          .at(original.get_logits().name)
          .read();
  result.drift.emplace(tokens, Sampling{}).add(0, expected, logits);
}

// A weights file that stands alone is not missing a config: it never had one.
Checkpoint open_with_optional_config(const std::filesystem::path& path, Problems& problems) {
  Checkpoint opened = open_checkpoint(path, problems);
  if (!opened.config_is_derived && std::filesystem::is_regular_file(path) && !is_present(opened.config_file))
    std::erase_if(problems, [&](const Problem& problem) { return problem.file == opened.config_file; });
  return opened;
}

void list_unchecked_parts(const Inspection& inspection, Validation& result) {
  const Checkpoint& checkpoint = inspection.checkpoint;
  if (inspection.table.empty()) {
    result.unchecked.push_back(format_text("the tensors' names and shapes, since {}",
                                           inspection.family != nullptr ? "the config does not determine them"
                                           : checkpoint.config->empty() ? "there is no config to read"
                                           : checkpoint.gguf ? "ulpgate does not know this architecture"
                                                             : "ulpgate does not know this model_type"));
  }
  if (!std::filesystem::is_directory(checkpoint.path)) return;
  std::vector<std::string> other_files;
  for (const std::filesystem::path& file : list_weights_files(checkpoint.path)) {
    if (!std::ranges::contains(checkpoint.files, file)) other_files.push_back(file.filename().string());
  }
  if (!other_files.empty())
    result.unchecked.push_back("the directory's other files: " + join(other_files, ", "));
}

// A config or tokenizer that contradicts itself as the source's does is no fault of the export.
void downgrade_inherited_findings(const Inspection& source, Problems& findings) {
  Problems inherited;
  check_consistency(source, inherited);
  for (Problem& finding : findings) {
    const auto is_same = [&](const Problem& other) {
      return other.rule == finding.rule && other.subject == finding.subject &&
             other.message == finding.message;
    };
    if (finding.rule != "tensor-missing" && std::ranges::any_of(inherited, is_same))
      finding.rule = "source-inconsistent";
  }
}

// A converter takes the id from the tokenizer or from either config.
void compare_end_ids(const Inspection& exported, const Inspection& source, Problems& findings) {
  const std::set<Index> ids = exported.list_end_ids();
  std::set<Index> source_ids = source.list_end_ids();
  if (const std::optional<Index> id = source.vocabulary->find_end_id()) source_ids.insert(*id);
  if (source_ids.empty() || std::ranges::includes(source_ids, ids)) return;
  findings.push_back(
      {"tokenizer-changed", exported.checkpoint.config_file, "tokenizer.ggml.eos_token_id",
       format_text("is {}, but the source ends a text with {}", join(ids, ", "), join(source_ids, " or "))});
}

void compare_with_source(const Inspection& exported, const Inspection& source, const Progress& progress,
                         Validation& result) {
  downgrade_inherited_findings(source, result.findings);
  if (!compare_configs(exported, source, result)) return;
  if (exported.vocabulary && source.vocabulary) {
    compare_vocabularies(*exported.vocabulary, *source.vocabulary, result.findings);
    if (exported.checkpoint.gguf) compare_end_ids(exported, source, result.findings);
  } else if (source.vocabulary) {
    result.unchecked.emplace_back("the tokenizer, which only the source has");
  }
  std::erase_if(result.findings,
                [&](const Problem& problem) { return result.get_rule(problem).is_superseded_by_source; });
  compare_tensors(exported, source, progress, result);
}

}  // namespace

Validation validate(const std::filesystem::path& path, const ValidateOptions& options) {
  const DefaultFloatEnvironment environment;
  Validation result;
  result.rules = list_rules();
  result.provenance.inputs = {{"model", path.string()}};
  result.is_strict = options.is_strict;
  Checkpoint checkpoint = open_with_optional_config(path, result.findings);
  result.findings.append_range(checkpoint.loader_problems);
  if (find_family(checkpoint) != nullptr) check_run_options(checkpoint, options.run);
  std::optional<Inspection> source;
  if (!options.source.empty()) {
    Problems source_problems;
    Checkpoint original = open_with_optional_config(options.source, source_problems);
    fail_on_first(source_problems);
    complete_config(checkpoint, original);
    complete_config(original, checkpoint);
    source.emplace(std::move(original), options.run, source_problems);
    result.provenance.inputs.emplace_back("source", options.source.string());
  }

  const Inspection inspection(std::move(checkpoint), options.run, result.findings);
  result.tensors = std::ssize(inspection.checkpoint.tensors);
  result.provenance.digests = {{"config", compute_config_digest(*inspection.checkpoint.config)}};
  list_unchecked_parts(inspection, result);
  if (inspection.family != nullptr) {
    result.architecture = inspection.checkpoint.config->at("model_type").get<std::string>();
    inspection.family->check_export(inspection, result.findings);
  }
  if (inspection.has_config_file()) check_config(inspection, result.findings);
  if (inspection.checkpoint.gguf) check_gguf(inspection, result);
  check_consistency(inspection, result.findings);
  check_values(inspection, options.progress, result);
  if (source && inspection.checkpoint.is_listed)
    compare_with_source(inspection, *source, options.progress, result);
  merge_findings(inspection, result);

  // A weight that is not finite would be reported again, as an overflow.
  const bool has_finite_weights = std::ranges::none_of(result.findings, [](const Problem& finding) {
    return finding.rule == "non-finite" || finding.rule == "overflows-dtype" || finding.rule == "checksum";
  });
  if (options.forward && has_finite_weights && can_run(inspection)) {
    run_forward(inspection, source ? &*source : nullptr, options, result);
  } else {
    result.unchecked.emplace_back("a forward pass");
  }
  return result;
}

}  // namespace ulpgate
