#include "core/text.h"
#include "reports/wording.h"
#include "ulpgate/report.h"

namespace ulpgate {
namespace {

// The document's own cases, and one for its conclusion unless they already give its outcome.
std::vector<TestCase> list_test_cases(const Document& document) {
  std::vector<TestCase> cases = document.test_cases;
  const Outcome outcome = document.outcome.value_or(Outcome::pass);
  if (std::ranges::contains(cases, outcome, &TestCase::outcome)) return cases;
  std::vector<std::string> lines = list_conclusion_lines(document);
  cases.push_back({"ulpgate", document.title, outcome, lines.empty() ? "" : lines.front(), lines});
  return cases;
}

std::string to_xml(const TestCase& test_case) {
  std::string xml =
      format_text(R"(<testcase classname="{}" name="{}" time="{:.3f}">)", escape_markup(test_case.category),
                  escape_markup(test_case.name), test_case.seconds);
  if (test_case.outcome != Outcome::pass) {
    const std::string_view tag = test_case.outcome == Outcome::fail ? "failure" : "error";
    xml += format_text("<{} message=\"{}\">", tag, escape_markup(test_case.message));
    for (const std::string& line : test_case.details) xml += escape_markup(line) + "\n";
    xml += format_text("</{}>", tag);
  } else if (!test_case.message.empty()) {
    xml += format_text("<system-out>{}</system-out>", escape_markup(test_case.message));
  }
  return xml + "</testcase>\n";
}

}  // namespace

std::string to_junit(const Document& document) {
  const std::vector<TestCase> cases = list_test_cases(document);
  double seconds = 0;
  for (const TestCase& test_case : cases) seconds += test_case.seconds;
  std::string xml = format_text(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      "<testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"{}\" time=\"{:.3f}\">\n<properties>\n",
      escape_markup(document.title), cases.size(),
      std::ranges::count(cases, Outcome::fail, &TestCase::outcome),
      std::ranges::count(cases, Outcome::inconclusive, &TestCase::outcome), seconds);
  const auto add_property = [&](std::string_view name, std::string_view value) {
    xml += format_text("<property name=\"{}\" value=\"{}\"/>\n", escape_markup(name), escape_markup(value));
  };
  const Provenance& provenance = document.provenance;
  add_property("version", get_version());
  add_property("cpu_paths", join(provenance.cpu_paths, " "));
  if (provenance.device) add_property("device", describe(*provenance.device));
  if (provenance.seed) add_property("seed", std::to_string(*provenance.seed));
  for (const auto& [name, digest] : provenance.digests) add_property("digest." + name, digest);
  xml += "</properties>\n";
  for (const TestCase& test_case : cases) xml += to_xml(test_case);
  return xml + "</testsuite>\n</testsuites>\n";
}

}  // namespace ulpgate
