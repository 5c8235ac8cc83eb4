#pragma once

#include <map>

#include "ulpgate/judge.h"
#include "ulpgate/report.h"

namespace ulpgate {

// A tensor of a trace that is not a stage.
struct UnknownName {
  std::string name;
  std::string nearest;
  bool is_meant_as_stage = false;  // as far as its name shows
};

struct StageMatch {
  std::string stage;
  std::string tensor;
  std::string layout;
  double distance = 0;  // Σ|actual - expected| / Σ|expected|, on the last tokens
};

// How the stages were found among tensors of any names.
struct Matching {
  std::vector<StageMatch> matches;
  std::optional<StageMatch> first_lost;  // the stage from which on nothing matches, and the nearest tensor
  std::string other_output;              // a tensor that may be the run's output in place of the matched one
  std::map<std::string, std::string, std::less<>> names;  // the name map that repeats the matches
  Index tensor_count = 0;
  Index sequence_index = 0;  // in the batch
  Index sequence_count = 1;
};

// The verdicts on a trace.
struct Judgement {
  Provenance provenance;
  Verdict required = Verdict::narrower;
  std::vector<StageVerdict> stages;  // all of the model's, in order
  std::vector<UnknownName> unknown;
  std::vector<std::string> unexercised;  // features that the trace does not test
  std::string layer_output_role;
  std::vector<std::string> gaps;  // why the trace cannot pass, even if no stage is below the required verdict

  std::optional<Matching> matching;

  [[nodiscard]] bool is_below_required(const StageVerdict& stage) const {
    return stage.verdict > required && stage.verdict != Verdict::unjudged;
  }
  // The first stage below the required verdict. A merely plausible span counts only if nothing worse does.
  [[nodiscard]] const StageVerdict* find_first_wrong() const;
  [[nodiscard]] Outcome get_outcome() const;
};

}  // namespace ulpgate
