#pragma once

#include <cmath>
#include <functional>
#include <optional>

#include "conformance/results/error_stats.h"
#include "conformance/results/json.h"
#include "conformance/results/predictions.h"
#include "conformance/results/ranges.h"
#include "ulpgate/report.h"

// How far 16-bit arithmetic moves a model from its ideal, where, and whether it matters.
namespace ulpgate {

// The names of runs are stable, because baselines store them.
inline constexpr const char* kContractRun = "contract";
inline constexpr const char* kPortRun = "port";

struct StageDrift {
  ErrorStats added;        // against the ideal of this stage alone, on the run's own inputs
  ErrorStats accumulated;  // against the ideal of the whole model
};

// One way of computing the model. Whatever was not measured for it is empty.
struct DriftRun {
  std::string name;
  std::string label;                     // in words
  std::vector<StageDrift> stages = {};   // in the model's order
  std::vector<double> by_position = {};  // the logits' relative RMS error
  std::optional<PredictionDrift> predictions = {};
  std::optional<Ranges> ranges = {};
  ResultJson family_fields = ResultJson::object();
};

struct StageName {
  std::string name;
  std::string role;
  Index layer;
  Format format;
  bool is_layer_output;
};

struct DriftChange {
  std::string run;
  std::string measure;
  double before;
  double after;
  bool is_regression;
};

struct Drift {
  Provenance provenance;
  std::string architecture;
  Format dtype = Format::bf16;
  Index tokens = 0;
  bool is_seeded = false;    // the prompt is random
  std::string quantization;  // of the weights, whose error is then left out
  Index precision_bits = 0;
  Sampling sampling;
  std::vector<StageName> stages;
  Index logits_index = 0;
  std::vector<DriftRun> runs;                       // the contract first
  std::optional<std::vector<DriftChange>> changes;  // since the baseline

  // From the family's DriftSection.
  std::vector<Document::Block> family_blocks;
  ResultJson family_fields = ResultJson::object();
  std::string overflow_advice;

  [[nodiscard]] bool has_regressed() const {
    return changes && std::ranges::any_of(*changes, &DriftChange::is_regression);
  }
  [[nodiscard]] const StageDrift& get_logits_drift(const DriftRun& run) const {
    return run.stages[logits_index];
  }
  // The contract's.
  [[nodiscard]] std::optional<Overflow> first_overflow() const {
    return runs[0].ranges.value_or(Ranges{}).first_overflow();
  }

  // A value for each layer's output, given that stage's index.
  [[nodiscard]] Series make_layer_series(std::string name,
                                         const std::function<double(std::size_t)>& get_value) const {
    Series series{std::move(name)};
    for (std::size_t i = 0; i < stages.size(); ++i) {
      if (!stages[i].is_layer_output) continue;
      series.x.push_back(static_cast<double>(stages[i].layer));
      series.y.push_back(get_value(i));
    }
    return series;
  }
};

inline void add_if_measured(Plot& plot, Series series) {
  if (std::ranges::any_of(series.y, [](double y) { return std::isfinite(y); }))
    plot.series.push_back(std::move(series));
}

}  // namespace ulpgate
