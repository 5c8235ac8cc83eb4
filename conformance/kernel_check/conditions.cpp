#include "conformance/kernel_check/conditions.h"

#include <map>
#include <ranges>
#include <set>

#include "core/text.h"

namespace ulpgate {

std::vector<std::string> list_failure_conditions(std::span<const TrialOutcome> outcomes,
                                                 std::string_view width_name) {
  constexpr std::size_t kMaxListedCount = 6;
  std::map<std::string, Index> wrong_patterns;  // with the least length that is wrong
  std::set<Index> wrong_widths;
  for (const auto& [pattern, width, length, is_wrong] : outcomes) {
    if (!is_wrong) continue;
    wrong_widths.insert(width);
    Index& least_length = wrong_patterns.try_emplace(pattern, length).first->second;
    least_length = std::min(least_length, length);
  }
  // A width counts as passing only if it got a trial like one that fails at another.
  std::set<Index> passing_widths;
  for (const auto& [pattern, width, length, is_wrong] : outcomes) {
    if (!wrong_widths.contains(width) && wrong_patterns.contains(pattern) &&
        length >= wrong_patterns[pattern])
      passing_widths.insert(width);
  }

  std::vector<std::string> conditions;
  if (!wrong_patterns.contains("normal") && wrong_patterns.size() <= kMaxListedCount)
    conditions.push_back(
        format_text("only on these inputs: {}", join(wrong_patterns | std::views::keys, ", ")));
  if (passing_widths.empty()) return conditions;
  const auto is_multiple_of = [](Index divisor) {
    return [divisor](Index width) { return width % divisor == 0; };
  };
  for (Index divisor = 2;
       divisor <= *passing_widths.begin() && passing_widths.size() > 1 && wrong_widths.size() > 1;
       divisor *= 2) {
    if (!std::ranges::all_of(passing_widths, is_multiple_of(divisor)) ||
        std::ranges::any_of(wrong_widths, is_multiple_of(divisor)))
      continue;
    conditions.push_back(format_text("only where {} is not a multiple of {}", width_name, divisor));
    return conditions;
  }
  if (wrong_widths.size() <= kMaxListedCount)
    conditions.push_back(format_text("where {} is {}, but not {}", width_name, join(wrong_widths, " or "),
                                     *passing_widths.begin()));
  return conditions;
}

}  // namespace ulpgate
