#pragma once

#include <cstdint>
#include <vector>

#include "reference/exact.h"
#include "ulpgate/matrix.h"

namespace ulpgate::reference {

// A row of bf16, fp16 or fp32 numbers, each split into an integer and a power of two.
class Factors {
 public:
  Factors(const Matrix& matrix, Index row, Range cols);
  Factors(const Matrix& matrix, Index row) : Factors(matrix, row, {0, matrix.cols()}) {}
  static Factors ones(Index count);

  [[nodiscard]] bool all_finite() const { return all_finite_; }

  // Σ a·b with no rounding: +0 if that is zero, and IEEE's infinity or NaN if a factor is one.
  friend Exact exact_dot(const Factors& a, const Factors& b);

 private:
  template <Format kFormat, typename Bits>
  void split();

  Matrix row_;
  // Number i is significands_[i] · 2^(exponents_[i] + bias_).
  std::vector<std::int32_t> significands_;
  std::vector<std::int16_t> exponents_;
  int bias_ = 0;
  int lowest_ = 0;
  int highest_ = 0;
  bool all_finite_ = true;
};

}  // namespace ulpgate::reference
