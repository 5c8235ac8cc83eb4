#pragma once

#include "kernels/cuda/device/operands.h"
#include "kernels/functions.h"

namespace ulpgate::cuda {

// Interprets an elementwise formula. An item is a result.
struct RunSteps {
  static constexpr int kMaxInputCount = 8;
  static constexpr int kMaxStepCount = 16;

  struct Input {
    MatrixView matrix;
    double constant = 0;  // stands for a matrix that is absent
  };
  struct Instruction {
    Step step = {};
    // If not null, the step's result for each value of its operand, which has the 16-bit `key_format`.
    const std::byte* table = nullptr;
    Format key_format = Format::bf16;
  };

  MatrixView y;
  int input_count = 0;
  int step_count = 0;
  std::array<Input, kMaxInputCount> inputs = {};
  std::array<Instruction, kMaxStepCount> instructions = {};
  UndecidedList undecided = {};

  void run(const Team& /*team*/, Index item) const {
    const Index row = item / y.cols;
    const Index col = item % y.cols;
    undecided.set_or_list(y, row, col, evaluate(row, col));
  }

  [[nodiscard]] std::optional<double> evaluate(Index row, Index col) const {
    double values[kMaxInputCount + kMaxStepCount];
    ULPGATE_UNROLL(1)
    for (int i = 0; i < input_count; ++i) {
      const MatrixView& x = inputs[i].matrix;
      values[i] = x.is_absent() ? inputs[i].constant
                                : x.get(x.rows == 1 ? 0 : row, col < x.cols ? col : col % x.cols);
    }
    std::optional<double> result = std::nullopt;
    ULPGATE_UNROLL(1)
    for (int i = 0; i < step_count; ++i) {
      const auto& [step, table, key_format] = instructions[i];
      const double a = values[step.left];
      if (table != nullptr) {
        result =
            load_number(step.format, table + encode(key_format, a) * get_storage(step.format).byte_count);
      } else if (is_transcendental(step.op)) {
        result = try_function(step, a, values[step.right]);
      } else {
        result = kernels::round_arithmetic(step.op, step.format, a, values[step.right]);
      }
      if (!result) break;
      values[input_count + i] = *result;
    }
    return result;
  }

  ULPGATE_NOINLINE static std::optional<double> try_function(Step step, double a, double b) {
    const double estimate = kernels::evaluate_with_libm(step.op, a, b);
    if (!std::isfinite(estimate)) return estimate;
    return kernels::try_round_interval(step.format, estimate, std::abs(estimate) * kernels::kLibraryError);
  }
};

}  // namespace ulpgate::cuda
