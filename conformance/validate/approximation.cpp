#include "conformance/validate/approximation.h"

#include <cmath>
#include <mutex>

#include "core/parallel.h"
#include "core/progress.h"
#include "files/quantized/quantization.h"

namespace ulpgate {
namespace {

using Objective = Quantization::Objective;

struct ErrorSums {
  double squared_error = 0;
  double squared_value = 0;
  double squared_limit = 0;
  double error_product = 0;  // of the error and the expected value
  Index violation_count = 0;
  // Over blocks: a block's error is bias·expected plus noise, whose relative magnitude this sums.
  double bias = 0;
  double noise = 0;
  Index block_count = 0;

  void add(const ErrorSums& other) {
    squared_error += other.squared_error;
    squared_value += other.squared_value;
    squared_limit += other.squared_limit;
    violation_count += other.violation_count;
    bias += other.bias;
    noise += other.noise;
    block_count += other.block_count;
  }
};

// The values of some whole rows.
struct ComparedValues {
  std::vector<float> actual;
  std::vector<float> expected;
  std::vector<float> limits;

  [[nodiscard]] ErrorSums sum_block(Range block) const {
    ErrorSums sums;
    for (Index i = block.begin; i < block.end; ++i) {
      const double value = expected[i];
      const double error = actual[i] - value;
      sums.squared_error += error * error;
      sums.squared_value += value * value;
      sums.squared_limit += static_cast<double>(limits[i]) * limits[i];
      sums.error_product += error * value;
      sums.violation_count += std::abs(error) <= limits[i] ? 0 : 1;
    }
    // A block too small for its fp16 scale is all zeros, which says nothing of the others.
    if (sums.squared_value > 0 && sums.squared_error != sums.squared_value) {
      sums.bias = sums.error_product / sums.squared_value;
      sums.noise = std::sqrt(std::max(0.0, sums.squared_error / sums.squared_value - sums.bias * sums.bias));
      sums.block_count = 1;
    }
    return sums;
  }

  // Calibration moves error to the weights that matter least, as far as to clip one that dominates its block.
  // A block must still be nearer its source than zeros are, and a row's RMS error near that of its limits.
  [[nodiscard]] ErrorSums sum_rows(const Quantization& quantization) const {
    constexpr double kMaxBlockError = 0.98;
    constexpr double kMaxRowError = 2.5;
    const bool is_calibrated = quantization.objective == Objective::calibrated;
    ErrorSums total;
    for_each_block({0, std::ssize(actual)}, quantization.row_length, [&](Range row) {
      ErrorSums row_sums;
      for_each_block(row, quantization.block_size, [&](Range block) {
        ErrorSums sums = sum_block(block);
        if (is_calibrated && sums.squared_error <= kMaxBlockError * kMaxBlockError * sums.squared_value)
          sums.violation_count = 0;
        row_sums.add(sums);
      });
      if (row_sums.squared_error > kMaxRowError * kMaxRowError * row_sums.squared_limit)
        ++row_sums.violation_count;
      total.add(row_sums);
    });
    return total;
  }
};

void bound_rounding_errors(Format format, std::span<const float> values, std::span<float> limits) {
  // The expected values may be fitted, which is no more precise than this.
  constexpr double kFitError = 0x1p-18;
  const double floor = kFitError * get_max_magnitude(values);
  std::ranges::transform(values, limits.begin(), [&](float value) {
    return static_cast<float>(1.5 * get_ulp(format, value) + floor);
  });
}

}  // namespace

bool holds_for_all_ranges(const Tensor& tensor, const std::function<bool(Range elements)>& test) {
  // Most tests fail, so the first range is small.
  constexpr Index kFirstElementCount = 1 << 10;
  constexpr Index kTaskElementCount = 1 << 17;
  stop_if_interrupted();
  const Index unit = tensor.quantization ? tensor.quantization->row_length : 1;
  const Index first_count = std::min(tensor.size(), choose_grain(unit, kFirstElementCount) * unit);
  std::atomic<bool> has_held = first_count == 0 || test({0, first_count});
  if (!has_held) return false;
  parallel_for(tensor.size() - first_count, choose_grain(unit, kTaskElementCount) * unit,
               [&](Range elements) {
                 if (has_held && !test(elements.shifted(first_count))) has_held = false;
               });
  return has_held;
}

std::optional<double> measure_approximation(const Tensor& exported, const Tensor& expected) {
  const Quantization* quantization = exported.quantization.get();
  const bool is_fitted = quantization != nullptr && quantization->objective != Objective::nearest;
  std::mutex mutex;
  std::map<Index, ErrorSums> parts;  // in order, so that the sum does not depend on the threads
  const bool is_near = holds_for_all_ranges(exported, [&](Range elements) {
    ComparedValues values{read_floats(exported, elements), read_floats(expected, elements),
                          std::vector<float>(elements.size())};
    if (quantization != nullptr) {
      quantization->bound_errors(elements.begin, values.expected, values.limits);
    } else {
      bound_rounding_errors(*exported.format(), values.expected, values.limits);
    }
    const ErrorSums sums =
        is_fitted ? values.sum_rows(*quantization) : values.sum_block({0, elements.size()});
    const std::lock_guard lock(mutex);
    parts[elements.begin] = sums;
    return sums.violation_count == 0;
  });
  ErrorSums total;
  for (const auto& [first, sums] : parts) total.add(sums);
  // The limits of a fitted scale are loose, but it leaves no bias that is larger than its noise.
  constexpr double kScaleRoundingError = 0x1p-7;
  const bool is_biased =
      is_fitted &&
      std::abs(total.bias) > total.noise + kScaleRoundingError * static_cast<double>(total.block_count);
  if (!is_near || is_biased || total.squared_error > total.squared_limit) return std::nullopt;
  return total.squared_value > 0 ? std::sqrt(total.squared_error / total.squared_value) : 0;
}

}  // namespace ulpgate
