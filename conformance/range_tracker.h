#pragma once

#include <optional>
#include <string>
#include <vector>

#include "conformance/interpreters/ideal.h"
#include "conformance/results/ranges.h"
#include "core/forward.h"

namespace ulpgate {

// Watches a forward pass that yields every stage. Its memory does not grow with the tokens.
class RangeTracker {
 public:
  RangeTracker(const Model& model, std::span<const Index> tokens, Forward& pass);
  // For each result of the pass, before the next.
  void add(const StageRows& rows);
  [[nodiscard]] const Ranges& ranges() const { return ranges_; }

 private:
  [[nodiscard]] Index count_underflows(const StageRows& rows, const std::vector<std::vector<Index>>& zeros);

  Index tokens_;
  Ideal ideal_;
  Evaluator unrounded_;
  Ranges ranges_;
};

Ranges track_ranges(const Model& model, std::span<const Index> tokens, const Operators& operators,
                    const Progress& progress = ignore_progress);

}  // namespace ulpgate
