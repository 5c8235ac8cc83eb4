#pragma once

#include "conformance/match/candidates.h"
#include "core/progress.h"

namespace ulpgate::match {

struct SearchResult {
  std::map<Index, Candidate> matches;  // by the stage's index
  Index equal_count = 0;               // of those, the ones that differ from their stage only by rounding
  // The first stage that nothing matches and from which on nothing does, with the nearest tensor.
  std::optional<std::pair<Index, Candidate>> first_lost;
};

// Takes the stages in order, computes each from those matched so far, and looks for it. `pinned` stages are
// not looked for. docs/checking-a-port.md gives the rules.
SearchResult search_stages(const Model& model, std::span<const Index> tokens, CandidateIndex& index,
                           const std::map<Index, Candidate>& pinned, const Progress& progress);

}  // namespace ulpgate::match
