#pragma once

#include "conformance/judge/measurement.h"

// A fused attention kernel rounds at points of its own, so no interval of the contract's formula describes
// it. This predicts the noise that such roundings make, and measures a result against it.
namespace ulpgate::judge {

inline constexpr double kMaxRowRatio = 4;       // times σ, for the RMS error of a head's row
inline constexpr double kMaxElementRatio = 12;  // and for one element

// The variance of rounding x, or of the fp32 sums behind it if that is more.
double get_rounding_variance(Format format, double x);
// The variance that a kernel with unrounded scores is allowed in one of them.
double get_score_variance(Format format, double score);

// The errors of one head's row, beside their predicted noise.
struct RowError {
  double squared_error = 0;
  double variance = 0;
  double squared_size = 0;
  double max_squared_z = 0;  // of an element's error, in units of its σ

  // Returns the element's squared z.
  double add(double value, double center, double element_variance);
  // The row violates its noise if this is above kMaxRowRatio.
  [[nodiscard]] double get_ratio() const;
  // A bound that a row of zeros would keep says nothing.
  [[nodiscard]] bool is_vacuous() const { return kMaxRowRatio * kMaxRowRatio * variance > squared_size; }
};

// One way to compute attention: a formula whose scores are unrounded, or have that formula's roundings.
struct AttentionForm {
  Expr formula;
  bool rounds_scores = false;
};

// Unrounded scores first, and then each way in which unfused code rounds them.
std::vector<AttentionForm> list_attention_forms(const StageContext& context, const Expr& formula);

// For each element of some rows.
struct NoisePrediction {
  Matrix center;
  Matrix variance;  // not finite where fp32 cannot resolve the scores
  Matrix
      may_flip;  // for each head: a score that matters is so near a tie that it may round to a distant number
};

struct NoiseMeasurement {
  std::vector<Element> violations = {};
  Index unbounded_count = 0;
  Index violated_row_count = 0;  // of single heads
  double max_ratio = 0;          // of a head's RMS error in one row to its σ
  double squared_error = 0;      // Σ (error / σ)²
  Element furthest = {0, 0};
  Interval allowed = {0, 0};  // for that element
};

class AttentionNoise {
 public:
  explicit AttentionNoise(const StageContext& context);

  [[nodiscard]] NoisePrediction predict(const AttentionForm& form, Range rows) const;
  // With `trusts_contract`, a head's row that has the contract's bits is not measured.
  [[nodiscard]] NoiseMeasurement measure(const NoisePrediction& prediction, Range rows,
                                         const Matrix& contract, const Matrix& actual,
                                         bool trusts_contract) const;

 private:
  [[nodiscard]] Matrix evaluate_lengths(const Expr& heads, Range rows) const;

  const StageContext& context_;
  Expr products_;  // null if the scores are an input
  // Kernels mask by adding -inf and multiplying by 0, so an extreme key reaches all of its head, and an
  // extreme value all of its channel. Both are NaN where an input is not finite.
  std::vector<double> max_key_lengths_;
  std::vector<double> max_values_;
};

}  // namespace ulpgate::judge
