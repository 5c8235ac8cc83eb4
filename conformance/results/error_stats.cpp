#include "conformance/results/error_stats.h"

#include <cmath>
#include <vector>

#include "core/parallel.h"

namespace ulpgate {
namespace {

ErrorStats of_row(const std::vector<double>& ideal_values, const std::vector<double>& values, Format format) {
  ErrorStats stats;
  for (std::size_t i = 0; i < ideal_values.size(); ++i) {
    const double size = std::abs(ideal_values[i]);
    if (size < kInfinity) stats.largest_ideal = std::max(stats.largest_ideal, size);
    const double error = values[i] - ideal_values[i];
    stats.non_finite_count += size < kInfinity && !std::isfinite(error) ? 1 : 0;
    if (!std::isfinite(error) || (size == 0 && error == 0)) continue;
    const double ulp = get_ulp(format, size);
    ++stats.count;
    stats.squared_error += error * error;
    stats.squared_size += size * size;
    stats.outward_error += error * std::copysign(1.0, ideal_values[i]);
    stats.total_ulp += ulp;
    stats.largest_error = std::max(stats.largest_error, std::abs(error));
    std::size_t bin = 0;
    for (const double end : ErrorStats::kUlpBins) bin += std::abs(error) > end * ulp ? 1 : 0;
    ++stats.histogram[bin];
  }
  return stats;
}

}  // namespace

// Row by row and then in order, so that the sums do not depend on the threads.
void ErrorStats::add(const Matrix& ideal_values, const Matrix& values, Format format) {
  std::vector<ErrorStats> rows(ideal_values.rows());
  parallel_for_each(ideal_values.rows(), choose_grain(ideal_values.cols(), 1 << 14),
                    [&](Index r) { rows[r] = of_row(ideal_values.values(r), values.values(r), format); });
  for (const ErrorStats& row : rows) *this += row;
}

ErrorStats& ErrorStats::operator+=(const ErrorStats& other) {
  count += other.count;
  non_finite_count += other.non_finite_count;
  squared_error += other.squared_error;
  squared_size += other.squared_size;
  outward_error += other.outward_error;
  total_ulp += other.total_ulp;
  largest_error = std::max(largest_error, other.largest_error);
  largest_ideal = std::max(largest_ideal, other.largest_ideal);
  for (std::size_t bin = 0; bin < histogram.size(); ++bin) histogram[bin] += other.histogram[bin];
  return *this;
}

double ErrorStats::rms() const { return std::sqrt(squared_error / static_cast<double>(count)); }

double ErrorStats::relative() const { return std::sqrt(squared_error / squared_size); }

}  // namespace ulpgate
