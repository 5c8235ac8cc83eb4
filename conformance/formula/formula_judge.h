#pragma once

#include "conformance/formula/mutants.h"
#include "ulpgate/judge.h"

namespace ulpgate::formula {

// One output of someone's kernel, and the formula that it should follow.
struct Claim {
  std::string name;
  Expr formula;   // over literals, with no symbolic axis
  Matrix actual;  // its elements in row-major order
  // The values that the output can have, if they are fewer than those of the formula's format: fp8 or
  // integers.
  std::optional<ValueSet> stored = {};
};

// Judges the output by the noise that the formula's own roundings predict.
StageVerdict judge_claim(const Claim& claim, const Labels& labels = {});

}  // namespace ulpgate::formula
