#include "reports/check_report.h"

#include <cmath>
#include <set>

#include "core/text.h"
#include "reports/json_parts.h"
#include "reports/stage_map.h"
#include "reports/wording.h"

namespace ulpgate {
namespace {

Listing list_evidence(const StageVerdict& stage) {
  Listing listing{{format_text("differing  {} of {} values, by up to {} ULP", format_integer(stage.differing),
                               format_integer(stage.elements), format_number(stage.largest_ulp))}};
  if (!stage.evidence) return listing;
  const ElementDiagnostic& e = *stage.evidence;
  listing.lines.push_back("element    " + describe(e.index));
  for (const std::string& input : e.inputs) listing.lines.push_back("input      " + input);
  const bool is_allowed = stage.verdict == Verdict::wrong && e.allowed.contains(e.actual);
  listing.lines.insert(
      listing.lines.end(),
      {format_text("exact      {:.12g}", e.exact), "contract   " + describe_bits(e.format, e.contract),
       format_text("allowed    {:.9g} to {:.9g}{}", e.allowed.low, e.allowed.high,
                   is_allowed ? ", for one element; the pattern of all of them shows the fault" : ""),
       "actual     " + describe_bits(e.actual_format, e.actual)});
  return listing;
}

// The cause's name ends the sentence. `remarks` follow the verdict.
std::string describe_finding(const StageVerdict& stage, Verdict required,
                             std::vector<std::string> remarks = {}) {
  if (stage.verdict == Verdict::narrower && std::isfinite(stage.cost))
    remarks.insert(remarks.begin(),
                   format_text("with {} times the contract's error", format_number(stage.cost)));
  if (stage.verdict > required && stage.verdict != Verdict::wrong)
    remarks.push_back(format_text("but must be {}", get_name(required)));
  remarks.insert(remarks.begin(), format_text("{} is {}", stage.name, get_name(stage.verdict)));
  return format_text("{}{}{}{}", join(remarks, ", "), stage.detail.empty() ? "" : ": ", stage.detail,
                     stage.cause.empty() ? "" : format_text(" ({})", stage.cause));
}

// What a verdict on one call leaves out.
std::vector<std::string> list_exceptions(const StageVerdict& stage) {
  std::vector<std::string> remarks;
  if (stage.overflowed > 0 && stage.verdict != Verdict::wrong) {
    remarks.push_back(format_text("but the format overflows in {}, first at {}",
                                  format_count(stage.overflowed, "value"), describe(stage.first_overflow)));
  } else if (stage.bounded < stage.elements && stage.verdict != Verdict::wrong) {
    remarks.push_back(format_text("on the {} of {} that have a bound", format_integer(stage.bounded),
                                  format_count(stage.elements, "value")));
  }
  if (stage.non_finite > 0 && !stage.detail.contains("NaN"))
    remarks.push_back(format_text("with {} NaN or infinite where the contract's {} finite",
                                  format_count(stage.non_finite, "value"),
                                  stage.non_finite == 1 ? "is" : "are"));
  return remarks;
}

// One row for each role, verdict and cause.
Table make_grouped_table(const Judgement& judgement,
                         const std::function<bool(const StageVerdict&)>& is_listed) {
  std::vector<std::pair<const StageVerdict*, std::vector<Index>>> groups;
  for (const StageVerdict& stage : judgement.stages) {
    if (!is_listed(stage)) continue;
    auto group = std::find_if(groups.begin(), groups.end(), [&](const auto& known) {
      return known.first->role == stage.role && known.first->verdict == stage.verdict &&
             known.first->cause == stage.cause;
    });
    if (group == groups.end()) group = groups.insert(group, {&stage, {}});
    if (stage.layer != kNoLayer) group->second.push_back(stage.layer);
  }
  Table table{{"stage", "layers", "verdict", "cause"}};
  for (const auto& [first, layers] : groups) {
    table.rows.push_back({first->role, format_ranges(layers), std::string(get_name(first->verdict)),
                          first->cause.empty() ? first->detail : first->cause});
  }
  return table;
}

std::string describe_coverage(const Judgement& judgement) {
  std::vector<std::string> parts;
  for (const std::string_view name : kVerdictNames) {
    const Index count =
        std::count_if(judgement.stages.begin(), judgement.stages.end(),
                      [&](const StageVerdict& stage) { return get_name(stage.verdict) == name; });
    std::set<std::string> causes;
    for (const StageVerdict& stage : judgement.stages) {
      if (stage.verdict == Verdict::narrower && name == get_name(stage.verdict)) causes.insert(stage.cause);
    }
    if (count > 0)
      parts.push_back(format_text("{} {}{}", format_integer(count), name,
                                  causes.empty() ? "" : format_text(" ({})", join(causes, ", "))));
  }
  return format_text("Of {}: {}.", format_count(std::ssize(judgement.stages), "stage"), join(parts, ", "));
}

std::string advise_next_dump(const Judgement& judgement, const StageVerdict& span) {
  constexpr std::size_t kMaxNamedCount = 40;
  const std::size_t named = std::min(kMaxNamedCount, span.missing.size());
  const std::string prefix = format_text("layers.{}.", span.layer);
  std::vector<std::string> names;
  for (const std::string& name : std::span(span.missing).first(named))
    names.push_back(name.starts_with(prefix) ? name.substr(prefix.size()) : name);
  if (span.missing.size() > kMaxNamedCount)
    return format_text("Dump next: each layer's output (layers.N.{}), to narrow the span.",
                       judgement.layer_output_role);
  return format_text("Dump next{}: {}.",
                     span.layer == kNoLayer ? "" : format_text(", in layer {}", span.layer),
                     join(names, ", "));
}

void add_every_stage(const Judgement& judgement, Document& document) {
  StageMap map("Values that differ from the contract's bits", "% of values", "below the required verdict");
  Table table{{"stage", "verdict", "values", "differing", "largest ULP", "cause"}};
  for (const StageVerdict& stage : judgement.stages) {
    if (stage.verdict == Verdict::unjudged) continue;
    const bool fails = judgement.is_below_required(stage) && stage.verdict != Verdict::plausible;
    const Outcome outcome = fails                                ? Outcome::fail
                            : judgement.is_below_required(stage) ? Outcome::inconclusive
                                                                 : Outcome::pass;
    document.test_cases.push_back({stage.role, stage.name, outcome,
                                   describe_finding(stage, judgement.required), list_evidence(stage).lines});
    map.add(stage.role, stage.layer,
            100 * static_cast<double>(stage.differing) / static_cast<double>(stage.elements),
            format_text("{}: {}", stage.name, get_name(stage.verdict)), fails,
            fails && &stage == judgement.find_first_wrong());
    table.rows.push_back({stage.name, std::string(get_name(stage.verdict)), format_integer(stage.elements),
                          format_integer(stage.differing), format_number(stage.largest_ulp), stage.detail});
  }
  document.add(Heading{"Every stage"}, Detail::verbose);
  document.add(map.finish(), Detail::page);
  document.add(table, Detail::verbose);
}

void add_matches(const Matching& matching, Document& document) {
  Table table{{"stage", "tensor", "layout", "distance"}};
  for (const auto& [stage, tensor, layout, distance] : matching.matches)
    table.rows.push_back({stage, tensor, layout, format_percent(distance)});
  document.add(Heading{"Matches"}, Detail::verbose);
  document.add(table, Detail::verbose);
}

std::string describe_matching(const Matching& matching) {
  std::string text = format_text("Matched {} among {}", format_count(std::ssize(matching.matches), "stage"),
                                 format_count(matching.tensor_count, "tensor"));
  if (matching.sequence_count > 1)
    text +=
        format_text(", in sequence {}, the worst of {}", matching.sequence_index, matching.sequence_count);
  if (const std::optional<StageMatch>& lost = matching.first_lost)
    text += format_text(". Nothing matches from {} on; the nearest tensor to it is {}, {} away", lost->stage,
                        lost->tensor, format_percent(lost->distance));
  return text + ".";
}

ResultJson to_result_json(const StageMatch& match) {
  return {{"stage", match.stage},
          {"tensor", match.tensor},
          {"layout", match.layout},
          {"distance", match.distance}};
}

ResultJson to_result_json(const StageVerdict& stage) {
  ResultJson json = {{"name", stage.name},
                     {"verdict", get_name(stage.verdict)},
                     {"cause", to_text_or_null(stage.cause)},
                     {"detail", to_text_or_null(stage.detail)},
                     {"values", stage.elements},
                     {"basis", get_name(stage.basis)},
                     {"bounded", stage.bounded},
                     {"overflowed", stage.overflowed},
                     {"non_finite", stage.non_finite},
                     {"differing", stage.differing},
                     {"largest_ulp", stage.largest_ulp}};
  if (stage.overflowed > 0) json["first_overflow"] = stage.first_overflow;
  if (stage.verdict == Verdict::narrower) json["cost"] = stage.cost;
  if (!stage.missing.empty()) json["missing"] = stage.missing;
  if (const std::optional<ElementDiagnostic>& e = stage.evidence) {
    json["element"] = {{"index", e->index},
                       {"inputs", e->inputs},
                       {"exact", e->exact},
                       {"contract", make_bits_json(e->format, e->contract)},
                       {"allowed", {e->allowed.low, e->allowed.high}},
                       {"actual", make_bits_json(e->actual_format, e->actual)}};
  }
  return json;
}

}  // namespace

Document to_document(const Judgement& judgement) {
  constexpr std::size_t kMaxListedUnknownCount = 10;
  Document document{"ulpgate check", judgement.get_outcome(), judgement.provenance};
  const StageVerdict* first = judgement.find_first_wrong();
  const Table notable = make_grouped_table(judgement, [&](const StageVerdict& stage) {
    return judgement.get_outcome() == Outcome::fail
               ? judgement.is_below_required(stage)
               : stage.verdict > Verdict::conforming && stage.verdict != Verdict::unjudged;
  });
  if (!notable.rows.empty())
    document.add(notable, first != nullptr || notable.rows.size() <= 6 ? Detail::brief : Detail::verbose);
  for (std::size_t i = 0; i < judgement.unknown.size(); ++i) {
    const UnknownName& unknown = judgement.unknown[i];
    document.add(Paragraph{format_text("Ignored {}, which is no stage{}", unknown.name,
                                       unknown.nearest.empty() ? "" : "; the nearest is " + unknown.nearest)},
                 i < kMaxListedUnknownCount ? Detail::brief : Detail::verbose);
  }
  if (judgement.unknown.size() > kMaxListedUnknownCount)
    document.add(
        Paragraph{format_text("Ignored {} in all.", format_count(std::ssize(judgement.unknown), "tensor"))});
  if (judgement.matching) document.add(Paragraph{describe_matching(*judgement.matching)});
  if (!judgement.unexercised.empty())
    document.add(Paragraph{format_text("Never exercised: {}.", join(judgement.unexercised, "; "))});
  for (std::set<std::string> causes; const StageVerdict& stage : judgement.stages) {
    if (stage.verdict == Verdict::narrower && &stage != first && causes.insert(stage.cause).second)
      document.add(Paragraph{describe_finding(stage, Verdict::narrower) + "."});
  }
  if (judgement.get_outcome() != Outcome::pass) document.add(Paragraph{describe_coverage(judgement)});
  add_every_stage(judgement, document);
  if (judgement.matching) add_matches(*judgement.matching, document);

  if (judgement.get_outcome() == Outcome::pass) {
    document.conclude(describe_coverage(judgement));
  } else if (judgement.get_outcome() == Outcome::inconclusive) {
    std::vector<std::string> sentences;
    if (first != nullptr)
      sentences.emplace_back(
          "No gross error shows, but with stages missing that is a weak test. Pass --require plausible to "
          "accept it.");
    if (!judgement.gaps.empty())
      sentences.push_back(format_text("No stage is wrong, but {}.", join(judgement.gaps, "; and ")));
    document.conclude(join(sentences, " "));
  } else {
    document.conclude(describe_finding(*first, judgement.required));
    Listing evidence = list_evidence(*first);
    for (const StageMatch& match :
         judgement.matching ? std::span(judgement.matching->matches) : std::span<const StageMatch>()) {
      if (match.stage == first->name)
        evidence.lines.insert(evidence.lines.begin(),
                              format_text("tensor     {} ({})", match.tensor, match.layout));
    }
    document.conclusion.push_back({evidence});
  }
  if (first != nullptr && !first->missing.empty()) document.conclude(advise_next_dump(judgement, *first));
  return document;
}

std::string to_json(const Judgement& judgement) {
  ResultJson json = make_result_header("check", judgement.get_outcome(), judgement.provenance);
  const StageVerdict* first = judgement.find_first_wrong();
  json.update({{"required", get_name(judgement.required)},
               {"first_wrong_stage", to_text_or_null(first == nullptr ? "" : first->name)},
               {"dump_next", first == nullptr ? std::vector<std::string>() : first->missing},
               {"unexercised", judgement.unexercised},
               {"gaps", judgement.gaps},
               {"unknown", ResultJson::array()}});
  for (const UnknownName& unknown : judgement.unknown)
    json["unknown"].push_back({{"name", unknown.name}, {"nearest", to_text_or_null(unknown.nearest)}});
  if (const std::optional<Matching>& matching = judgement.matching) {
    for (const StageMatch& match : matching->matches) json["matches"].push_back(to_result_json(match));
    json["first_unmatched"] = matching->first_lost ? to_result_json(*matching->first_lost) : ResultJson();
    json["sequence"] = matching->sequence_index;
    for (const auto& [name, stage] : matching->names) json["names"][name] = to_text_or_null(stage);
  }
  for (const StageVerdict& stage : judgement.stages) json["stages"].push_back(to_result_json(stage));
  return to_text(json);
}

Document to_document(const StageVerdict& verdict, Verdict required) {
  Document document{verdict.name, verdict.get_outcome(required), {}};
  document.conclude(describe_finding(verdict, required, list_exceptions(verdict)));
  if (verdict.verdict > required) document.conclusion.push_back({list_evidence(verdict)});
  return document;
}

std::string to_json(const StageVerdict& verdict, Verdict required) {
  ResultJson json = make_result_header("operator", verdict.get_outcome(required), {});
  json["stages"] = ResultJson::array({to_result_json(verdict)});
  return to_text(json);
}

Document to_document(const KernelReport& report) {
  const KernelSettings& settings = report.settings;
  StageVerdict worst = report.worst().verdict;
  Document document{report.name, report.get_outcome(), {}};
  Index failed_count = 0;
  Index value_count = 0;
  Index bounded_count = 0;
  for (const KernelTrial& trial : report.trials) {
    failed_count += trial.verdict.verdict > settings.required ? 1 : 0;
    value_count += trial.verdict.elements;
    bounded_count += trial.verdict.bounded;
  }
  document.add(Paragraph{format_text(
      "{} in {} held {} of {} to a bound.{}", format_count(std::ssize(report.trials), "trial"),
      get_name(report.format), format_integer(bounded_count), format_count(value_count, "value"),
      failed_count == 0
          ? ""
          : format_text(" {} failed; the one below had {}.", failed_count, report.worst().inputs))});
  if (!report.untried.empty())
    document.add(Paragraph{format_text("Not tried: {}.", join(report.untried, "; "))});
  if (!report.batch_invariant && report.repeatable && !settings.must_be_batch_invariant)
    document.add(Paragraph{"A token's bits change with the other tokens of the call."});

  std::vector<std::string> remarks;
  if (!report.repeatable) remarks.emplace_back("but its bits change between runs");
  if (!report.batch_invariant && settings.must_be_batch_invariant)
    remarks.emplace_back("but its bits change with the batch size");
  if (failed_count == 0 && !report.rejections.empty()) {
    remarks.push_back(
        format_text("but the kernel rejects {}", format_count(std::ssize(report.rejections), "trial")));
    document.add(Paragraph{format_text("The first rejected trial had {}", report.rejections.front())});
    document.add(
        Paragraph{"An example restricts the trials to its widths, and fixed shapes to its lengths too."});
  } else if (failed_count == 0 && document.outcome == Outcome::inconclusive) {
    remarks.emplace_back("but most trials have no bound on most of their values");
  }
  if (failed_count > 0 && worst.non_finite > 0) remarks.append_range(list_exceptions(worst));
  if (!report.conditions.empty()) worst.detail += "; " + join(report.conditions, "; ");
  document.conclude(describe_finding(worst, settings.required, remarks));
  if (failed_count == 0) return document;

  Listing listing = list_evidence(worst);
  if (!report.smallest_inputs.empty()) listing.lines.push_back("smallest   " + report.smallest_inputs);
  if (!report.saved_inputs.empty()) listing.lines.push_back("replay     " + report.replay);
  document.conclusion.push_back({listing});
  return document;
}

std::string to_json(const KernelReport& report) {
  ResultJson json = make_result_header("kernel", report.get_outcome(), {});
  json.update({{"repeatable", report.repeatable},
               {"batch_invariant", report.batch_invariant},
               {"untried", report.untried},
               {"rejections", report.rejections},
               {"conditions", report.conditions},
               {"smallest_inputs", to_text_or_null(report.smallest_inputs)},
               {"saved_inputs", to_text_or_null(report.saved_inputs)},
               {"worst", to_result_json(report.worst().verdict)}});
  for (const KernelTrial& trial : report.trials) {
    json["trials"].push_back(to_result_json(trial.verdict));
    json["trials"].back()["inputs"] = trial.inputs;
  }
  return to_text(json);
}

}  // namespace ulpgate
