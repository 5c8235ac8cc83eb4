#pragma once

#include "conformance/interpreters/noise.h"
#include "core/expression.h"
#include "ulpgate/judge.h"

namespace ulpgate::formula {

// Roundings that a kernel may add to a formula's own, and the verdict that needing them earns.
struct Level {
  Verdict verdict;
  std::string cause;
  std::string detail;
  NoiseModel model = {};
  std::function<Expr(const Expr&)> rewrite = std::identity();
};

// Those that apply to this formula, from the best verdict to the worst.
std::vector<Level> list_levels(const Expr& formula);

}  // namespace ulpgate::formula
