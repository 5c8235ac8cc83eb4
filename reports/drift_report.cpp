#include "reports/drift_report.h"

#include <cmath>

#include "core/text.h"
#include "reports/drift_plots.h"
#include "reports/wording.h"

namespace ulpgate {
namespace {

std::string capitalize(std::string text) {
  text[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[0])));
  return text;
}

std::string format_signed_percent(double value) {
  return std::isnan(value) ? "n/a" : format_text("{:+.2g}%", 100 * value);
}

double get_max_margin(const PredictionDrift& p) {
  double widest = 0;
  for (const ChangedTopToken& top : p.changed_top_tokens) widest = std::max(widest, top.margin);
  return widest;
}

void conclude_on_predictions(const Drift& drift, const PredictionDrift& p, Document& document) {
  if (p.positions == 0) return;
  document.conclude(format_text(
      "{}{} moves the logits by {} RMS, and by {} at most. The mean KL from the unrounded model "
      "is {:.2g} nats{}.",
      p.non_finite_positions > 0
          ? format_text("At the {} still finite, rounding to ", format_count(p.positions, "position"))
          : "Rounding to ",
      get_name(drift.dtype), format_number(drift.get_logits_drift(drift.runs[0]).accumulated.rms()),
      format_number(p.largest_logit_error), p.mean_kl(),
      std::isnan(p.perplexity_change())
          ? ""
          : ", and perplexity changes by " + format_signed_percent(p.perplexity_change())));
  const std::string tops =
      p.changed_top_tokens.empty()
          ? "The top token never changes"
          : format_text("The top token changes at {} of {}, where it led by at most {}",
                        p.changed_top_tokens.size(), format_count(p.positions, "position"),
                        format_number(get_max_margin(p)));
  document.conclude(format_text(
      "{}. Sampling at temperature {:g} and top-p {:g} would draw another token in {} of steps.", tops,
      drift.sampling.temperature, drift.sampling.top_p, format_percent(p.mean_sampling_distance())));
}

void conclude_on_stages(const Drift& drift, Document& document) {
  const auto roles = pool_added_errors_by_role(drift, drift.runs[0]);
  const auto error = [](const auto& role) {
    return std::isfinite(role.second.relative()) ? role.second.relative() : 0;
  };
  const auto worst = std::max_element(roles.begin(), roles.end(),
                                      [&](const auto& a, const auto& b) { return error(a) < error(b); });
  const Plot by_layer = plot_error_by_layer(drift);
  std::string growth;
  if (!by_layer.series.empty() && by_layer.series[0].y.size() > 1 && !drift.first_overflow()) {
    growth =
        format_text(" The residual stream is {:.2g}% off after the first layer, and {:.2g}% after the last.",
                    by_layer.series[0].y.front(), by_layer.series[0].y.back());
  }
  document.conclude(format_text("The stage that adds the most error is {}: {} of its size.{}", worst->first,
                                format_percent(error(*worst)), growth));
}

// A sentence for each run beside the contract's and the port's.
void conclude_on_other_runs(const Drift& drift, Document& document) {
  for (const DriftRun& run : std::span(drift.runs).subspan(1)) {
    if (run.name == kPortRun) continue;
    if (!run.predictions) {
      ErrorStats added;
      for (const StageDrift& stage : run.stages) added += stage.added;
      document.conclude(format_text("Run \"{}\": the stages add an error of {} with a bias of {:.2g} ULP.",
                                    run.label, format_percent(added.relative()), added.bias_ulp()));
      continue;
    }
    const PredictionDrift& p = *run.predictions;
    document.conclude(
        format_text("Run \"{}\": the mean KL is {:.2g} nats, {} times as much{}.", run.label, p.mean_kl(),
                    format_number(p.mean_kl() / drift.runs[0].predictions.value().mean_kl()),
                    p.non_finite_positions > 0 ? format_text(", and the logits are not finite at {}",
                                                             format_count(p.non_finite_positions, "position"))
                                               : ""));
  }
}

void conclude(const Drift& drift, Document& document) {
  if (!drift.quantization.empty())
    document.conclude(
        format_text("Quantization error is excluded: these weights are {}, and are compared with their own "
                    "decoded values. Pass --against SOURCE to include it.",
                    drift.quantization));
  if (const auto& changes = drift.changes) {
    const auto first = std::find_if(changes->begin(), changes->end(), [](const DriftChange& change) {
      return change.is_regression && change.measure.starts_with("error added");
    });
    const auto any = first != changes->end() ? first
                                             : std::find_if(changes->begin(), changes->end(),
                                                            std::mem_fn(&DriftChange::is_regression));
    document.conclude(
        any == changes->end() ? "Drift is no worse than the baseline's."
        : any->measure.starts_with("absence")
            ? format_text("Drift cannot be held to the baseline's in the {}, because of the {}.", any->run,
                          any->measure)
            : format_text("Drift is worse than the baseline's: in the {}, the {} rose from {} to {}.",
                          any->run, any->measure, format_number(any->before), format_number(any->after)));
  }
  const DriftRun& contract = drift.runs[0];
  const std::string range = capitalize(describe(contract.ranges.value_or(Ranges{}))) + ".";
  const std::string advice =
      drift.overflow_advice.empty() ? "" : " " + capitalize(drift.overflow_advice) + ".";
  if (const auto& p = contract.predictions) {
    if (drift.first_overflow()) {
      document.conclude(format_text("This model overflows {}, and {} of {} have no usable logits. {}{}",
                                    get_name(drift.dtype), p->non_finite_positions,
                                    format_count(drift.tokens, "position"), range, advice));
    }
    conclude_on_predictions(drift, *p, document);
  }
  for (const DriftRun& run : drift.runs) {
    if (run.name != kPortRun || !run.predictions) continue;
    document.conclude(format_text(
        "The port's logits are {} RMS from the ideal, {} times as far as the contract's{}. Only ulpgate "
        "check can tell whether it is right.",
        format_number(drift.get_logits_drift(run).accumulated.rms()),
        format_number(drift.get_logits_drift(run).accumulated.rms() /
                      drift.get_logits_drift(contract).accumulated.rms()),
        run.predictions->non_finite_positions > 0
            ? format_text(", and not finite at {}",
                          format_count(run.predictions->non_finite_positions, "position"))
            : ""));
  }
  conclude_on_other_runs(drift, document);
  conclude_on_stages(drift, document);
  if (!drift.first_overflow()) document.conclude(range + advice);
  document.conclude(format_text(
      "Measured on {}, against the same stages unrounded in {}.",
      drift.is_seeded ? format_text("a seeded random prompt of {} (pass --tokens for real text)",
                                    format_count(drift.tokens, "token"))
                      : format_count(drift.tokens, "token"),
      drift.precision_bits == 0 ? "float64" : format_text("{}-bit arithmetic", drift.precision_bits)));
}

Table make_runs_table(const Drift& drift) {
  Table table{{"run", "logit RMS error", "mean KL (nats)", "perplexity", "top tokens changed",
               "top-p sets changed", "not finite"}};
  for (const DriftRun& run : drift.runs) {
    if (!run.predictions) continue;
    const PredictionDrift& p = *run.predictions;
    table.rows.push_back({run.label, format_number(drift.get_logits_drift(run).accumulated.rms()),
                          format_number(p.mean_kl()), format_signed_percent(p.perplexity_change()),
                          format_integer(std::ssize(p.changed_top_tokens)),
                          format_integer(p.changed_sampled_sets), format_integer(p.non_finite_positions)});
  }
  return table;
}

Table make_changes_table(const std::vector<DriftChange>& changes, bool regressions) {
  Table table{{"run", "measure", "baseline", "now", "regression"}};
  for (const DriftChange& change : changes) {
    if (change.is_regression == regressions)
      table.rows.push_back({change.run, change.measure, format_number(change.before),
                            format_number(change.after), regressions ? "yes" : "no"});
  }
  return table;
}

Table make_roles_table(const Drift& drift) {
  Table table{{"stage"}};
  for (const auto& [role, stats] : pool_added_errors_by_role(drift, drift.runs[0]))
    table.rows.push_back({role});
  for (const DriftRun& run : drift.runs) {
    const auto roles = pool_added_errors_by_role(drift, run);
    if (std::all_of(roles.begin(), roles.end(), [](const auto& role) { return role.second.count == 0; }))
      continue;
    table.header.insert(table.header.end(), {run.label + ": RMS (ppm)", "bias (ULP)"});
    for (std::size_t r = 0; r < roles.size(); ++r)
      table.rows[r].insert(table.rows[r].end(), {format_number(1e6 * roles[r].second.relative()),
                                                 format_number(roles[r].second.bias_ulp())});
  }
  return table;
}

Table make_stages_table(const Drift& drift, const Ranges& ranges) {
  Table table{{"stage", "format", "added (ppm)", "bias (ULP)", "accumulated (ppm)", "largest",
               "headroom (bits)", "subnormal", "underflow", "infinite", "NaN"}};
  for (std::size_t i = 0; i < drift.stages.size(); ++i) {
    const StageDrift& stage = drift.runs[0].stages[i];
    const StageRange& range = ranges.stages[i];
    table.rows.push_back(
        {range.name, std::string(get_name(range.format)), format_number(1e6 * stage.added.relative()),
         format_number(stage.added.bias_ulp()), format_number(1e6 * stage.accumulated.relative()),
         format_number(range.largest), format_number(range.headroom_bits()), format_integer(range.subnormals),
         format_integer(range.underflows), format_integer(range.infinities), format_integer(range.nans)});
  }
  return table;
}

void add_detail(const Drift& drift, Document& document) {
  constexpr std::size_t kMaxListedTokenCount = 1000;
  Table tops{{"run", "position", "ideal's token", "run's token", "ideal's margin (logits)"}};
  for (const DriftRun& run : drift.runs) {
    if (!run.predictions) continue;
    const std::span changed = run.predictions->changed_top_tokens;
    for (const ChangedTopToken& top : changed.first(std::min(kMaxListedTokenCount, changed.size()))) {
      tops.rows.push_back({run.label, format_integer(top.position), std::to_string(top.expected),
                           std::to_string(top.actual), format_number(top.margin)});
    }
  }
  if (!tops.rows.empty()) {
    document.add(Heading{"Changed top tokens"}, Detail::verbose);
    document.add(tops, Detail::verbose);
  }
  document.add(Heading{"Error added, over all layers"}, Detail::verbose);
  document.add(Paragraph{"Errors are relative to a stage's RMS value, in parts per million. Bias is the mean "
                         "error away from zero."},
               Detail::verbose);
  document.add(make_roles_table(drift), Detail::verbose);
  document.add(Heading{"Every stage of the contract"}, Detail::page);
  document.add(make_stages_table(drift, drift.runs[0].ranges.value_or(Ranges{})), Detail::page);
}

}  // namespace

Document to_document(const Drift& drift) {
  Document document{"Numerical drift of " + drift.provenance.inputs[0].second, std::nullopt,
                    drift.provenance};
  conclude(drift, document);
  document.add(make_runs_table(drift));
  if (const auto& changes = drift.changes) {
    document.outcome = drift.has_regressed() ? Outcome::fail : Outcome::pass;
    document.add(Heading{"Against the baseline"});
    document.add(make_changes_table(*changes, drift.has_regressed()));
    if (drift.has_regressed()) document.add(make_changes_table(*changes, false), Detail::verbose);
  }
  document.add(Heading{"How the error grows"}, Detail::page);
  for (const auto plot :
       {plot_error_by_layer, plot_error_by_position, plot_kl_distribution, plot_ulp_histogram})
    document.add(plot(drift), Detail::page);
  document.body.append_range(drift.family_blocks);
  document.add(Heading{"Stage by stage"}, Detail::page);
  for (const DriftRun& run : drift.runs) {
    if (run.ranges && (run.name == kContractRun || run.ranges->first_overflow()))
      document.add(map_headroom(*run.ranges, run.label), Detail::page);
  }
  for (const DriftRun& run : drift.runs) {
    HeatMap map = map_added_errors(drift, run);
    if ((run.name == kContractRun || run.name == kPortRun) && !map.cells.empty())
      document.add(std::move(map), Detail::page);
  }
  add_detail(drift, document);
  return document;
}

}  // namespace ulpgate
