#include "kernels/cpu/late_tiers.h"

#include "kernels/bounds.h"

namespace ulpgate::kernels {

LateTiers::~LateTiers() {
  engine_.count(Tier::linear_fp64, fp64_count_);
  engine_.count(Tier::linear_exact, exact_count_);
}

void LateTiers::decide(Index t, Index n, const std::byte* weight_row) {
  const Format format = y_.format();
  const DotTotals totals =
      engine_.simd.dot_fp64(format, x_.at(t), weight_row != nullptr ? weight_row : weight_.at(n), x_.cols());
  ++fp64_count_;
  std::optional<double> result = try_round_dot(format, totals, x_.cols());
  if (!result) {
    ++exact_count_;
    result = round_nearest(format, exact_dots_.of(t, n));
  }
  const std::array<float, padded(1)> value = {static_cast<float>(*result)};
  engine_.simd.from_float(format, value.data(), 1, y_.at(t, n));
}

}  // namespace ulpgate::kernels
