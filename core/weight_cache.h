#pragma once

#include <functional>
#include <unordered_map>

#include "core/node.h"

namespace ulpgate {

// Weights as one Operators object has cast, folded or divided them. Matrices stay while the budget
// lasts. None is ever evicted: a forward pass visits them in a cycle, where eviction would always miss.
class WeightCache {
 public:
  explicit WeightCache(Index budget_bytes = 0) : remaining_bytes_(budget_bytes) {}

  // With `keeps_if_small`, a gain, bias or scale stays whatever the budget.
  Matrix get(const Expr& weight, Range rows, bool keeps_if_small, const std::function<Matrix()>& prepare);
  // For a weight that is cached and has been used for a few single tokens, as in decoding; otherwise null.
  const PackedGemv* get_packed(const Operators& operators, const Expr& weight, Range rows);

 private:
  struct Entry {
    Expr weight;  // keeps the key's address from being reused
    Range rows;
    Matrix value;
    Index token_count = 0;
    PackedGemv packed = nullptr;
  };
  Entry* find_entry(const Expr& weight, Range rows);

  Index remaining_bytes_;
  std::unordered_multimap<const Node*, Entry> entries_;
};

}  // namespace ulpgate
