#include "conformance/results/judgement.h"

namespace ulpgate {

const StageVerdict* Judgement::find_first_wrong() const {
  const StageVerdict* first_plausible = nullptr;
  for (const StageVerdict& stage : stages) {
    if (!is_below_required(stage)) continue;
    if (stage.verdict != Verdict::plausible) return &stage;
    if (first_plausible == nullptr) first_plausible = &stage;
  }
  return first_plausible;
}

Outcome Judgement::get_outcome() const {
  const StageVerdict* first = find_first_wrong();
  if (first == nullptr) return gaps.empty() ? Outcome::pass : Outcome::inconclusive;
  return first->verdict == Verdict::plausible ? Outcome::inconclusive : Outcome::fail;
}

}  // namespace ulpgate
