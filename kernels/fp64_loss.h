#pragma once

#include <functional>

#include "core/float_environment.h"
#include "kernels/rounding.h"
#include "ulpgate/operators.h"

namespace ulpgate::kernels {

// Each row's ln(total) + (top - target), where total = Σ e^(x - top); NaN for a row that is not finite.
struct RowLosses {
  std::vector<double> values;
  double total_error;  // relative
};

// A relative error in a row's total is an absolute one in its logarithm. Both parts of its loss are positive,
// so the library's log, taken to be within 16 ULP, and the compensated sum over the rows add a relative
// error.
class Fp64Loss final : public LossSum {
 public:
  using ComputeRows = std::function<RowLosses(const Matrix& logits, std::span<const Index> targets)>;
  explicit Fp64Loss(ComputeRows compute_rows) : compute_rows_(std::move(compute_rows)) {}

  void add(const Matrix& logits, std::span<const Index> targets) override {
    const DefaultFloatEnvironment environment;
    const RowLosses losses = compute_rows_(logits, targets);
    for (const double loss : losses.values) {
      const TwoSum step(sum_, loss);
      sum_ = step.sum;
      dropped_ += step.error;
    }
    row_count_ += static_cast<double>(logits.rows());
    row_error_ = 1.01 * losses.total_error;
  }

  std::optional<Matrix> mean() override {
    const DefaultFloatEnvironment environment;
    const double center = (sum_ + dropped_) / row_count_;
    const auto result = std::isnan(center) ? center
                                           : try_round_interval(Format::fp32, center,
                                                                row_error_ + 64 * kUnit64 * std::abs(center));
    return result ? std::optional(Matrix::scalar(Format::fp32, *result)) : std::nullopt;
  }

 private:
  ComputeRows compute_rows_;
  double sum_ = 0;
  double dropped_ = 0;
  double row_count_ = 0;
  double row_error_ = 0;
};

}  // namespace ulpgate::kernels
