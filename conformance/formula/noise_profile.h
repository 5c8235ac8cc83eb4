#pragma once

#include "conformance/interpreters/noise.h"
#include "core/expression.h"

namespace ulpgate::formula {

// Why some values are not a correct kernel's.
struct Alarm {
  double ratio;        // of the error to the rounding noise
  Index element = -1;  // one that is far out, or else -1
  Index axis = -1;     // or else the index of an axis whose RMS error is; or else that of the whole is
  Index index = -1;
};

// The fit of a result's error to β times some effect.
struct EffectFit {
  double factor = 0;         // β
  double uncertainty = 0;    // its standard deviation, for a correct kernel with this much error
  double size = 0;           // the effect's RMS, in units of the noise
  double relative_size = 0;  // and relative to the values
  double residual = 0;       // the RMS of the error that the fit leaves, in units of the noise
};

// How a correct kernel's values scatter around the ideal, from repeated runs with noise.
class NoiseProfile {
 public:
  // The values of `formula` are stored in the set `stored`.
  NoiseProfile(const Expr& formula, const NoiseModel& model, const ValueSet& stored);

  [[nodiscard]] const std::vector<double>& get_ideal() const { return ideal_; }
  [[nodiscard]] double get_deviation(Index element) const { return deviations_[element]; }
  [[nodiscard]] const std::vector<std::vector<double>>& get_errors() const { return errors_; }

  // In each, an element of `actual` that is NaN, or whose ideal is, is left out.
  // `element_count` is that of the whole output, of which these may be the worst.
  [[nodiscard]] std::optional<Alarm> find_outlier(std::span<const double> actual, Index element_count) const;
  [[nodiscard]] std::optional<Alarm> find_excess(std::span<const double> actual) const;
  // actual - baseline = β·(changed - baseline)
  [[nodiscard]] EffectFit fit_effect(std::span<const double> actual, std::span<const double> baseline,
                                     std::span<const double> changed) const;
  // A robust measure of the distance, by which to rank explanations.
  [[nodiscard]] double measure_distance(std::span<const double> actual,
                                        std::span<const double> expected) const;

 private:
  [[nodiscard]] std::vector<std::vector<double>> run_errors(Index first_seed, Index count,
                                                            double amplitude) const;
  [[nodiscard]] double apply_floor(Index element, double deviation) const;

  Expr formula_;
  NoiseModel model_;
  ValueSet stored_;
  std::vector<double> ideal_;
  std::vector<std::vector<double>> errors_;  // of each run
  std::vector<double> deviations_;           // σ
};

}  // namespace ulpgate::formula
