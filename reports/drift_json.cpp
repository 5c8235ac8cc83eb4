#include "reports/drift_report.h"
#include "reports/json_parts.h"

namespace ulpgate {
namespace {

ResultJson to_result_json(const ErrorStats& stats) {
  if (stats.count == 0) return {};
  return {
      {"values", stats.count},          {"rms", stats.rms()},           {"relative_rms", stats.relative()},
      {"largest", stats.largest_error}, {"bias_ulp", stats.bias_ulp()}, {"ulp_histogram", stats.histogram}};
}

ResultJson to_result_json(const PredictionDrift& p) {
  ResultJson changed = ResultJson::array();
  for (const ChangedTopToken& top : p.changed_top_tokens) {
    changed.push_back({{"position", top.position},
                       {"expected", top.expected},
                       {"actual", top.actual},
                       {"margin", top.margin}});
  }
  return {{"positions", p.positions},
          {"non_finite_positions", p.non_finite_positions},
          {"largest_logit_error", p.largest_logit_error},
          {"mean_kl", p.mean_kl()},
          {"kl", p.kl},
          {"true_perplexity", p.true_perplexity()},
          {"perplexity_change", p.perplexity_change()},
          {"changed_top_tokens", changed},
          {"changed_sampled_sets", p.changed_sampled_sets},
          {"tokens_entering_or_leaving", p.tokens_entering_or_leaving},
          {"mean_sampling_distance", p.mean_sampling_distance()}};
}

ResultJson to_result_json(const Drift& drift, const DriftRun& run) {
  ResultJson json = {
      {"name", run.name},
      {"label", run.label},
      {"predictions", run.predictions ? to_result_json(*run.predictions) : ResultJson()},
      {"logits_error_by_position", run.by_position},
      {"first_overflow", run.ranges ? make_overflow_json(run.ranges->first_overflow()) : ResultJson()},
      {"stages", ResultJson::array()}};
  json.update(run.family_fields);
  for (std::size_t i = 0; i < drift.stages.size(); ++i) {
    const StageDrift& stage = run.stages[i];
    if (stage.added.count + stage.accumulated.count + stage.accumulated.non_finite_count == 0 && !run.ranges)
      continue;
    json["stages"].push_back({{"name", drift.stages[i].name},
                              {"non_finite", stage.accumulated.non_finite_count},
                              {"added", to_result_json(stage.added)},
                              {"accumulated", to_result_json(stage.accumulated)},
                              {"range", run.ranges ? make_range_json(run.ranges->stages[i]) : ResultJson()}});
  }
  return json;
}

}  // namespace

std::string to_json(const Drift& drift) {
  ResultJson json =
      make_result_header("drift", drift.has_regressed() ? Outcome::fail : Outcome::pass, drift.provenance);
  if (!drift.changes) json["verdict"] = nullptr;  // without a baseline there is no criterion
  json.update({{"architecture", drift.architecture},
               {"dtype", get_name(drift.dtype)},
               {"excluded_quantization", to_text_or_null(drift.quantization)},
               {"tokens", drift.tokens},
               {"prompt_is_seeded", drift.is_seeded},
               {"ideal_precision_bits", drift.precision_bits == 0 ? 53 : drift.precision_bits},
               {"sampling", {{"temperature", drift.sampling.temperature}, {"top_p", drift.sampling.top_p}}},
               {"first_overflow", make_overflow_json(drift.first_overflow())},
               {"ulp_histogram_ends", ErrorStats::kUlpBins},
               {"changes", nullptr}});
  for (const DriftChange& change : drift.changes.value_or(std::vector<DriftChange>())) {
    json["changes"].push_back({{"run", change.run},
                               {"measure", change.measure},
                               {"before", change.before},
                               {"after", change.after},
                               {"is_regression", change.is_regression}});
  }
  json.update(drift.family_fields);
  for (const DriftRun& run : drift.runs) json["runs"].push_back(to_result_json(drift, run));
  return to_text(json);
}

}  // namespace ulpgate
