#include "reports/export_report.h"

#include <cmath>
#include <ranges>

#include "core/text.h"
#include "reports/drift_plots.h"
#include "reports/json_parts.h"

namespace ulpgate {
namespace {

constexpr std::array kKlQuantiles = {0.5, 0.9, 0.99};

std::string format_size(Index byte_count) {
  const auto count = static_cast<double>(byte_count);
  return count < 1e6   ? format_text("{:.3g} kB", count / 1e3)
         : count < 1e9 ? format_text("{:.4g} MB", count / 1e6)
                       : format_text("{:.3g} GB", count / 1e9);
}

double get_top_agreement(const ExportRun& run) {
  return static_cast<double>(run.same_top_count) / static_cast<double>(run.position_count);
}

// Without the directories that all have in common.
ExportComparison shorten_names(ExportComparison comparison) {
  std::string_view prefix = comparison.runs[0].name;
  for (const ExportRun& run : comparison.runs) {
    const std::string_view name = std::string_view(run.name).substr(0, run.name.find_last_not_of('/'));
    if (run.byte_count > 0 && comparison.runs[0].byte_count > 0)
      prefix = prefix.substr(0, std::ranges::mismatch(prefix, name).in1 - prefix.begin());
  }
  const std::size_t length = prefix.rfind('/') + 1;
  for (ExportRun& run : comparison.runs) run.name.erase(0, run.byte_count > 0 ? length : 0);
  return comparison;
}

Table make_exports_table(const ExportComparison& comparison) {
  Table table{{"export", "size", "bits per weight", "mean KL (nats)", "KL: median", "90%", "99%",
               "same top token", "perplexity"}};
  for (const ExportRun& run : comparison.runs) {
    std::vector<std::string>& row = table.rows.emplace_back(
        std::vector{run.name, run.byte_count > 0 ? format_size(run.byte_count) : "",
                    run.byte_count > 0 ? format_text("{:.2f}", run.bits_per_weight) : ""});
    row.push_back(format_text("{} ± {:.2g}", format_number(run.kl.mean), run.kl.standard_error));
    for (const double fraction : kKlQuantiles)
      row.push_back(format_text("{:.2g}", run.distribution.get_quantile(fraction)));
    row.push_back(format_text("{:.1f}%", 100 * get_top_agreement(run)));
    row.push_back(format_text("{:+.2f}% ± {:.2f}%", 100 * run.perplexity_change.mean,
                              100 * run.perplexity_change.standard_error));
  }
  return table;
}

std::string describe_ranking(const ExportComparison& comparison) {
  const std::vector<ExportRun>& runs = comparison.runs;
  std::string text;
  if (runs.size() == 1) {
    text =
        format_text("{} has a mean KL of {} from the source", runs[0].name, format_number(runs[0].kl.mean));
  } else {
    text = "By mean KL, " + runs[0].name;
    for (const ExportRun& run : runs | std::views::drop(1))
      text += format_text(" {} {}", run.differs_from_previous ? "<" : "≈", run.name);
    text += std::ranges::all_of(runs | std::views::drop(1), &ExportRun::differs_from_previous)
                ? ", and each can be told from the next"
                : ", where ≈ joins those that these tokens cannot tell apart";
  }
  if (!comparison.max_kl) return text + ".";
  const auto is_beyond = [&](const ExportRun& run) { return !comparison.is_within_limit(run); };
  const std::string beyond =
      join(runs | std::views::filter(is_beyond) | std::views::transform(&ExportRun::name) |
               std::ranges::to<std::vector>(),
           ", ");
  const ExportRun* smallest = comparison.find_smallest();
  if (smallest == nullptr) return format_text("{}; no export is within {:g}.", text, *comparison.max_kl);
  return format_text("{}; the smallest within {:g} is {}{}.", text, *comparison.max_kl, smallest->name,
                     beyond.empty() ? "" : "; beyond it: " + beyond);
}

// The few that remove the most error for each byte that they add.
std::vector<TensorError> choose_restored(std::vector<TensorError> errors) {
  constexpr std::size_t kMaxCount = 5;
  constexpr double kMinFraction = 0.01;  // above the estimate's own noise
  std::erase_if(errors, [](const TensorError& error) {
    return error.fraction < kMinFraction || error.extra_bytes == 0;
  });
  std::ranges::stable_sort(errors, std::greater(), [](const TensorError& error) {
    return error.fraction / static_cast<double>(error.extra_bytes);
  });
  errors.resize(std::min(kMaxCount, errors.size()));
  return errors;
}

void add_attribution(const ExportRun& run, Document& document) {
  constexpr std::size_t kBriefCount = 8;
  std::array<Table, 2> tables;
  for (const TensorError& error : run.tensor_errors) {
    Table& table = tables[tables[0].rows.size() < kBriefCount ? 0 : 1];
    table.header = {"tensor", "stored as", "share of the weights' error", "more in 16 bits"};
    table.rows.push_back({error.name, error.storage, format_text("{:.1f}%", 100 * error.fraction),
                          format_size(error.extra_bytes)});
  }
  document.add(Heading{"What causes the error of " + run.name});
  if (run.tensor_errors.empty())
    return document.add(Paragraph{"Its arithmetic or its config, and hardly its weights."});
  document.add(tables[0]);
  if (const std::vector<TensorError> restored = choose_restored(run.tensor_errors); !restored.empty()) {
    const auto add_up = [&](auto member) {
      return std::ranges::fold_left_first(restored | std::views::transform(member), std::plus()).value();
    };
    document.add(Paragraph{
        format_text("The most gain for each byte: keep {} in 16 bits. That removes about {:.0f}% of the "
                    "error for {} more.",
                    join(restored | std::views::transform(&TensorError::name), ", "),
                    100 * add_up(&TensorError::fraction), format_size(add_up(&TensorError::extra_bytes)))});
  }
  if (!tables[1].rows.empty()) document.add(tables[1], Detail::verbose);
}

Plot plot_kl_by_size(const ExportComparison& comparison) {
  Plot plot{"Error and size", {"bits per weight"}, {"mean KL (nats)", true}};
  for (const ExportRun& run : comparison.runs)
    plot.series.push_back({run.name, {run.bits_per_weight}, {run.kl.mean}});
  if (comparison.max_kl) {
    const auto [low, high] =
        std::ranges::minmax(comparison.runs | std::views::transform([](const ExportRun& run) {
                              return run.byte_count > 0 ? run.bits_per_weight : 16;
                            }));
    plot.series.push_back({"--max-kl",
                           {std::floor(low), std::floor(high) + 1},
                           {*comparison.max_kl, *comparison.max_kl},
                           Series::Mark::dashes});
  }
  return plot;
}

ResultJson to_result_json(const ExportComparison& comparison, const ExportRun& run) {
  ResultJson json = {
      {"name", run.name},
      {"storage", to_text_or_null(run.storage)},
      {"dtype", run.byte_count > 0 ? ResultJson(get_name(run.dtype)) : ResultJson()},
      {"bytes", run.byte_count},
      {"bits_per_weight", run.bits_per_weight},
      {"differs_from_previous", run.differs_from_previous},
      {"is_within_max_kl", comparison.max_kl ? ResultJson(comparison.is_within_limit(run)) : ResultJson()},
      {"predictions",
       {{"positions", run.position_count},
        {"non_finite_positions", run.non_finite_count},
        {"mean_kl", run.kl.mean},
        {"mean_kl_standard_error", run.kl.standard_error},
        {"top_token_agreement", get_top_agreement(run)},
        {"true_perplexity", comparison.source_perplexity},
        {"perplexity_change", run.perplexity_change.mean},
        {"perplexity_change_standard_error", run.perplexity_change.standard_error}}},
      {"attribution", ResultJson::array()},
      {"best_to_restore", ResultJson::array()}};
  for (const double fraction : kKlQuantiles)
    json["predictions"]["kl_percentiles"][format_text("{:g}", 100 * fraction)] =
        run.distribution.get_quantile(fraction);
  for (const auto& [name, storage, fraction, extra_bytes] : run.tensor_errors)
    json["attribution"].push_back(
        {{"tensor", name}, {"storage", storage}, {"fraction", fraction}, {"extra_bytes", extra_bytes}});
  for (const TensorError& error : choose_restored(run.tensor_errors))
    json["best_to_restore"].push_back(error.name);
  return json;
}

}  // namespace

Document to_document(const ExportComparison& full_comparison) {
  const ExportComparison comparison = shorten_names(full_comparison);
  Document document{"Exports of " + comparison.provenance.inputs[0].second, comparison.get_outcome(),
                    comparison.provenance};
  document.conclude(describe_ranking(comparison));
  for (const ExportRun& run : comparison.runs) {
    if (run.non_finite_count > 0)
      document.conclude(format_text("{} has logits that are not finite at {}, which its figures leave out.",
                                    run.name, format_count(run.non_finite_count, "position")));
  }
  document.add(make_exports_table(comparison));
  document.add(Paragraph{format_text(
      "Measured on {}{} in {}, against the source's unrounded predictions, whose perplexity is {}. ± is one "
      "standard error. The weights "
      "are modelled as stored; an engine's own quantization of activations is not, and --trace measures "
      "that.",
      format_count(comparison.token_count, comparison.is_seeded ? "seeded random token" : "token"),
      comparison.is_seeded ? " (pass --tokens for real text)" : "",
      format_count(comparison.window_count, "window"), format_number(comparison.source_perplexity))});
  Plot distributions = make_kl_plot();
  for (const ExportRun& run : comparison.runs)
    distributions.series.push_back(make_kl_series(run.name, run.distribution));
  document.add(distributions, Detail::page);
  document.add(plot_kl_by_size(comparison), Detail::page);
  for (const ExportRun& run : comparison.runs) {
    if (comparison.is_attributed && run.byte_count > 0) add_attribution(run, document);
  }
  return document;
}

std::string to_json(const ExportComparison& comparison) {
  ResultJson json = make_result_header("drift-of-exports", comparison.get_outcome().value_or(Outcome::pass),
                                       comparison.provenance);
  if (!comparison.max_kl) json["verdict"] = nullptr;
  const ExportRun* smallest = comparison.max_kl ? comparison.find_smallest() : nullptr;
  json.update({{"tokens", comparison.token_count},
               {"prompts", comparison.prompt_count},
               {"windows", comparison.window_count},
               {"prompt_is_seeded", comparison.is_seeded},
               {"max_kl", comparison.max_kl.value_or(kNaN)},
               {"smallest_within_max_kl", to_text_or_null(smallest == nullptr ? "" : smallest->name)}});
  for (const ExportRun& run : comparison.runs) json["runs"].push_back(to_result_json(comparison, run));
  return to_text(json);
}

}  // namespace ulpgate
