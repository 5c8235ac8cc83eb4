#include "conformance/formula/formula_judge.h"

#include <cmath>
#include <ranges>
#include <set>

#include "conformance/comparison.h"
#include "conformance/formula/explanation.h"
#include "conformance/formula/levels.h"
#include "conformance/formula/screening.h"
#include "conformance/judge/cause.h"
#include "core/error.h"
#include "core/evaluator.h"
#include "core/float_environment.h"
#include "core/graph.h"
#include "core/random.h"
#include "ulpgate/backends.h"

namespace ulpgate::formula {
namespace {

class ClaimJudge {
 public:
  ClaimJudge(const Claim& claim, const Labels& labels)
      : labels_(labels),
        formula_(claim.formula->rank() == 0 ? reshape(claim.formula, {1}) : claim.formula),
        actual_(literal("actual", claim.actual, formula_->shape)),
        stored_(claim.stored.value_or(get_value_set(formula_->format))),
        screening_(screen_output(formula_, actual_, stored_)),
        result_{.name = claim.name,
                .role = claim.name,
                .elements = claim.actual.size(),
                .bounded = screening_.defined_count} {}

  StageVerdict judge() && {
    if (screening_.is_rounded_ideal) {
      classify_pass();
      return std::move(result_);
    }
    result_.basis = Basis::statistical;
    const Sample sample =
        make_sample(kSampleCost, [&](Index axis, Index count) { return choose_at_random(axis, count); });
    const bool is_whole = std::ssize(sample.actual) == result_.elements;
    const Sample worst = is_whole ? sample : make_sample(kSampleCost / 4, [&](Index axis, Index count) {
      return choose_worst(axis, count);
    });
    measure_differences(sample, is_whole ? nullptr : &worst);

    const NoiseProfile own(restrictor_.apply(formula_, sample.selections), {}, stored_);
    const SampleContext context{sample, restrictor_, own, stored_};
    const std::vector<Explanation> explanations = list_explanations(list_mutants(formula_, labels_), context);
    std::optional<Alarm> first_alarm;
    for (const Level& level : list_levels(formula_)) {
      if (is_idle(level, sample, own)) continue;
      const LevelResult outcome = test_level(formula_, level, sample, is_whole ? nullptr : &worst, &own);
      if (level.verdict == Verdict::conforming) first_alarm = outcome.alarm;
      if (outcome.alarm) continue;
      // A small fault hides in the noise of each element, but not in that of all.
      const auto is_found = [&](const Explanation& explanation) {
        // Narrow steps add noise, but no bias.
        const bool is_truncation = !explanation.formula && !level.model.fp8_accumulator;
        return explanation.is_found(
            is_truncation && level.verdict == Verdict::narrower ? own : outcome.profile, sample);
      };
      if (std::ranges::any_of(explanations, is_found)) break;
      accept(level, sample, outcome.profile);
      return std::move(result_);
    }
    result_.verdict = Verdict::wrong;
    if (!name_cause(explanations, sample, is_whole ? nullptr : &worst, own) &&
        !name_cause(list_explanations(list_rounding_mutants(formula_, labels_), context), sample,
                    is_whole ? nullptr : &worst, own))
      describe_symptom(first_alarm, explanations, sample, own);
    add_evidence(worst);
    return std::move(result_);
  }

 private:
  static constexpr double kSampleCost = 3e5;

  struct LevelResult {
    NoiseProfile profile;
    std::optional<Alarm> alarm;
  };

  // The first and last indices are where tails go wrong.
  [[nodiscard]] std::vector<Index> choose_at_random(Index axis, Index count) const {
    const Index extent = formula_->shape[axis];
    std::set<Index> indices = {0, extent - 1};
    for (Random random(axis); std::ssize(indices) < count;) {
      const Range run = random.run_in({0, extent}, std::max<Index>(1, count / 16));
      indices.insert_range(std::views::iota(run.begin, run.end));
    }
    return std::ranges::to<std::vector>(indices);
  }

  [[nodiscard]] std::vector<Index> choose_worst(Index axis, Index count) const {
    constexpr Index kMaxCount = 16;
    auto indices = std::ranges::to<std::vector>(std::views::iota(Index{0}, formula_->shape[axis]));
    std::ranges::stable_sort(indices, std::greater(),
                             [&](Index index) { return screening_.scores[axis][index]; });
    indices.resize(std::min(count, kMaxCount));
    std::ranges::sort(indices);
    return indices;
  }

  // Halves whichever axis saves the most, until the cost is within the budget or stops falling.
  Sample make_sample(double budget,
                     const std::function<std::vector<Index>(Index axis, Index count)>& choose) {
    constexpr Index kMinCount = 4;
    constexpr Index kMinElementCount = 1024;
    const auto select = [&](const Shape& counts) {
      std::vector<AxisSelection> selections;
      for (Index axis = 0; axis < formula_->rank(); ++axis) {
        if (counts[axis] < formula_->shape[axis]) selections.push_back({axis, choose(axis, counts[axis])});
      }
      return selections;
    };
    Shape counts = formula_->shape;
    for (double cost = estimate_cost(formula_); cost > budget && count_elements(counts) > kMinElementCount;) {
      Shape best = counts;
      // Of two axes that save alike, the longer is halved.
      double best_score = 0.8 * cost;
      for (Index axis = 0; axis < formula_->rank(); ++axis) {
        Shape halved = counts;
        halved[axis] = std::max(std::min(kMinCount, counts[axis]), counts[axis] / 2);
        const double score = estimate_cost(formula_, halved) * (1 - 1e-7 * static_cast<double>(counts[axis]));
        if (halved != counts && score < best_score) std::tie(best, best_score) = std::pair(halved, score);
      }
      if (best == counts) break;
      counts = best;
      cost = estimate_cost(formula_, counts);
    }
    Sample sample{select(counts), {}, {}};
    sample.actual = evaluate_all(kernels_, restrictor_.apply(actual_, sample.selections));
    sample.contract = evaluate_all(kernels_, restrictor_.apply(formula_, sample.selections));
    // An overflow that the contract has too is the format's, and is left out as NaN. Any other NaN is
    // infinitely far.
    for (const auto& [value, contract] : std::views::zip(sample.actual, sample.contract)) {
      if (!std::isfinite(value))
        value = !std::isfinite(contract) ? kNaN : std::isnan(value) ? kInfinity : value;
    }
    return sample;
  }

  // Counts are of the samples alone.
  void measure_differences(const Sample& sample, const Sample* worst) {
    const Sample& extreme = worst != nullptr ? *worst : sample;
    const Expr restricted = restrictor_.apply(formula_, extreme.selections);
    for (const auto& [i, ideal] : std::views::enumerate(evaluate_all(Noise({}, 0, 0), restricted))) {
      if (std::isnan(extreme.actual[i]) && std::isfinite(ideal) && result_.overflowed++ == 0)
        result_.first_overflow = extreme.locate(i, restricted->shape);
      const double error = std::abs(extreme.actual[i] - extreme.contract[i]);
      if (std::isfinite(error))
        result_.largest_ulp = std::max(
            result_.largest_ulp,
            error / get_step(stored_, std::max(std::abs(extreme.actual[i]), std::abs(extreme.contract[i]))));
    }
    const auto differing =
        std::ranges::count_if(std::views::zip(sample.actual, sample.contract), [](const auto& pair) {
          return !std::isnan(std::get<0>(pair)) && std::get<0>(pair) != std::get<1>(pair);
        });
    result_.differing = differing * result_.elements / std::ssize(sample.actual);
  }

  // An accumulator for fp8 codes, where there are none.
  bool is_idle(const Level& level, const Sample& sample, const NoiseProfile& own) {
    return level.model.fp8_accumulator &&
           std::ranges::equal(
               evaluate_all(Noise(level.model, 0, 0), restrictor_.apply(formula_, sample.selections)),
               own.get_ideal(), is_same_value);
  }

  // `own` is the profile of this formula with no liberties, if that is known.
  LevelResult test_level(const Expr& formula, const Level& level, const Sample& sample, const Sample* worst,
                         const NoiseProfile* own = nullptr) {
    const Expr relaxed = level.rewrite(formula);
    const auto make_profile = [&](const Sample& part) {
      return NoiseProfile(restrictor_.apply(relaxed, part.selections), level.model, stored_);
    };
    LevelResult outcome{own != nullptr && level.verdict == Verdict::conforming ? *own : make_profile(sample),
                        {}};
    outcome.alarm = outcome.profile.find_excess(sample.actual);
    if (!outcome.alarm) outcome.alarm = outcome.profile.find_outlier(sample.actual, result_.elements);
    if (!outcome.alarm && worst != nullptr)
      outcome.alarm = make_profile(*worst).find_outlier(worst->actual, result_.elements);
    return outcome;
  }

  // For a result that keeps the formula's own bounds.
  void classify_pass() {
    const bool may_be_exact = result_.basis == Basis::proved || result_.differing == 0;
    if (may_be_exact) {
      const Matrix contract = evaluate_fixed(kernels_, formula_);
      result_.differing = count_differences(contract.reshaped(1, contract.size()),
                                            actual_->get<op::Literal>().values.reshaped(1, contract.size()));
    }
    const auto rounding_count = std::ranges::count_if(sort_topologically(formula_), [](const Expr& node) {
      return node->is_rounded() && is_16_bit(node->format);
    });
    const bool has_contract_roundings = rounding_count <= 1 || 50 * result_.differing <= result_.elements;
    result_.verdict = may_be_exact && result_.differing == 0 ? Verdict::exact
                      : has_contract_roundings               ? Verdict::conforming
                                                             : Verdict::wider;
  }

  void accept(const Level& level, const Sample& sample, const NoiseProfile& profile) {
    // A value whose noise is as large as the values are could not have failed.
    const std::vector<double> ideal =
        evaluate_all(Noise({}, 0, 0), restrictor_.apply(formula_, sample.selections));
    Distance contract;
    Distance actual;
    contract.add(Matrix::of(Format::fp64, ideal), Matrix::of(Format::fp64, sample.contract));
    actual.add(Matrix::of(Format::fp64, ideal), Matrix::of(Format::fp64, sample.actual));
    const double rms =
        std::sqrt(contract.squared_size / static_cast<double>(std::max<Index>(1, contract.count)));
    const auto bounded = std::ranges::count_if(std::views::iota(Index{0}, std::ssize(ideal)), [&](Index i) {
      return !std::isnan(ideal[i]) &&
             4 * profile.get_deviation(i) <= std::max({rms, std::abs(ideal[i]), 4 * get_step(stored_, 0)});
    });
    result_.bounded =
        std::min(result_.bounded, static_cast<Index>(bounded) * result_.elements / std::ssize(ideal));
    if (level.verdict == Verdict::conforming) return classify_pass();
    result_.verdict = level.verdict;
    result_.cause = level.cause;
    result_.detail = level.detail;
    result_.cost = actual.rms() / contract.rms();
  }

  // A cause must leave only rounding.
  bool name_cause(const std::vector<Explanation>& explanations, const Sample& sample, const Sample* worst,
                  const NoiseProfile& own) {
    const Explanation* best = choose_explanation(explanations, own, sample);
    if (best == nullptr) return false;
    const auto is_explained = [&](const Level& level) {
      return level.verdict <= Verdict::wider && !test_level(best->formula, level, sample, worst).alarm;
    };
    // Truncation has no formula, and leaves twice the error of rounding.
    if (best->formula ? std::ranges::none_of(list_levels(best->formula), is_explained)
                      : own.find_outlier(sample.actual, result_.elements).has_value())
      return false;
    result_.cause = best->cause;
    result_.detail = best->description;
    return true;
  }

  void describe_symptom(const std::optional<Alarm>& alarm, const std::vector<Explanation>& explanations,
                        const Sample& sample, const NoiseProfile& own) {
    // Elements are wrong if they are three times as far out as any of a correct run.
    float largest = 1;
    std::vector<float> scores(sample.actual.size());
    std::vector<double> noisy(sample.actual.size());
    const Shape shape = restrictor_.apply(formula_, sample.selections)->shape;
    for (const std::vector<double>& errors : own.get_errors()) {
      std::ranges::transform(own.get_ideal(), errors, noisy.begin(), std::plus());
      for_each_block({0, std::ssize(noisy)}, shape.back(), [&](Range row) {
        compute_scores(stored_, std::span(own.get_ideal()).subspan(row.begin, row.size()),
                       std::span(noisy).subspan(row.begin, row.size()),
                       std::span(scores).subspan(row.begin, row.size()));
      });
      for (const float score : scores) largest = std::isfinite(score) ? std::max(largest, score) : largest;
    }
    const Screening wrong = screen_output(formula_, actual_, stored_, 3 * largest);
    result_.non_finite = wrong.non_finite_count;
    std::vector<std::string> phrases;
    if (wrong.high_count > 0) {
      phrases.push_back(format_text(
          "{} {} {}", format_count(wrong.high_count, "value"), wrong.high_count == 1 ? "is" : "are",
          wrong.non_finite_count == wrong.high_count ? "NaN or infinite where the formula is finite"
          : wrong.zero_count == wrong.high_count     ? "zero"
                                                     : "far outside the rounding noise"));
      for (const auto& [axis, axis_scores] : std::views::enumerate(wrong.scores)) {
        const Range all{0, std::ssize(axis_scores)};
        const auto indices = std::ranges::to<std::vector>(
            std::views::iota(all.begin, all.end) |
            std::views::filter([&](Index i) { return axis_scores[i] > 3 * largest; }));
        phrases.push_back(judge::describe_indices(indices, all, name_axis(axis)));
      }
      std::erase(phrases, "");
    } else if (alarm && alarm->element < 0) {
      phrases.push_back(format_text("the error is at least {:.2g} times the rounding noise", alarm->ratio));
      if (alarm->axis >= 0)
        phrases.push_back(format_text("at {} {}", name_axis(alarm->axis),
                                      sample.locate_on_axis(alarm->axis, alarm->index)));
    } else if (alarm) {
      phrases.push_back(
          format_text("a value is {:.2g} times its rounding noise from the ideal", alarm->ratio));
    }
    const auto found = std::ranges::find_if(
        explanations, [&](const Explanation& explanation) { return explanation.is_found(own, sample); });
    if (phrases.empty() && found != explanations.end())
      phrases.push_back("the error has a bias, in part as if " + found->description);
    result_.detail = "cause unknown: " + join(phrases, ", ");
  }

  [[nodiscard]] std::string name_axis(Index axis) const {
    const Index from_last = formula_->rank() - 1 - axis;
    return from_last == 0 ? "column" : from_last == 1 ? "row" : format_text("axis-{} index", axis);
  }

  void add_evidence(const Sample& worst) {
    const Expr restricted = restrictor_.apply(formula_, worst.selections);
    const NoiseProfile profile(restricted, {}, stored_);
    const std::vector<double>& ideal = profile.get_ideal();
    const Index i = std::ranges::max(std::views::iota(Index{0}, std::ssize(ideal)), {}, [&](Index k) {
      const double ratio = std::abs(worst.actual[k] - ideal[k]) / profile.get_deviation(k);
      return std::isnan(ratio) ? 0 : ratio;
    });
    const double radius = 4 * profile.get_deviation(i);
    result_.evidence = {.index = worst.locate(i, restricted->shape),
                        .inputs = {},
                        .exact = ideal[i],
                        .contract = worst.contract[i],
                        .allowed = {ideal[i] - radius, ideal[i] + radius},
                        .actual = evaluate_all(kernels_, restrictor_.apply(actual_, worst.selections))[i],
                        .format = formula_->format,
                        .actual_format = actual_->format};
  }

  const Labels& labels_;
  const Expr formula_;
  const Expr actual_;
  const ValueSet stored_;
  const Screening screening_;
  const Kernels kernels_;
  Restrictor restrictor_;
  StageVerdict result_;
};

}  // namespace

StageVerdict judge_claim(const Claim& claim, const Labels& labels) {
  const DefaultFloatEnvironment environment;
  if (!is_operand_format(claim.formula->format) || !is_operand_format(claim.actual.format()))
    fail("{}: the formula gives {} and the output is {}; expected bf16, fp16 or fp32", claim.name,
         get_name(claim.formula->format), get_name(claim.actual.format()));
  if (claim.actual.size() != count_elements(claim.formula->shape) || claim.actual.empty())
    fail("{}: the output has {}; expected those of shape {}", claim.name,
         format_count(claim.actual.size(), "element"), describe(claim.formula->shape));
  return ClaimJudge(claim, labels).judge();
}

}  // namespace ulpgate::formula

ulpgate::StageVerdict ulpgate::judge_formula(const Expr& formula, const Matrix& output) {
  return formula::judge_claim({"the formula", formula, output.clone()});
}
