#pragma once

#include "kernels/bounds.h"
#include "kernels/cuda/device/operands.h"

// The softmax and the loss, which share a sum of exponentials.
namespace ulpgate::cuda {

// CUDA documents exp as within 1 ULP. It is taken to be within 16.
inline double bound_team_exponentials(Index count, int team_size) {
  return kernels::bound_exponential_sum(32 * kernels::kUnit64, count_additions(count, team_size));
}

struct Exponentials {
  double top;    // +inf if a score that is no mask is not finite
  double total;  // Σ e^(score - top)
};

inline Exponentials sum_exponentials(const Team& team, const MatrixView& scores, Index row, Range cols,
                                     bool has_masks) {
  double top = -kInfinity;
  ULPGATE_UNROLL(4)
  for (Index col = cols.begin + team.lane(); col < cols.end; col += team.size()) {
    const double score = scores.get(row, col);
    top = std::max(top, std::isfinite(score) || (has_masks && score < 0) ? score : kInfinity);
  }
  top = team.max(top);
  double total = 0;
  for (Index col = cols.begin + team.lane(); col < cols.end; col += team.size())
    total += std::exp(scores.get(row, col) - top);
  return {top, team.sum(total)};
}

// An item is one head of one row.
struct ComputeSoftmax {
  MatrixView scores;
  MatrixView y;
  HeadLayout layout;
  UndecidedList undecided = {};

  void run(const Team& team, Index item) const {
    const Index row = item / layout.head_count;
    const Index first = item % layout.head_count * layout.key_count;
    const Range visible = layout.get_visible(row).shifted(first);
    const Exponentials sum = sum_exponentials(team, scores, row, visible, !layout.is_ordered);
    const double reciprocal = 1 / sum.total;
    const double error = kernels::bound_probability(bound_team_exponentials(visible.size(), team.size()));
    const auto compute = [&](Index col) -> std::optional<double> {
      if (!visible.contains(col)) return 0.0;
      const double score = scores.get(row, col);
      if (!layout.is_ordered && score == -kInfinity) return 0.0;
      if (sum.top == kInfinity) return kNaN;
      return kernels::try_round_probability(y.format, std::exp(score - sum.top) * reciprocal, error);
    };
    for (Index col = first + team.lane(); col < first + layout.key_count; col += team.size())
      undecided.set_or_list(y, row, col, compute(col));
  }
};

// The values of RowLosses. An item is a row.
struct ComputeRowLosses {
  MatrixView logits;
  const std::byte* targets;  // int64
  MatrixView losses;         // one row, in fp64

  void run(const Team& team, Index row) const {
    const auto [top, total] = sum_exponentials(team, logits, row, {0, logits.cols}, false);
    const double target = logits.get(row, load<Index>(targets + row * sizeof(Index)));
    if (team.is_leader()) losses.set(0, row, top == kInfinity ? kNaN : std::log(total) + (top - target));
  }
};

}  // namespace ulpgate::cuda
