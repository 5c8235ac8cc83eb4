#pragma once

#include "kernels/bounds.h"
#include "kernels/cuda/device/operands.h"

// The reductions over groups of columns. An item is a group.
namespace ulpgate::cuda {

inline kernels::Moments compute_moments(const Team& team, const MatrixView& x, Index row, Range cols,
                                        bool is_centered) {
  kernels::Moments moments{};
  ULPGATE_UNROLL(4)
  for (Index col = cols.begin + team.lane(); col < cols.end; col += team.size()) {
    const double value = x.get(row, col);
    moments.sum += value;
    moments.squares += value * value;
  }
  return {is_centered ? team.sum(moments.sum) : 0, team.sum(moments.squares)};
}

struct NormalizeGroups {
  MatrixView x;
  MatrixView gain;  // either may be absent
  MatrixView bias;
  MatrixView y;
  Index group;
  double epsilon;
  bool is_centered;
  UndecidedList undecided = {};

  void run(const Team& team, Index item) const {
    const Index row = item * group / x.cols;
    const Range cols = Range{0, group}.shifted(item * group % x.cols);
    const kernels::Moments moments = compute_moments(team, x, row, cols, is_centered);
    const kernels::Scaling scaling = kernels::compute_scaling(moments, group, epsilon, is_centered);
    const auto normalize = [&](Index col) -> std::optional<double> {
      if (!std::isfinite(moments.squares)) return kNaN;
      if (!scaling.is_accurate()) return std::nullopt;
      // Adding +0 turns an exact -0 into +0, as a centered norm must.
      const double offset = !is_centered ? -0.0 : bias.is_absent() ? 0.0 : bias.get(0, col) + 0.0;
      return kernels::try_round_normalized(y.format, scaling, x.get(row, col),
                                           gain.is_absent() ? 1 : gain.get(0, col), offset);
    };
    for (Index col = cols.begin + team.lane(); col < cols.end; col += team.size())
      undecided.set_or_list(y, row, col, normalize(col));
  }
};

struct MeasureLengths {
  MatrixView x;
  MatrixView y;
  Index group;
  UndecidedList undecided = {};

  void run(const Team& team, Index item) const {
    const Index row = item / y.cols;
    const Index col = item % y.cols;
    const double squares = compute_moments(team, x, row, Range{0, group}.shifted(col * group), false).squares;
    if (team.is_leader())
      undecided.set_or_list(y, row, col, kernels::try_round_length(y.format, squares, group));
  }
};

}  // namespace ulpgate::cuda
