#include "conformance/drift/baseline.h"

#include <cmath>
#include <ranges>
#include <set>

#include "core/error.h"
#include "files/json.h"

// The error that a stage adds is steady, so a small rise in it means something. What accumulates is
// chaotic: a harmless change in the order of a sum moves it by tens of percent.
namespace ulpgate {
namespace {

constexpr double kAddedErrorFactor = 1.1;
constexpr double kLogitsErrorFactor = 1.5;
constexpr double kKlFactor = 2.5;
// Below this, an error is that of fp32 sums, and depends on their order.
constexpr double kNegligible = 0x1p-18;

void compare_run(const Drift& drift, const DriftRun& run, const RunMetrics& before,
                 std::vector<DriftChange>& changes) {
  const auto add = [&](std::string measure, double then, double now, double factor, double floor) {
    if (!std::isnan(then) && !std::isnan(now))
      changes.push_back({run.name, std::move(measure), then, now, now > factor * then && now > floor});
  };
  if (run.predictions) {
    add("positions whose logits are not finite", static_cast<double>(before.non_finite_positions),
        static_cast<double>(run.predictions->non_finite_positions), 1, 0);
    add("mean KL", before.mean_kl, run.predictions->mean_kl(), kKlFactor, kNegligible * kNegligible);
  }
  if (const auto then = before.accumulated_error.find(drift.stages[drift.logits_index].name);
      then != before.accumulated_error.end())
    add("relative error of the logits", then->second, drift.get_logits_drift(run).accumulated.relative(),
        kLogitsErrorFactor, kNegligible);
  for (std::size_t i = 0; i < drift.stages.size(); ++i) {
    const auto then = before.added_error.find(drift.stages[i].name);
    const ErrorStats& now = run.stages[i].added;
    if (then == before.added_error.end() || now.count == 0) continue;
    // An RMS over few values is itself uncertain.
    const double factor = kAddedErrorFactor + 8 / std::sqrt(static_cast<double>(now.count));
    const double low = std::min(then->second, now.relative());
    const double high = std::max(then->second, now.relative());
    if (high > factor * low && high > kNegligible)
      add("error added by " + drift.stages[i].name, then->second, now.relative(), factor, kNegligible);
  }
}

// Errors are measured on finite values alone, so a run must also keep its values finite and its stages. A
// port may lose a few, as when its attention becomes fused, but not the logits.
void compare_coverage(const Drift& drift, const DriftRun& run, const RunMetrics& before, bool is_same_run,
                      std::vector<DriftChange>& changes) {
  std::set<std::string> lost;
  for (const auto& [name, error] : before.accumulated_error) {
    if (!std::isnan(error)) lost.insert(name);
  }
  const std::size_t measured_count = lost.size();
  for (const auto& [stage, errors] : std::views::zip(drift.stages, run.stages)) {
    const auto now = static_cast<double>(errors.accumulated.non_finite_count);
    const auto then = before.non_finite_counts.find(stage.name);
    // A baseline of format version 1 may lack the count, and then only a stage with no finite value shows.
    const bool is_lost = errors.accumulated.count == 0 && now > 0 && lost.contains(stage.name);
    if (is_lost || (then != before.non_finite_counts.end() && now > then->second))
      changes.push_back({run.name, "count of values that are not finite in " + stage.name,
                         is_lost ? 0 : then->second, now, true});
    if (errors.accumulated.count > 0 || now > 0) lost.erase(stage.name);
  }
  for (const std::string& name : lost) {
    const bool is_regression =
        name == drift.stages[drift.logits_index].name || (is_same_run && 2 * lost.size() > measured_count);
    if (is_regression || is_same_run)
      changes.push_back({run.name, "absence of " + name, 0, 1, is_regression});
  }
}

double read_number(const Json& object, const char* key) {
  return object.contains(key) && !object[key].is_null() ? object[key].get<double>() : kNaN;
}

RunMetrics read_run_metrics(const Json& run) {
  RunMetrics metrics;
  if (const Json& predictions = run.at("predictions"); !predictions.is_null()) {
    metrics.mean_kl = read_number(predictions, "mean_kl");
    metrics.non_finite_positions = predictions.at("non_finite_positions").get<Index>();
  }
  for (const Json& stage : run.at("stages")) {
    metrics.accumulated_error[stage.at("name").get<std::string>()] =
        read_number(stage.at("accumulated"), "relative_rms");
    metrics.non_finite_counts[stage["name"].get<std::string>()] = read_number(stage, "non_finite");
    if (!stage.at("added").is_null())
      metrics.added_error[stage["name"].get<std::string>()] = read_number(stage["added"], "relative_rms");
  }
  return metrics;
}

}  // namespace

Baseline read_baseline(const std::filesystem::path& path) {
  constexpr Index kMaxItemCount = 4'000'000;
  Baseline baseline{path.string(), {}, {}, {}};
  const Json file = read_json_file(path, kMaxItemCount);
  try {
    if (file.at("kind") != "drift")
      fail("{}: kind: is {}, but a baseline is the JSON of ulpgate drift", baseline.origin,
           format_excerpt(file["kind"]));
    require_format_version(file, kResultFormatVersion, baseline.origin);
    baseline.dtype = file.at("dtype");
    baseline.digests = file.at("input_digests");
    for (const Json& run : file.at("runs"))
      baseline.runs[run.at("name").get<std::string>()] = read_run_metrics(run);
  } catch (const Json::exception& error) {
    fail("{}: is not the JSON of ulpgate drift: {}", baseline.origin, error.what());
  }
  return baseline;
}

void check_baseline(const Baseline& baseline, const Provenance& provenance, Format dtype, bool has_port) {
  const auto reject = [&](std::string_view difference) {
    fail("{}: was measured {}, so its figures cannot be compared", baseline.origin, difference);
  };
  for (const auto& [input, digest] : provenance.digests) {
    if (!baseline.digests.contains(input) || baseline.digests.at(input) != digest)
      reject(input == "tokens"    ? "on another prompt"
             : input == "weights" ? "with other weights"
                                  : "with another config");
  }
  if (baseline.dtype != get_name(dtype))
    reject(format_text("in {}, not {}", baseline.dtype, get_name(dtype)));
  if (!baseline.runs.contains("contract")) fail("{}: runs: has no contract", baseline.origin);
  if (baseline.runs.contains("port") && !has_port)
    fail("{}: measured a port, so this run needs --trace too", baseline.origin);
}

std::vector<DriftChange> compare_with_baseline(const Drift& drift, const Baseline& baseline) {
  std::vector<DriftChange> changes;
  for (const DriftRun& run : drift.runs) {
    const bool is_same_run = baseline.runs.contains(run.name);
    if (!is_same_run && run.name != kPortRun) continue;
    const RunMetrics& before = baseline.runs.at(is_same_run ? run.name : kContractRun);
    compare_run(drift, run, before, changes);
    compare_coverage(drift, run, before, is_same_run, changes);
  }
  for (const std::string& name : baseline.runs | std::views::keys) {
    if (!std::ranges::contains(drift.runs, name, &DriftRun::name))
      changes.push_back({name, "absence of this run", 0, 1, true});
  }
  return changes;
}

}  // namespace ulpgate
