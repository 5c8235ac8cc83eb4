#pragma once

#include "conformance/judge/context.h"

namespace ulpgate::judge {

// A quick test of long fused attention in 16 bits, by one pass in fp32. It holds each row to less noise than
// AttentionNoise predicts for unrounded scores, so a row that passes it needs no other test.
class AttentionScreen {
 public:
  // Null unless the scores are scaled products, and small enough for fp32 to resolve them.
  static std::unique_ptr<AttentionScreen> create(const StageContext& context);

  // For each row, at least what NoiseMeasurement::max_ratio would be. Infinite if a value is not finite.
  [[nodiscard]] std::vector<double> bound_ratios(Range rows, const Matrix& actual) const;

 private:
  // Some keys of one head, in fp32.
  struct KeyBlock {
    Matrix keys;
    Matrix values;          // a row for each channel
    Matrix squared_values;  // likewise, of every kKeyStride-th key
  };
  struct HeadSums;

  explicit AttentionScreen(const StageContext& context) : context_(context) {}
  [[nodiscard]] HeadSums sum_head(const Attention& attention, Range rows, Index head) const;

  const StageContext& context_;
  Matrix queries_;  // scaled, in fp32, from the first judged row on
  Index head_size_ = 0;
  std::vector<std::vector<KeyBlock>> heads_;
};

}  // namespace ulpgate::judge
