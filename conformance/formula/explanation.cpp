#include "conformance/formula/explanation.h"

#include <cmath>
#include <ranges>

#include "conformance/formula/screening.h"
#include "core/progress.h"

namespace ulpgate::formula {
namespace {

constexpr double kMinSignificance = 8;  // standard deviations

class MutantEvaluator {
 public:
  explicit MutantEvaluator(const SampleContext& context) : context_(context) {}

  std::optional<Explanation> explain(const Mutant& mutant) {
    const std::optional<double> parameter = mutant.parameter ? fit_parameter(mutant) : 0;
    if (!parameter) return std::nullopt;
    const Expr formula = mutant.build(*parameter);
    return Explanation{mutant.cause, mutant.describe(*parameter), formula, evaluate(formula),
                       mutant.parameter && std::abs(*parameter / *mutant.parameter - 1) < 0x1p-6};
  }

 private:
  std::vector<double> evaluate(const Expr& formula) {
    stop_if_interrupted();
    return evaluate_all(Noise({}, 0, 0), context_.restrictor.apply(formula, context_.sample.selections));
  }

  // By Gauss-Newton steps. Empty if the formula's own value fits.
  std::optional<double> fit_parameter(const Mutant& mutant) {
    constexpr int kMaxStepCount = 6;
    constexpr double kRelativeStep = 0x1p-6;
    double value = *mutant.parameter;
    std::vector<double> baseline = context_.profile.get_ideal();
    for (int step = 0; step < kMaxStepCount; ++step) {
      const double change = kRelativeStep * std::max(std::abs(value), std::abs(*mutant.parameter));
      const EffectFit fit = context_.profile.fit_effect(context_.sample.actual, baseline,
                                                        evaluate(mutant.build(value + change)));
      if (!(std::abs(fit.factor) > (step == 0 ? kMinSignificance / 2 : 1) * fit.uncertainty))
        return step == 0 ? std::nullopt : std::optional(value);
      value += fit.factor * change;
      if (!(std::abs(value) < get_max_finite(Format::fp32))) return std::nullopt;
      baseline = evaluate(mutant.build(value));
    }
    return value;
  }

  const SampleContext& context_;
};

}  // namespace

Index Sample::locate_on_axis(Index axis, Index index) const {
  const auto selection = std::ranges::find(selections, axis, &AxisSelection::axis);
  return selection == selections.end() ? index : selection->indices[index];
}

Shape Sample::locate(Index element, const Shape& sample_shape) const {
  Shape index = unravel_index(element, sample_shape);
  for (Index axis = 0; axis < std::ssize(index); ++axis) index[axis] = locate_on_axis(axis, index[axis]);
  return index;
}

bool Explanation::is_found(const NoiseProfile& profile, const Sample& sample) const {
  // Real roundings are not quite random, and fp32 functions and sums not quite unbiased. An effect must be
  // larger than either could be, and the contract must not show it.
  constexpr double kMinSize = 0.25;
  constexpr double kMinRelativeSize = 0x1p-15;
  const EffectFit fit = profile.fit_effect(sample.actual, profile.get_ideal(), values);
  // A kernel may be far more accurate than the formula's roundings, as when those of large attention scores
  // dominate. Then its own noise is the measure, if there are enough values to estimate it.
  constexpr std::size_t kMinValueCount = 1024;
  const double noise =
      may_be_rounding || values.size() < kMinValueCount ? 1 : std::min(1.0, 2 * fit.residual);
  if (!(fit.factor > 0.6 && fit.factor < 1.4 && fit.factor > kMinSignificance * noise * fit.uncertainty &&
        fit.size > kMinSize * noise && fit.relative_size > kMinRelativeSize))
    return false;
  return profile.fit_effect(sample.contract, profile.get_ideal(), values).factor < fit.factor / 2;
}

std::vector<Explanation> list_explanations(const std::vector<Mutant>& mutants, const SampleContext& context) {
  const std::vector<double>& ideal = context.profile.get_ideal();
  const auto truncate = [&](double value) {
    return std::trunc(value / get_step(context.stored, value)) * get_step(context.stored, value);
  };
  std::vector<Explanation> explanations = {
      {"truncation",
       "the result is cut towards zero, not rounded to nearest",
       {},
       std::ranges::to<std::vector>(ideal | std::views::transform(truncate))}};
  const double distance = context.profile.measure_distance(context.sample.actual, ideal);
  MutantEvaluator evaluator(context);
  for (const Mutant& mutant : mutants) {
    std::optional<Explanation> explanation = evaluator.explain(mutant);
    if (explanation &&
        context.profile.measure_distance(context.sample.actual, explanation->values) < distance)
      explanations.push_back(*std::move(explanation));
  }
  return explanations;
}

const Explanation* choose_explanation(const std::vector<Explanation>& explanations,
                                      const NoiseProfile& profile, const Sample& sample) {
  const Explanation* best = nullptr;
  double best_distance = profile.measure_distance(sample.actual, profile.get_ideal());
  for (const Explanation& explanation : explanations) {
    // Truncation's error is about a factor's on average, but is never positive.
    if (!explanation.formula && !explanation.is_found(profile, sample)) continue;
    const double distance = profile.measure_distance(sample.actual, explanation.values);
    if (distance < 0.99 * best_distance || !explanation.formula)
      std::tie(best, best_distance) = std::pair(&explanation, distance);
  }
  return best;
}

}  // namespace ulpgate::formula
