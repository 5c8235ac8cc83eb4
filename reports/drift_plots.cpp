#include "reports/drift_plots.h"

#include <cmath>

#include "core/text.h"
#include "reports/stage_map.h"
#include "reports/wording.h"

namespace ulpgate {
namespace {

// Means over at most 256 runs of positions, so that a long prompt makes no larger a page.
Series make_position_series(const std::string& name, const std::vector<double>& values) {
  Series series{name};
  for_each_block({0, std::ssize(values)}, std::max<Index>(1, ceil_div(std::ssize(values), 256)),
                 [&](Range run) {
                   double sum = 0;
                   for (Index i = run.begin; i < run.end; ++i) sum += values[i];
                   series.x.push_back(static_cast<double>(run.begin));
                   series.y.push_back(sum / static_cast<double>(run.size()));
                 });
  return series;
}

Series make_histogram(const std::string& name, const ErrorStats& stats) {
  Series series{.name = name, .mark = Series::Mark::bars};
  for (const Index count : stats.histogram) {
    series.x.push_back(static_cast<double>(series.x.size()));
    series.y.push_back(100 * static_cast<double>(count) / static_cast<double>(stats.count));
  }
  return series;
}

}  // namespace

std::vector<std::pair<std::string, ErrorStats>> pool_added_errors_by_role(const Drift& drift,
                                                                          const DriftRun& run) {
  std::vector<std::pair<std::string, ErrorStats>> roles;
  for (std::size_t i = 0; i < drift.stages.size(); ++i) {
    auto role = std::find_if(roles.begin(), roles.end(),
                             [&](const auto& known) { return known.first == drift.stages[i].role; });
    if (role == roles.end()) role = roles.insert(role, {drift.stages[i].role, {}});
    role->second += run.stages[i].added;
  }
  return roles;
}

Plot plot_error_by_layer(const Drift& drift) {
  Plot plot{"Error accumulated in the residual stream", {"layer"}, {"RMS error (% of RMS value)"}};
  for (const DriftRun& run : drift.runs)
    add_if_measured(plot, drift.make_layer_series(run.label, [&](std::size_t i) {
      return 100 * run.stages[i].accumulated.relative();
    }));
  return plot;
}

Plot plot_error_by_position(const Drift& drift) {
  Plot plot{"Error of the logits along the prompt", {"position (tokens)"}, {"RMS error (% of RMS value)"}};
  for (const DriftRun& run : drift.runs) {
    Series series = make_position_series(run.label, run.by_position);
    for (double& y : series.y) y *= 100;
    add_if_measured(plot, std::move(series));
  }
  return plot;
}

Plot make_kl_plot() {
  return {
      "Distribution of the KL divergence from the ideal", {"KL (nats)", true}, {"positions with less (%)"}};
}

Series make_kl_series(const std::string& name, const KlDistribution& distribution) {
  Series series{name};
  // Single positions that are all but certain would stretch the axis by many decades.
  for (int percent = 5; percent <= 100; ++percent) {
    series.x.push_back(distribution.get_quantile(percent / 100.0));
    series.y.push_back(percent);
  }
  return series;
}

Plot plot_kl_distribution(const Drift& drift) {
  Plot plot = make_kl_plot();
  for (const DriftRun& run : drift.runs) {
    if (!run.predictions || run.predictions->positions == 0) continue;
    KlDistribution distribution;
    for (const double kl : run.predictions->kl) {
      if (!std::isnan(kl)) distribution.add(kl);
    }
    plot.series.push_back(make_kl_series(run.label, distribution));
  }
  return plot;
}

Plot plot_ulp_histogram(const Drift& drift) {
  Plot plot{"Errors that the 16-bit stages add", {"error (ULP)"}, {"share of values (%)"}};
  for (const double end : ErrorStats::kUlpBins)
    plot.x.categories.push_back(std::isinf(end) ? "more" : format_text("≤ {:g}", end));
  for (const DriftRun& run : drift.runs) {
    StageDrift pooled;
    for (std::size_t i = 0; i < drift.stages.size(); ++i) {
      if (!is_16_bit(drift.stages[i].format)) continue;
      pooled.added += run.stages[i].added;
      pooled.accumulated += run.stages[i].accumulated;
    }
    add_if_measured(plot, make_histogram(run.label, pooled.added));
    if (&run == drift.runs.data())
      add_if_measured(plot, make_histogram("accumulated, not added", pooled.accumulated));
  }
  return plot;
}

HeatMap map_added_errors(const Drift& drift, const DriftRun& run) {
  StageMap map("Error that each stage adds: " + run.label, "RMS error (ppm)", "");
  for (std::size_t i = 0; i < drift.stages.size(); ++i) {
    const StageName& stage = drift.stages[i];
    const double ppm = 1e6 * run.stages[i].added.relative();
    if (std::isfinite(ppm))
      map.add(stage.role, stage.layer, ppm, format_text("{}: {} ppm", stage.name, format_number(ppm)), false,
              false);
  }
  return map.finish();
}

// Wide formats have over 100 bits to spare, which would leave no contrast among the rest.
HeatMap map_headroom(const Ranges& ranges, const std::string& label) {
  const double most = ranges.tightest().headroom_bits() + 24;
  const std::optional<Overflow> first = ranges.first_overflow();
  StageMap map("Headroom before overflow: " + label, "headroom (bits)", "not finite");
  for (const StageRange& stage : ranges.stages) {
    map.add(stage.role, stage.layer, std::min(stage.headroom_bits(), most - 1),
            format_text("{}: {:.1f} bits, largest {}", stage.name, stage.headroom_bits(),
                        format_number(stage.largest)),
            stage.first_overflow.has_value(), first && first->stage == stage.name);
  }
  HeatMap result = map.finish();
  result.is_low_worse = true;
  return result;
}

}  // namespace ulpgate
