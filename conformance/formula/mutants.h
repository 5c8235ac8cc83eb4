#pragma once

#include <map>

#include "core/expression.h"

namespace ulpgate::formula {

// Where each node comes from, such as "norm.py:12".
using Labels = std::map<const Node*, std::string>;

// A formula with one likely mistake.
struct Mutant {
  std::string cause;
  // Both take the value of the parameter, if it has one.
  std::function<Expr(double)> build;
  std::function<std::string(double)> describe;
  std::optional<double> parameter = {};  // the formula's own value of a constant that is to be fitted
};

// The more general come first. Of a long formula, only the first and last steps are mutated.
std::vector<Mutant> list_mutants(const Expr& formula, const Labels& labels);

// With a 16-bit rounding that the formula lacks, which even the ideal keeps. The formula's own roundings
// resemble these, so they may explain an alarm but never raise one.
std::vector<Mutant> list_rounding_mutants(const Expr& formula, const Labels& labels);

}  // namespace ulpgate::formula
