#pragma once

#include "conformance/formula/mutants.h"
#include "conformance/formula/noise_profile.h"
#include "conformance/formula/sampling.h"

namespace ulpgate::formula {

// Some elements of an output.
struct Sample {
  std::vector<AxisSelection> selections;
  std::vector<double> actual;
  std::vector<double> contract;

  // From an index of the sample to one of the output.
  [[nodiscard]] Index locate_on_axis(Index axis, Index index) const;
  [[nodiscard]] Shape locate(Index element, const Shape& sample_shape) const;
};

// A fault, and the sample's ideal values under it.
struct Explanation {
  std::string cause;
  std::string description;
  Expr formula;  // null for truncation
  std::vector<double> values;
  bool may_be_rounding = true;  // as a constant that is off by about a ULP of bf16 may be

  // True if the sample's error has this fault's effect in it, beyond chance.
  [[nodiscard]] bool is_found(const NoiseProfile& profile, const Sample& sample) const;
};

struct SampleContext {
  const Sample& sample;
  Restrictor& restrictor;
  const NoiseProfile& profile;
  const ValueSet& stored;
};

// Truncation and the mutants, with their constants fitted: those that bring the ideal nearer the
// sample.
std::vector<Explanation> list_explanations(const std::vector<Mutant>& mutants, const SampleContext& context);

// The nearest; of several that are as near, the first. Null if there is none.
const Explanation* choose_explanation(const std::vector<Explanation>& explanations,
                                      const NoiseProfile& profile, const Sample& sample);

}  // namespace ulpgate::formula
