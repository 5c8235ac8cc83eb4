#pragma once

#include <vector>

#include "kernels/cpu/simd.h"
#include "ulpgate/matrix.h"

namespace ulpgate::kernels {

// The exact sum of the terms, rounded to odd, so that nearest() of it is correctly rounded. An exact
// zero is +0. The terms are products of fp32 numbers at most; they are overwritten.
double exact_sum(const Simd& simd, double* terms, Index count);

// The same for the products of two matrices' rows. Undecided results cluster, so it keeps the rows that
// it has widened lately.
class ExactDots {
 public:
  ExactDots(const Simd& simd, const Matrix& x, const Matrix& weight)
      : simd_(simd), x_{x, 8}, weight_{weight, 128} {}
  double of(Index t, Index n);

 private:
  struct WideRow {
    Index row = -1;
    std::vector<double> values;
    double largest = 0;
  };
  struct Factor {
    const Matrix& elements;
    Index most;
    std::vector<WideRow> slots = {};  // row r is kept in slot r % most
  };
  const WideRow& widened(Factor& factor, Index row) const;

  const Simd& simd_;
  Factor x_;
  Factor weight_;
  std::vector<double> products_;
};

}  // namespace ulpgate::kernels
