#pragma once

#include <cmath>

#include "conformance/interpreters/emulation.h"
#include "core/operators.h"
#include "ulpgate/judge.h"

// The contract's formulas on intervals that hold every result a conforming implementation can give.
// docs/bounds.md derives the bounds.
namespace ulpgate {

// An element of a result of Intervals, or of an ordinary matrix.
inline Interval get_interval(const Matrix& x, Index row, Index col) {
  if (x.format() == Format::opaque) return *x.at<Interval>(row, col);
  return {x.get(row, col), x.get(row, col)};
}

// Error that another algorithm for the same formula has, beyond what the contract's is allowed.
enum class Allowance : std::uint8_t {
  none,
  absolute_function_error,        // tanh and the sigmoid are accurate relative to 1, not to their value
  flushed_steps,                  // any step below fp32's least normal number may be zero
  softmax_in_steps,               // each step of a softmax may be rounded to the result's format
  softmax_with_narrow_sum,        // each step is, and so is the sum after every term
  chunked_recurrence,             // decays multiply through their cumulative logarithm
  chunked_recurrence_in_16_bits,  // likewise, with the operands of products rounded to the inputs' format
};

inline constexpr Index kChunkLength = 64;  // the longest that those two allow for

struct BoundOptions {
  bool wider = false;         // any rounding may also be left out
  bool typical = false;       // the bounds on sums that hold for 99% of results, not those that hold for all
  double typical_factor = 1;  // on a linear map's typical radius
  Accumulator accumulator = kAnyFp32Accumulator;
  Narrowing narrowing = Narrowing::nearest;
  std::optional<Narrowing> tf32 = {};
  Allowance allowance = Allowance::none;

  friend bool operator==(const BoundOptions&, const BoundOptions&) = default;
};

class Intervals final : public Operators {
 public:
  explicit Intervals(BoundOptions options) : options_(options) {}
  ULPGATE_OVERRIDE_OPERATORS;
  // A comparison is the interval [0, 0], [1, 1] or, if it can go either way, [0, 1].
  [[nodiscard]] Matrix compare(Comparison comparison, const Matrix& a, const Matrix& b) const override;
  [[nodiscard]] Matrix select(const Matrix& condition, const Matrix& if_true,
                              const Matrix& if_false) const override;

 private:
  BoundOptions options_;
};

}  // namespace ulpgate
