#pragma once

#include <memory>

#include "core/operators.h"

namespace ulpgate {

// The same formulas with no rounding: stored weights, exact folding and division, and the contract's
// constants. What is left is the error of the working precision.
class Ideal {
 public:
  static constexpr Index kMaxBits = 4096;

  // In fp64 on Eigen, or with `bits` of precision on Boost.Multiprecision. The latter runs on one
  // thread, and only one such object may be at work at a time.
  explicit Ideal(Index bits = 0);

  [[nodiscard]] const Operators& operators() const { return *operators_; }
  // A result of these operators as a matrix that anyone can read.
  [[nodiscard]] static Matrix to_readable(const Matrix& result);

 private:
  std::shared_ptr<const Operators> operators_;
};

}  // namespace ulpgate
