// docs/bounds.md derives the thresholds, under "Formulas".

#include "conformance/formula/noise_profile.h"

#include <boost/math/distributions/students_t.hpp>
#include <ranges>

#include "conformance/formula/sampling.h"
#include "conformance/formula/screening.h"
#include "core/progress.h"

namespace ulpgate::formula {
namespace {

constexpr Index kRunCount = 24;
constexpr double kFalseAlarmRate = 1e-6;  // of each test, for normal noise
constexpr double kMaxZ = 6;               // one element must not decide an RMS

// The multiple of a standard deviation, itself estimated from the runs, that is exceeded with this
// probability.
double get_t_quantile(double probability) {
  return quantile(complement(boost::math::students_t(kRunCount - 1), probability / 2));
}

double clip_z(double error, double deviation) {
  return error == 0 || std::isnan(error) ? 0 : std::clamp(error / deviation, -kMaxZ, kMaxZ);
}

// The RMS of all, and for each axis the largest RMS at one index, with that index.
std::vector<std::pair<double, Index>> list_rms_statistics(const Shape& shape, const std::vector<double>& z) {
  const auto count = static_cast<double>(z.size());
  std::vector<std::pair<double, Index>> statistics = {
      {std::sqrt(std::inner_product(z.begin(), z.end(), z.begin(), 0.0) / count), -1}};
  const Shape strides = get_row_major_strides(shape);
  for (const auto& [extent, stride] : std::views::zip(shape, strides)) {
    std::vector<double> sums(extent);
    for (auto value = z.begin(); value != z.end();) {
      for (double& sum : sums) {
        sum = std::inner_product(value, value + stride, value, sum);
        value += stride;
      }
    }
    const auto largest = std::ranges::max_element(sums);
    statistics.emplace_back(std::sqrt(*largest * static_cast<double>(extent) / count),
                            largest - sums.begin());
  }
  return statistics;
}

}  // namespace

NoiseProfile::NoiseProfile(const Expr& formula, const NoiseModel& model, const ValueSet& stored)
    : formula_(formula), model_(model), stored_(stored), ideal_(evaluate_all(Noise(model, 0, 0), formula)) {
  // A replayed accumulator moves the ideal, but hardly the noise.
  model_.fp8_accumulator.reset();
  errors_ = run_errors(0, kRunCount, 1);
  deviations_.resize(ideal_.size());
  for (Index i = 0; i < std::ssize(ideal_); ++i) {
    double squared = 0;
    for (const std::vector<double>& errors : errors_) squared += errors[i] * errors[i];
    deviations_[i] = apply_floor(i, std::sqrt(squared / kRunCount));
  }
}

std::vector<std::vector<double>> NoiseProfile::run_errors(Index first_seed, Index count,
                                                          double amplitude) const {
  const std::vector<double> center = evaluate_all(Noise(model_, 0, 0), formula_);
  std::vector<std::vector<double>> runs(count);
  parallel_for_each(count, 1, [&](Index run) {
    stop_if_interrupted();
    runs[run] = evaluate_all(Noise(model_, first_seed + run, amplitude), formula_);
    for (const auto& [value, expected] : std::views::zip(runs[run], center))
      value = value == expected ? 0 : std::isnan(value - expected) ? kInfinity : value - expected;
  });
  return runs;
}

// A value that is only moved or selected must be exact. Any other has at least the noise of its last
// rounding.
double NoiseProfile::apply_floor(Index element, double deviation) const {
  const bool is_quantized =
      stored_.precision < get_value_set(Format::bf16).precision || stored_.min_exponent > 0;
  return deviation == 0 && !is_quantized
             ? 0
             : std::max(deviation, get_step(stored_, ideal_[element]) / std::sqrt(12.0));
}

std::optional<Alarm> NoiseProfile::find_outlier(std::span<const double> actual, Index element_count) const {
  const double threshold = get_t_quantile(kFalseAlarmRate / static_cast<double>(element_count));
  std::vector<Alarm> candidates;
  for (Index i = 0; i < std::ssize(ideal_); ++i) {
    const double ratio = std::abs(actual[i] - ideal_[i]) / deviations_[i];
    if (actual[i] != ideal_[i] && ratio > threshold) candidates.push_back({ratio, i});
  }
  // Beside a step or a kink, the noise is far from normal: a rare event moves the value much further than the
  // runs showed. Amplified noise makes it common.
  constexpr double kAmplitude = 4;
  if (candidates.empty()) return std::nullopt;
  for (const auto& errors : run_errors(kRunCount, 2 * kRunCount, kAmplitude)) {
    std::erase_if(candidates, [&](const Alarm& alarm) {
      return std::abs(actual[alarm.element] - ideal_[alarm.element]) <= 1.1 * std::abs(errors[alarm.element]);
    });
  }
  return candidates.empty() ? std::nullopt : std::optional(std::ranges::max(candidates, {}, &Alarm::ratio));
}

std::optional<Alarm> NoiseProfile::find_excess(std::span<const double> actual) const {
  const auto list_statistics = [&](const auto& get_z) {
    return list_rms_statistics(formula_->shape,
                               std::ranges::to<std::vector>(std::views::iota(Index{0}, std::ssize(ideal_)) |
                                                            std::views::transform(get_z)));
  };
  const auto observed =
      list_statistics([&](Index i) { return clip_z(actual[i] - ideal_[i], deviations_[i]); });
  // Each run is judged by the noise of the others, as the actual values are.
  std::vector<std::vector<std::pair<double, Index>>> runs(kRunCount);
  parallel_for_each(kRunCount, 1, [&](Index run) {
    runs[run] = list_statistics([&](Index i) {
      const double error = errors_[run][i];
      const double others = (kRunCount * deviations_[i] * deviations_[i] - error * error) / (kRunCount - 1);
      return clip_z(error, apply_floor(i, std::sqrt(std::max(0.0, others))));
    });
  });
  for (std::size_t k = 0; k < observed.size(); ++k) {
    // A few values that are one step off are never too many.
    const double group_size =
        static_cast<double>(ideal_.size()) / static_cast<double>(k == 0 ? 1 : formula_->shape[k - 1]);
    const double allowance = 2 * kMaxZ * kMaxZ / group_size;
    double sum = 0;
    double squared = 0;
    for (const auto& statistics : runs) {
      const double logarithm = std::log(statistics[k].first * statistics[k].first + allowance) / 2;
      sum += logarithm;
      squared += logarithm * logarithm;
    }
    const double mean = sum / kRunCount;
    const double spread =
        std::sqrt(std::max(0.0, squared - sum * mean) / (kRunCount - 1) * (1 + 1.0 / kRunCount));
    const double threshold =
        std::exp(mean + std::max(std::log(2.0), get_t_quantile(kFalseAlarmRate) * spread));
    const auto [value, index] = observed[k];
    if (value * value + allowance > threshold * threshold)
      return Alarm{value / std::exp(mean), -1, static_cast<Index>(k) - 1, index};
  }
  return std::nullopt;
}

EffectFit NoiseProfile::fit_effect(std::span<const double> actual, std::span<const double> baseline,
                                   std::span<const double> changed) const {
  std::vector<double> weights(ideal_.size());
  double squared_effect = 0;
  double product = 0;
  double squared_change = 0;
  double squared_value = 0;
  for (std::size_t i = 0; i < ideal_.size(); ++i) {
    const double effect = changed[i] - baseline[i];
    const double weight = effect / (deviations_[i] * deviations_[i]);
    if (!std::isfinite(weight * (actual[i] - baseline[i])) || !std::isfinite(deviations_[i])) continue;
    weights[i] = weight;
    squared_effect += weight * effect;
    product += weight * (actual[i] - baseline[i]);
    squared_change += effect * effect;
    squared_value += baseline[i] * baseline[i];
  }
  if (!(squared_effect > 0)) return {};
  const double factor = product / squared_effect;
  double squared_factors = 0;
  for (const std::vector<double>& errors : errors_) {
    const double sum =
        std::transform_reduce(weights.begin(), weights.end(), errors.begin(), 0.0, std::plus(),
                              [](double weight, double error) { return weight == 0 ? 0 : weight * error; });
    squared_factors += sum * sum / (squared_effect * squared_effect);
  }
  double squared_residual = 0;
  for (std::size_t i = 0; i < ideal_.size(); ++i) {
    const double z =
        clip_z(actual[i] - baseline[i] - (weights[i] == 0 ? 0 : factor * (changed[i] - baseline[i])),
               deviations_[i]);
    squared_residual += z * z;
  }
  const auto count = static_cast<double>(ideal_.size());
  // The runs may show no noise where the floor gives some.
  const double variance =
      std::max(squared_factors / kRunCount, 1 / squared_effect) * std::max(1.0, squared_residual / count);
  return {factor, std::sqrt(variance), std::sqrt(squared_effect / count),
          std::sqrt(squared_change / squared_value), std::sqrt(squared_residual / count)};
}

double NoiseProfile::measure_distance(std::span<const double> actual,
                                      std::span<const double> expected) const {
  constexpr double kMaxSquaredZ = 1e12;
  double sum = 0;
  for (std::size_t i = 0; i < ideal_.size(); ++i) {
    if (std::isnan(actual[i]) || std::isnan(ideal_[i]) || actual[i] == expected[i]) continue;
    const double z = (actual[i] - expected[i]) / deviations_[i];
    sum += std::log1p(z * z < kMaxSquaredZ ? z * z / 4 : kMaxSquaredZ);
  }
  return sum;
}

}  // namespace ulpgate::formula
