#include "conformance/judge/cause.h"

#include <cmath>
#include <ranges>

#include "conformance/comparison.h"
#include "conformance/judge/fits.h"

namespace ulpgate::judge {
namespace {

constexpr Index kMinDifferenceCount = 20;
constexpr Index kMinFp32DifferenceCount = 4;
constexpr double kMinAgreement = 0.9;

// How well one fault's replay accounts for a sample.
struct Replay {
  Fault fault;
  Expr formula;
  // Of the elements that the port or the fault changes from the contract, the fraction that both change
  // alike. Counting the fault's too is what keeps, say, truncation from explaining a sum that merely runs
  // low.
  double bit_agreement = 0;
  double residual = 0;  // the fraction of the squared error that is left
  double relative_rms = 0;
  bool has_same_non_finite = true;
};

class CauseFinder {
 public:
  explicit CauseFinder(const BlockMeasurement& block)
      : block_(block),
        context_(block.context),
        scale_(block.get_sample_scale()),
        difference_count_(count_differences(block.sampled_contract, block.sampled_actual)) {}

  [[nodiscard]] Index get_difference_count() const { return difference_count_; }

  // Keeps the fault if `is_evidence` accepts its replay.
  void consider(const Fault& fault, const std::function<bool(const Replay&)>& is_evidence) {
    const Fault* known = context_.search.known;
    const bool is_excluded =
        fault.expected_verdict == Verdict::wrong && known != nullptr && fault.name != known->name;
    // A variant that only emulation describes has no bounds to hold the other values to.
    const bool is_unbounded_variant = fault.expected_verdict != Verdict::wrong && !has_intervals(fault);
    if (is_excluded || is_unbounded_variant || fault.expected_verdict == Verdict::exact ||
        fault.allowance != Allowance::none)
      return;
    if (const Expr formula = context_.apply_fault(fault)) {
      Replay replay = measure(fault, formula);
      if (is_evidence(replay)) replays_.push_back(std::move(replay));
    }
  }

  // The first that leaves only rounding, unless a later one leaves under half as much.
  [[nodiscard]] std::optional<Fault> choose() const {
    const Replay* best = nullptr;
    for (const Replay& replay : replays_) {
      if ((best == nullptr || replay.residual < best->residual / 2) && leaves_only_rounding(replay))
        best = &replay;
    }
    return best == nullptr ? std::nullopt : std::optional(best->fault);
  }

  static bool has_intervals(const Fault& fault) {
    return fault.arithmetic.summation == Summation::blocked && !fault.arithmetic.narrow_state;
  }

  [[nodiscard]] Replay measure(const Fault& fault, const Expr& formula) const {
    const Matrix& contract = block_.sampled_contract;
    const Matrix& actual = block_.sampled_actual;
    // fp64 gives an elementwise formula the same bits, and sooner than the last tiers of fp32 functions do.
    const Matrix replayed =
        (fault.arithmetic == Arithmetic{} && find_node(formula, &Node::is_reduction)
             ? context_.evaluate(context_.kernels, formula, block_.sample)
             : context_.evaluate(*emulate_in_fp64(fault.arithmetic), formula, block_.sample))
            .clone();
    block_.fill_excluded(replayed);
    const Agreement agreement = measure_agreement(contract, actual, replayed);
    Replay replay{fault, formula,
                  static_cast<double>(agreement.matching_count) /
                      static_cast<double>(difference_count_ + agreement.replay_only_count)};
    double before = 0;
    double after = 0;
    // An error that is not finite counts as a whole value.
    const auto get_squared_error = [&](const Matrix& values, Index r, Index c) {
      const double error = (actual.get(r, c) - values.get(r, c)) / scale_.get(r, c);
      return !std::isfinite(actual.get(r, c)) && !std::isfinite(values.get(r, c)) ? 0
             : std::abs(error) < 2                                                ? error * error
                                                                                  : 4;
    };
    for_each_difference(contract, actual,
                        [&](Index r, Index c) { before += get_squared_error(contract, r, c); });
    for_each_difference(replayed, actual, [&](Index r, Index c) {
      after += get_squared_error(replayed, r, c);
      if (std::isfinite(replayed.get(r, c) + contract.get(r, c)) && !std::isfinite(actual.get(r, c)))
        replay.has_same_non_finite = false;
    });
    replay.residual = before == 0 ? 1 : after / before;
    replay.relative_rms = std::sqrt(after / static_cast<double>(actual.size()));
    return replay;
  }

 private:
  [[nodiscard]] bool leaves_only_rounding(const Replay& replay) const {
    if (replay.fault.expected_verdict != Verdict::wrong) return block_.fits_variant(replay.fault);
    if (has_intervals(replay.fault))
      return block_.leaves_only_rounding(replay.fault, replay.formula, replay.residual < 1);
    // Zeros are what a kernel that writes nothing leaves, so they are no evidence of a sum with no terms.
    const bool is_blank = get_max_magnitude(block_.sampled_actual) == 0 && context_.search.known == nullptr;
    return !is_blank && replay.has_same_non_finite &&
           (replay.bit_agreement > kMinAgreement || replay.relative_rms <= get_ulp(context_.site.dtype, 1));
  }

  const BlockMeasurement& block_;
  const StageContext& context_;
  Matrix scale_;
  Index difference_count_;
  std::vector<Replay> replays_;
};

std::vector<Fault> fit_sums(const BlockMeasurement& block) {
  std::vector<Fault> fits = fit_partial_sums(block);
  if (std::optional<Fault> fit = fit_dropped_terms(block)) fits.push_back(*std::move(fit));
  return fits;
}

}  // namespace

bool reduces_error(const BlockMeasurement& block, const Fault& variant) {
  const Expr formula = block.context.apply_fault(variant);
  return formula && CauseFinder(block).measure(variant, formula).residual < 0.5;
}

std::optional<Fault> find_reproducing_cause(const BlockMeasurement& block) {
  const StageContext& context = block.context;
  if (!context.search.is_enabled) return std::nullopt;
  CauseFinder finder(block);
  if (!is_16_bit(block.actual.format()) && context.site.formula->is_linear_map() &&
      finder.get_difference_count() >= kMinFp32DifferenceCount) {
    // No bits of an fp32 sum can be predicted, but missing terms show in how its error varies.
    if (const std::optional<Fault> fit = fit_dropped_terms(block))
      finder.consider(*fit, [](const Replay& replay) { return replay.residual < 1e-3; });
  }
  // Hardly any bits of a stage in fp32 are the contract's, or any fault's.
  const bool is_narrow = is_16_bit(block.actual.format());
  if (finder.get_difference_count() < kMinDifferenceCount || (!is_narrow && is_16_bit(context.format)))
    return finder.choose();

  const auto has_bits = [](const Replay& replay) { return replay.bit_agreement > kMinAgreement; };
  for (const Fault* fault : context.faults) {
    if (is_narrow || fault->arithmetic == Arithmetic{}) finder.consider(*fault, has_bits);
  }
  std::vector<Fault> fits = fit_sums(block);
  if (is_narrow && find_node(context.site.formula, &Node::is<op::Norm>)) add_constant_fits(block, fits);
  // Tensor cores change some bits of each partial sum.
  for (const Fault& fit : fits) {
    finder.consider(fit, [&](const Replay& replay) {
      return replay.bit_agreement > (fit.expected_verdict == Verdict::narrower ? 2.0 / 3 : kMinAgreement);
    });
  }
  return finder.choose();
}

std::optional<Fault> find_explaining_cause(const BlockMeasurement& block, const BoundViolations& violations) {
  const StageContext& context = block.context;
  const Fault* known = context.search.known;
  if (!context.search.is_enabled) return std::nullopt;
  auto candidates = context.faults | std::views::transform([](const Fault* fault) { return *fault; }) |
                    std::ranges::to<std::vector>();
  candidates.append_range(fit_sums(block));
  add_narrowed_steps(context, candidates);
  add_channel_order(block, candidates);
  add_state_reset(block, violations, candidates);
  // A few elements fit some constant by chance.
  if (known != nullptr ||
      count_differences(block.sampled_contract, block.sampled_actual) >= kMinFp32DifferenceCount)
    add_constant_fits(block, candidates);
  if (known != nullptr && known->name == "another-epsilon") candidates.push_back(*known);

  CauseFinder finder(block);
  for (const Fault& fault : candidates) {
    if (fault.expected_verdict != Verdict::wrong) continue;
    finder.consider(fault, [&](const Replay& replay) {
      // The bounds of a known fault decide, where it has any.
      if (known != nullptr && CauseFinder::has_intervals(fault)) return true;
      return replay.bit_agreement > kMinAgreement || replay.residual < 1 - kMinAgreement;
    });
  }
  return finder.choose().or_else([&] { return find_decay_overflow(block); });
}

}  // namespace ulpgate::judge
