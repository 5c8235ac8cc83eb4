#include "conformance/results/gate_result.h"

#include "core/text.h"

namespace ulpgate {

Outcome GateResult::get_outcome() const {
  if (!std::ranges::all_of(checks, &CheckResult::passed)) return Outcome::fail;
  const bool has_gap =
      std::ranges::any_of(checks, [](const CheckResult& check) { return !check.gap.empty(); });
  return checks.empty() || has_gap ? Outcome::inconclusive : Outcome::pass;
}

std::string GateResult::make_replay_command(const CheckResult& check) const {
  return format_text(
      "{} --filter {}{}", replay_prefix, quote_for_shell(check.name),
      check.failing_backend.empty() ? "" : " --path " + quote_for_shell(check.failing_backend));
}

}  // namespace ulpgate
