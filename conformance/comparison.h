#pragma once

#include <cstring>
#include <optional>
#include <string>

#include "conformance/results/gate_result.h"
#include "core/model.h"

namespace ulpgate {

// Calls visit(row, col) for each pair of elements that are not the same value, in order.
template <typename Visit>
void for_each_difference(const Matrix& a, const Matrix& b, const Visit& visit) {
  constexpr Index kRunLength = 16;
  for (Index r = 0; r < a.rows(); ++r) {
    const auto has_same_bytes = [&](Range cols) {
      return a.format() == b.format() &&
             std::memcmp(a.at(r, cols.begin), b.at(r, cols.begin), cols.size() * a.element_bytes()) == 0;
    };
    if (has_same_bytes({0, a.cols()})) continue;
    for_each_block({0, a.cols()}, kRunLength, [&](Range run) {
      if (has_same_bytes(run)) return;
      for (Index c = run.begin; c < run.end; ++c) {
        if (!is_same_value(a.get(r, c), b.get(r, c))) visit(r, c);
      }
    });
  }
}

inline Index count_differences(const Matrix& a, const Matrix& b) {
  Index count = 0;
  for_each_difference(a, b, [&](Index, Index) { ++count; });
  return count;
}

// The elements that a replay changes from the contract, compared with the actual values.
struct Agreement {
  Index changed_count = 0;
  Index matching_count = 0;     // to the actual value
  Index replay_only_count = 0;  // where the actual value is the contract's
};
Agreement measure_agreement(const Matrix& contract, const Matrix& actual, const Matrix& replayed);

// k such that `other` is about 2^k times as large as `truth`; 0 if either is all zeros.
int fit_exponent(const Matrix& ideal_values, const Matrix& other);

// The index is the row and the column.
std::optional<Mismatch> find_first_mismatch(std::string name, const Matrix& expected, const Matrix& actual);
// In the order of the model's stages, over those that `actual` holds.
std::optional<Mismatch> find_first_mismatch(const Model& model, const Tensors& expected,
                                            const Tensors& actual);

// Where column `col` of a token's row lies in the stage's tensor, in a trace of `tokens` tokens.
Shape get_traced_index(const Stage& stage, Index tokens, Index token, Index col);

// How far one matrix lies from another, over the elements that are finite in both.
struct Distance {
  Index count = 0;
  Index equal = 0;
  double largest = 0;
  double squared_error = 0;
  double squared_size = 0;

  void add(const Matrix& ideal_values, const Matrix& other);
  [[nodiscard]] double rms() const;
  [[nodiscard]] double relative_rms() const;
  [[nodiscard]] double equal_fraction() const;
};

}  // namespace ulpgate
