#include "conformance/results/validation.h"

namespace ulpgate {

const Rule& Validation::get_rule(const Problem& finding) const {
  const auto rule = std::ranges::find(rules, finding.rule, &Rule::name);
  if (rule == rules.end()) fail("there is no rule {}", finding.rule);
  return *rule;
}

Index Validation::count_findings(Severity severity) const {
  return std::ranges::count(findings, severity,
                            [&](const Problem& finding) { return get_rule(finding).severity; });
}

Outcome Validation::get_outcome() const {
  if (count_findings(Severity::error) > 0 || (is_strict && !findings.empty())) return Outcome::fail;
  return gaps.empty() ? Outcome::pass : Outcome::inconclusive;
}

}  // namespace ulpgate
