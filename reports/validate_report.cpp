#include "reports/validate_report.h"

#include "core/text.h"
#include "reports/json_parts.h"
#include "reports/wording.h"

namespace ulpgate {
namespace {

std::string describe_finding(const Problem& finding) {
  return format_text("{}: {}", finding.subject.empty() ? finding.file : finding.subject, finding.message);
}

// Each rule once, with its first few findings.
void add_findings(const Validation& validation, Severity severity, std::vector<Document::Block>& blocks) {
  constexpr std::size_t kMaxListedCount = 5;
  for (const Rule& rule : validation.rules) {
    Listing all;
    for (const Problem& finding : validation.findings) {
      if (rule.severity == severity && finding.rule == rule.name)
        all.lines.push_back(describe_finding(finding));
    }
    if (all.lines.empty()) continue;
    const bool is_long = all.lines.size() > kMaxListedCount;
    blocks.push_back({Paragraph{format_text(
        "{} {}{}. {}", get_name(severity), rule.name,
        is_long ? format_text(" ({} times; --verbose lists all)", all.lines.size()) : "", rule.advice)}});
    const auto cut = is_long ? all.lines.begin() + kMaxListedCount : all.lines.end();
    blocks.push_back({Listing{{all.lines.begin(), cut}}});
    if (is_long) blocks.push_back({Listing{{cut, all.lines.end()}}, Detail::verbose});
  }
}

std::string summarize_relations(const Validation& validation) {
  std::vector<std::string> parts;
  for (const std::string_view name : kRelationNames) {
    Index count = 0;
    double worst = 0;
    for (const auto& [tensor, found] : validation.relations) {
      if (get_name(found.relation) != name) continue;
      ++count;
      worst = std::max(worst, found.relative_error);
    }
    if (count > 0)
      parts.push_back(format_text("{} {}{}", format_integer(count), name,
                                  worst > 0 && name != "different"
                                      ? format_text(" (RMS error up to {})", format_percent(worst))
                                      : ""));
  }
  return format_text("Against the source: {}.", join(parts, ", "));
}

}  // namespace

Document to_document(const Validation& validation) {
  Document document{"ulpgate validate", validation.get_outcome(), validation.provenance};
  document.add(
      Paragraph{format_text("Read {} ({}){}.", format_count(validation.tensors, "tensor"),
                            format_count(validation.values_scanned, "value"),
                            validation.architecture.empty() ? "" : " of " + validation.architecture)});
  if (!validation.relations.empty()) document.add(Paragraph{summarize_relations(validation)});
  if (validation.ranges)
    document.add(Paragraph{format_text("On a short seeded prompt, {}.", describe(*validation.ranges))});
  if (const auto& drift = validation.drift; drift && drift->positions > 0) {
    document.add(Paragraph{drift->largest_logit_error == 0
                               ? "Its logits are the source's, bit for bit."
                               : format_text("Its logits are up to {:.2g} from the source's; the mean KL is "
                                             "{:.2g}, and {} of {} top tokens change.",
                                             drift->largest_logit_error, drift->mean_kl(),
                                             drift->changed_top_tokens.size(), drift->positions)});
  }
  if (!validation.unchecked.empty())
    document.add(Paragraph{format_text("Not checked: {}.", join(validation.unchecked, "; "))});
  add_findings(validation, Severity::warning, document.body);
  document.conclude(validation.get_outcome() == Outcome::inconclusive
                        ? format_text("It cannot be decided, since {}.", join(validation.gaps, ", and "))
                        : format_text("{}, {}{}",
                                      format_count(validation.count_findings(Severity::error), "error"),
                                      format_count(validation.count_findings(Severity::warning), "warning"),
                                      validation.is_strict ? " (strict)" : ""));
  add_findings(validation, Severity::error, document.conclusion);
  return document;
}

std::string to_json(const Validation& validation) {
  ResultJson json = make_result_header("validate", validation.get_outcome(), validation.provenance);
  json.update({{"architecture", to_text_or_null(validation.architecture)},
               {"tensors", validation.tensors},
               {"values_scanned", validation.values_scanned},
               {"unchecked", validation.unchecked},
               {"gaps", validation.gaps},
               {"findings", ResultJson::array()},
               {"relations", ResultJson::array()},
               {"forward", nullptr}});
  for (const Problem& finding : validation.findings) {
    const Rule& rule = validation.get_rule(finding);
    json["findings"].push_back({{"severity", get_name(rule.severity)},
                                {"rule", rule.name},
                                {"tensor", to_text_or_null(finding.subject)},
                                {"file", finding.file},
                                {"message", describe_finding(finding)},
                                {"advice", rule.advice}});
  }
  for (const auto& [tensor, found] : validation.relations) {
    json["relations"].push_back({{"tensor", tensor},
                                 {"relation", get_name(found.relation)},
                                 {"exponent", found.exponent},
                                 {"relative_error", found.relative_error}});
  }
  if (const auto& ranges = validation.ranges) {
    json["forward"] = {{"first_overflow", make_overflow_json(ranges->first_overflow())},
                       {"tightest", make_range_json(ranges->tightest())}};
  }
  if (const auto& drift = validation.drift) {
    json["forward"]["against_source"] = {{"largest_logit_error", drift->largest_logit_error},
                                         {"mean_kl", drift->mean_kl()},
                                         {"changed_top_tokens", drift->changed_top_tokens.size()},
                                         {"positions", drift->positions}};
  }
  return to_text(json);
}

}  // namespace ulpgate
