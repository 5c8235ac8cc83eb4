#include "reports/gate_report.h"

#include <set>

#include "core/text.h"
#include "reports/json_parts.h"
#include "reports/wording.h"

namespace ulpgate {
namespace {

std::string get_category(const CheckResult& check) { return check.name.substr(0, check.name.find('/')); }

// Such as "operator/linear".
std::string get_group(const CheckResult& check) {
  return check.name.substr(0, check.name.find('/', get_category(check).size() + 1));
}

double sum_seconds(const GateResult& result) {
  double seconds = 0;
  for (const CheckResult& check : result.checks) seconds += check.seconds;
  return seconds;
}

std::vector<const CheckResult*> list_failures(const GateResult& result) {
  std::vector<const CheckResult*> failures;
  for (const CheckResult& check : result.checks) {
    if (!check.passed()) failures.push_back(&check);
  }
  return failures;
}

Listing list_failure_details(const GateResult& result, const CheckResult& check) {
  Listing details;
  if (const std::optional<Mismatch>& mismatch = check.mismatch) {
    details.lines = {format_text("stage     {}", mismatch->stage),
                     format_text("index     {}, the first of {} that differ in {}", describe(mismatch->index),
                                 format_integer(mismatch->differing), format_integer(mismatch->compared)),
                     format_text("expected  {}", describe_bits(mismatch->format, mismatch->expected)),
                     format_text("actual    {}", describe_bits(mismatch->format, mismatch->actual))};
  }
  details.lines.push_back("replay    " + result.make_replay_command(check));
  return details;
}

Table make_category_table(const GateResult& result) {
  struct Tally {
    std::string family;
    Index checks = 0;
    Index failed = 0;
    Index compared = 0;
  };
  std::vector<Tally> tallies;
  for (const CheckResult& check : result.checks) {
    auto tally = std::find_if(tallies.begin(), tallies.end(),
                              [&](const Tally& known) { return known.family == get_category(check); });
    if (tally == tallies.end()) tally = tallies.insert(tally, {get_category(check)});
    ++tally->checks;
    tally->failed += check.passed() ? 0 : 1;
    tally->compared += check.compared;
  }
  Table table{{"checks", "run", "failed", "values compared"}};
  for (const Tally& tally : tallies)
    table.rows.push_back({tally.family, format_integer(tally.checks), format_integer(tally.failed),
                          format_integer(tally.compared)});
  return table;
}

TestCase to_test_case(const GateResult& result, const CheckResult& check) {
  if (!check.passed())
    return {get_category(check),
            check.name,
            Outcome::fail,
            check.failure,
            list_failure_details(result, check).lines,
            check.seconds};
  return {get_category(check),
          check.name,
          check.gap.empty() ? Outcome::pass : Outcome::inconclusive,
          check.gap.empty() ? check.summary : check.gap,
          {},
          check.seconds};
}

// One fault fails many checks of its operator, which must not crowd out those of another.
void add_other_failures(Document& document, const std::vector<const CheckResult*>& failures) {
  constexpr std::size_t kMaxGroupCount = 12;
  if (failures.size() == 1) return;
  document.add(Heading{"Other failures"});
  std::set<std::string> subjects = {get_group(*failures[0])};
  for (const CheckResult* check : std::span(failures).subspan(1)) {
    const bool is_new = subjects.size() < kMaxGroupCount && subjects.insert(get_group(*check)).second;
    document.add(Listing{{check->name + ": " + check->failure}}, is_new ? Detail::brief : Detail::verbose);
  }
  if (subjects.size() < failures.size())
    document.add(Listing{{format_text("{} in all; --verbose lists each", failures.size() - 1)}});
}

}  // namespace

Document to_document(const GateResult& result) {
  constexpr std::size_t kFewChecks = 6;
  Document document{"ulpgate gate", result.get_outcome(), result.provenance};
  const std::vector<const CheckResult*> failures = list_failures(result);
  const bool is_few = result.checks.size() <= kFewChecks;
  document.add(make_category_table(result));
  for (const CheckResult& check : result.checks) {
    document.test_cases.push_back(to_test_case(result, check));
    if (check.summary.empty() && check.metrics.empty()) continue;
    const bool is_headline =
        check.name.starts_with("proof/") || check.name == format_text("model/{}", kUserCase);
    const bool is_brief = is_few || (is_headline && failures.empty() && !check.summary.empty());
    document.add(Paragraph{check.summary.empty() ? check.name : check.name + ": " + check.summary},
                 is_brief ? Detail::brief : Detail::verbose);
    Table metrics;
    for (const Metric& metric : check.metrics)
      metrics.rows.push_back({metric.name, format_number(metric.value)});
    if (!metrics.rows.empty()) document.add(metrics, is_few ? Detail::brief : Detail::verbose);
  }

  std::string paths = join(result.provenance.cpu_paths, ", ");
  if (const auto& device = result.provenance.device) paths += format_text(" ({})", describe(*device));
  const auto undecided =
      std::ranges::find_if(result.checks, [](const CheckResult& check) { return !check.gap.empty(); });
  if (failures.empty() && undecided != result.checks.end()) {
    document.conclude(
        format_text("{}: {}. ulpgate validate names a weight that is not finite, or an overflow.",
                    undecided->name, undecided->gap));
    return document;
  }
  if (failures.empty()) {
    document.conclude(format_text("{} in {:.1f} s, with seed {}, on {}",
                                  format_count(std::ssize(result.checks), "check"), sum_seconds(result),
                                  result.provenance.seed.value_or(0), paths));
    return document;
  }
  add_other_failures(document, failures);
  document.conclude(format_text("{} of {}. The first is {}: {}", failures.size(),
                                format_count(std::ssize(result.checks), "check"), failures[0]->name,
                                failures[0]->failure));
  document.conclusion.push_back({list_failure_details(result, *failures[0])});
  return document;
}

std::string to_json(const GateResult& result) {
  ResultJson json = make_result_header("gate", result.get_outcome(), result.provenance);
  for (const CheckResult& check : result.checks) {
    ResultJson entry = {{"name", check.name},
                        {"verdict", !check.passed()     ? "fail"
                                    : check.gap.empty() ? "pass"
                                                        : "inconclusive"},
                        {"compared", check.compared},
                        {"seconds", check.seconds},
                        {"summary", to_text_or_null(check.summary)},
                        {"figures", ResultJson::object()},
                        {"failure", to_text_or_null(check.failure)},
                        {"gap", to_text_or_null(check.gap)},
                        {"mismatch", nullptr},
                        {"replay", result.make_replay_command(check)}};
    for (const Metric& metric : check.metrics) entry["figures"][metric.name] = metric.value;
    if (const std::optional<Mismatch>& mismatch = check.mismatch) {
      entry["mismatch"] = {{"stage", mismatch->stage},
                           {"index", mismatch->index},
                           {"expected", make_bits_json(mismatch->format, mismatch->expected)},
                           {"actual", make_bits_json(mismatch->format, mismatch->actual)},
                           {"differing", mismatch->differing}};
    }
    if (check.ranges) {
      entry["first_overflow"] = make_overflow_json(check.ranges->first_overflow());
      for (const StageRange& range : check.ranges->stages) entry["ranges"].push_back(make_range_json(range));
    }
    json["checks"].push_back(std::move(entry));
  }
  return to_text(json);
}

}  // namespace ulpgate
