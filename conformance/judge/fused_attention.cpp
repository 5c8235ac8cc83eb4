// The verdict on fused attention. Each row is held to its predicted noise, and each known fault is fitted to
// the error: one key too few is a smaller error than that noise, but it has a direction.

#include <cmath>
#include <ranges>

#include "conformance/judge/attention_noise.h"
#include "conformance/judge/attention_replay.h"
#include "conformance/judge/attention_screen.h"
#include "conformance/judge/cause.h"
#include "conformance/judge/fits.h"
#include "core/layout.h"
#include "core/text.h"

namespace ulpgate::judge {
namespace {

constexpr Index kBlockRowCount = 64;
constexpr Index kFittedScoreCount = 1 << 19;  // of the last rows, which are past the window if any are
constexpr Index kScreenedRowCount = 4 * kBlockRowCount;
constexpr Index kMinScreenedScoreCount = 1 << 21;
constexpr Index kMaxFailedScreenCount = 8;  // blocks in a row
constexpr double kMinSignal = 10;           // ‖d/σ‖ below which a fault could not be seen
constexpr double kMinSignificance = 6;      // standard errors

// Fits e = β·d, with d a fault's effect on the ideal and e the port's error, both in units of σ. The errors
// of one head's row move together, so each such row is one observation.
struct DirectionFit {
  Fault fault;
  Expr formula;               // null for truncation, whose effect is half a ULP towards zero
  bool is_two_sided = false;  // β may be negative
  double projection = 0;      // Σ e·d
  double signal = 0;          // Σ d²
  double squared_projections = 0;

  [[nodiscard]] bool is_found() const {
    const double size = is_two_sided ? std::abs(projection) : projection;
    // Truncation and a scale resemble a row's own rounding, so they must recur in many rows.
    const bool recurs = size > kMinSignificance * std::sqrt(squared_projections);
    return signal >= kMinSignal * kMinSignal && size > signal / 2 && (recurs || (formula && !is_two_sided));
  }
};

Fault make_other_scale(const Expr& formula, double factor) {
  double original = 1;
  const FaultRewrite read_scale =
      at_scaled_scores([&](const FormulaSite&, const Expr&, const Expr&, double scale) {
        original = scale;
        return Expr();
      });
  read_scale({formula, formula->format});
  return {"another-scale",
          format_text("the scores' scale is near {:.4g}, not {:.4g}", factor * original, original),
          Verdict::wrong,
          at_scaled_scores([factor](const FormulaSite&, const Expr& scores, const Expr&, double scale) {
            return scores.with_arg(1, constant(factor * scale));
          })};
}

struct AttentionBlock {
  Range rows;
  Matrix contract;
  Matrix actual;
};

class AttentionJudge {
 public:
  AttentionJudge(const StageContext& context, StageVerdict& verdict)
      : context_(context), formula_(context.site.formula), verdict_(verdict) {}

  std::optional<Fault> run() {
    const Attention attention = formula_->get_attention({context_.rows.end - 1, context_.rows.end});
    const Index fitted_row_count = std::clamp<Index>(
        kFittedScoreCount / (attention.heads * attention.keys().size()), kBlockRowCount, 256);
    const Index first_fitted_row = context_.rows.end - fitted_row_count;
    for_each_block(context_.rows, kScreenedRowCount, [&](Range screened_rows) {
      const std::vector<double> ratios = screen_rows(screened_rows.within({0, first_fitted_row}));
      for_each_block(screened_rows, kBlockRowCount, [&](Range rows) {
        const Range local_rows = rows.shifted(-screened_rows.begin);
        if (local_rows.end > std::ssize(ratios) ||
            !skip_screened_block(std::span(ratios).subspan(local_rows.begin, rows.size())))
          compare_block(rows, rows.end > first_fitted_row);
      });
    });
    // The screened rows are taken to differ from the contract as often as the others.
    verdict_.differing += screened_count_ * verdict_.differing / verdict_.elements;
    verdict_.elements += screened_count_;
    verdict_.bounded += screened_count_;
    verdict_.verdict = verdict_.differing == 0 ? Verdict::exact : Verdict::wider;
    if (verdict_.differing == 0) return std::nullopt;

    verdict_.basis = Basis::statistical;
    verdict_.bounded = std::max<Index>(0, verdict_.bounded);
    verdict_.detail = format_text("fused attention, within {:.2g} times its rounding noise{}",
                                  worst_.max_ratio, screened_count_ > 0 ? " on a sample of rows" : "");
    const auto [row, col] = worst_.furthest;
    const Index local_row = row - worst_block_.rows.begin;
    verdict_.evidence = context_.diagnose(formula_, row, col, worst_block_.contract.get(local_row, col),
                                          worst_block_.actual.get(local_row, col));
    verdict_.evidence->allowed = worst_.allowed;
    std::erase_if(fits_, [](const DirectionFit& fit) { return !fit.is_found(); });
    if (violations_.empty() && fits_.empty()) return std::nullopt;

    if (std::optional<Fault> variant = replay_fp16_output(context_, verdict_)) return variant;
    verdict_.verdict = Verdict::wrong;
    std::optional<Fault> cause = context_.search.is_enabled ? find_cause() : std::nullopt;
    if (cause) {
      set_cause(verdict_, *cause);
    } else if (violations_.empty()) {
      verdict_.detail =
          "cause unknown: the error is within the rounding noise, but has a direction that rounding lacks";
    } else {
      const Matrix contract = context_.evaluate(*context_.backend, formula_, {context_.rows});
      verdict_.detail = describe_symptom(
          context_, context_.rows, contract, context_.read_actual(context_.rows, contract), violations_,
          format_text("attention's rounding noise, by up to {:.3g} times", worst_.max_ratio));
    }
    return cause;
  }

 private:
  [[nodiscard]] Matrix evaluate_ideal(const Expr& formula, Range rows) const {
    return context_.evaluate(context_.ideal.operators(), formula, {rows});
  }

  // Empty unless the result is long, and so far neither the contract's nor wrong.
  std::vector<double> screen_rows(Range rows) {
    if (rows.size() <= 0 || verdict_.differing == 0 || !violations_.empty() ||
        failed_screen_count_ > kMaxFailedScreenCount)
      return {};
    if (!has_tried_screen_) {
      has_tried_screen_ = true;
      const Attention attention = formula_->get_attention(context_.rows);
      if (attention.heads * attention.keys().size() * context_.rows.size() >= kMinScreenedScoreCount)
        screen_ = AttentionScreen::create(context_);
    }
    if (!screen_) return {};
    return screen_->bound_ratios(
        rows, context_.read_actual(rows, Matrix::zeros(context_.format, rows.size(), formula_->width)));
  }

  bool skip_screened_block(std::span<const double> ratios) {
    // The margin is for the screen's own error.
    if (!std::ranges::all_of(ratios, [](double ratio) { return ratio < 0.9 * kMaxRowRatio; })) {
      ++failed_screen_count_;
      return false;
    }
    failed_screen_count_ = 0;
    screened_count_ += std::ssize(ratios) * formula_->width;
    return true;
  }

  void compare_block(Range rows, bool is_fitted) {
    const Matrix contract = context_.evaluate(*context_.backend, formula_, {rows});
    const AttentionBlock block{rows, contract, context_.read_actual(rows, contract)};
    const Index previous_count = verdict_.differing;
    context_.count_values(
        rows, contract, block.actual, [&] { return evaluate_ideal(formula_, rows); }, verdict_);
    if (verdict_.differing > previous_count) judge_block(block, is_fitted);
  }

  void prepare() {
    noise_.emplace(context_);
    forms_ = list_attention_forms(context_, formula_);
    for (const Fault* fault : context_.faults) {
      if (fault->expected_verdict != Verdict::wrong) continue;
      if (fault->arithmetic.narrowing == Narrowing::truncate && is_16_bit(context_.format))
        fits_.push_back({*fault, {}});
      const Expr formula = fault->arithmetic == Arithmetic{} ? context_.apply_fault(*fault) : Expr();
      if (formula && formula->is<op::Context>() && formula->args[0]->is<op::Softmax>())
        fits_.push_back({*fault, formula});
    }
    for (const DirectionFit& fit : fits_) {
      if (fit.formula) candidates_.push_back(fit.fault);
    }
    // Half of this is more than rounding the scale, or its root twice, can change it.
    const Fault scale = make_other_scale(formula_, 1 + std::max(3 * get_ulp(context_.site.dtype, 1), 0x1p-9));
    if (const Expr formula = context_.apply_fault(scale)) fits_.push_back({scale, formula, true});
  }

  [[nodiscard]] bool fits_row(const AttentionForm& form, const AttentionBlock& block, Index row) const {
    const Range rows{row, row + 1};
    const Range local_rows = rows.shifted(-block.rows.begin);
    return noise_
        ->measure(noise_->predict(form, rows), rows, block.contract.slice_rows(local_rows),
                  block.actual.slice_rows(local_rows), false)
        .violations.empty();
  }

  // The first form that no row violates, or else the one with the fewest violations.
  [[nodiscard]] std::tuple<std::size_t, NoisePrediction, NoiseMeasurement> choose_form(
      std::span<const AttentionForm> forms, const AttentionBlock& block, bool trusts_contract) const {
    std::tuple<std::size_t, NoisePrediction, NoiseMeasurement> best;
    NoiseMeasurement first;
    for (std::size_t i = 0; i < forms.size(); ++i) {
      if (i > 0 && !fits_row(forms[i], block, first.furthest.row)) continue;
      NoisePrediction prediction = noise_->predict(forms[i], block.rows);
      NoiseMeasurement measurement =
          noise_->measure(prediction, block.rows, block.contract, block.actual, trusts_contract);
      if (i == 0) first = measurement;
      // Another form must reproduce most of the rows that the first does not; excusing them is not enough.
      const Index excused_row_count =
          (measurement.unbounded_count - first.unbounded_count) / formula_->shape[2];
      if (i > 0 && (measurement.violated_row_count >= std::get<2>(best).violated_row_count ||
                    2 * excused_row_count > first.violated_row_count))
        continue;
      best = {i, std::move(prediction), std::move(measurement)};
      if (std::get<2>(best).violations.empty()) break;
    }
    return best;
  }

  void judge_block(const AttentionBlock& block, bool is_fitted) {
    if (!noise_) prepare();
    const auto [index, prediction, measurement] =
        choose_form(std::span(forms_).first(violations_.empty() ? forms_.size() : 1), block, true);
    if (index > 1) std::swap(forms_[1], forms_[index]);
    verdict_.bounded -= measurement.unbounded_count;
    if (violations_.empty() && !measurement.violations.empty()) first_wrong_block_ = block;
    violations_.append_range(measurement.violations);
    if (measurement.max_ratio >= worst_.max_ratio) {
      worst_ = measurement;
      worst_block_ = block;
    }
    last_block_ = block;
    if (is_fitted && violations_.empty()) fit_directions(block, prediction, index == 0);
  }

  void fit_directions(const AttentionBlock& block, const NoisePrediction& prediction, bool is_center_ideal) {
    const Index size = formula_->shape[2];
    const Matrix exact = is_center_ideal ? prediction.center : evaluate_ideal(formula_, block.rows);
    std::vector<Matrix> alternatives;
    alternatives.reserve(fits_.size());
    for (const DirectionFit& fit : fits_)
      alternatives.push_back(fit.formula ? evaluate_ideal(fit.formula, block.rows) : Matrix());
    for (Index i = 0; i < block.rows.size() * formula_->shape[1]; ++i) {
      const Index r = i / formula_->shape[1];
      const Range cols = get_block(i % formula_->shape[1], size);
      // An unfused port shares the contract's noise, which is then no evidence of anything.
      const auto get_distance = [&](const Matrix& other) {
        double distance = 0;
        for (Index c = cols.begin; c < cols.end; ++c)
          distance += std::pow(block.actual.get(r, c) - other.get(r, c), 2);
        return distance;
      };
      const Matrix& baseline =
          get_distance(block.contract) < get_distance(prediction.center) ? block.contract : prediction.center;
      for (auto&& [fit, alternative] : std::views::zip(fits_, alternatives)) {
        double projection = 0;
        for (Index c = cols.begin; c < cols.end; ++c) {
          const double y = exact.get(r, c);
          const double effect =
              fit.formula ? alternative.get(r, c) - y : -std::copysign(get_ulp(context_.format, y) / 2, y);
          const double variance = prediction.variance.get(r, c);
          const double product = (block.actual.get(r, c) - baseline.get(r, c)) * effect / variance;
          if (!std::isfinite(product + variance)) continue;
          projection += product;
          fit.signal += effect * effect / variance;
        }
        fit.projection += projection;
        fit.squared_projections += projection * projection;
      }
    }
  }

  // The fault under which the blocks that show the most keep their noise, with the least error left.
  [[nodiscard]] std::optional<Fault> find_cause() const {
    std::vector<Fault> candidates = violations_.empty() ? std::vector<Fault>() : candidates_;
    bool fits_scale = !violations_.empty();
    for (const DirectionFit& fit : std::span(fits_).first(violations_.empty() ? fits_.size() : 0)) {
      if (!fit.formula) return fit.fault;
      fits_scale = fits_scale || fit.is_two_sided;
      if (!fit.is_two_sided) candidates.push_back(fit.fault);
    }
    if (fits_scale) {
      const Matrix scale = get_error_scale(formula_, worst_block_.contract, worst_block_.contract);
      const auto make_fault = [&](double factor) { return make_other_scale(formula_, factor); };
      if (const std::optional<double> factor =
              fit_parameter(context_, {worst_block_.rows}, worst_block_.actual, scale, make_fault, 1))
        candidates.push_back(make_fault(*factor));
    }

    std::vector<AttentionBlock> blocks = {worst_block_};
    for (const AttentionBlock* block : {&first_wrong_block_, &last_block_}) {
      if (block->rows.size() > 0 && !std::ranges::contains(blocks, block->rows, &AttentionBlock::rows))
        blocks.push_back(*block);
    }
    std::optional<Fault> best;
    double best_error = kInfinity;
    for (const Fault& fault : candidates) {
      const Fault* known = context_.search.known;
      const Expr formula =
          known == nullptr || known->name == fault.name ? context_.apply_fault(fault) : Expr();
      if (!formula) continue;
      std::vector<AttentionForm> forms = list_attention_forms(context_, formula);
      if (known == nullptr && forms.size() > 2) forms.erase(forms.begin() + 2, forms.end());
      double error = 0;
      for (const AttentionBlock& block : blocks) {
        const NoiseMeasurement measurement = std::get<2>(choose_form(forms, block, false));
        const bool is_vacuous = known == nullptr && 2 * measurement.unbounded_count > block.actual.size();
        error += measurement.violations.empty() && !is_vacuous ? measurement.squared_error : kInfinity;
        if (error == kInfinity) break;
      }
      if (!(error < 0.8 * best_error)) continue;
      best = fault;
      best_error = error;
    }
    return best;
  }

  const StageContext& context_;
  const Expr& formula_;
  StageVerdict& verdict_;
  std::optional<AttentionNoise> noise_;
  std::vector<AttentionForm> forms_;  // the other one that fitted last comes second
  std::vector<DirectionFit> fits_;
  std::vector<Fault> candidates_;
  std::vector<Element> violations_;
  NoiseMeasurement worst_;
  AttentionBlock worst_block_;
  AttentionBlock first_wrong_block_;
  AttentionBlock last_block_;
  bool has_tried_screen_ = false;
  std::unique_ptr<AttentionScreen> screen_;
  Index failed_screen_count_ = 0;
  Index screened_count_ = 0;  // of elements
};

}  // namespace

std::optional<Fault> judge_fused_attention(const StageContext& context, StageVerdict& verdict) {
  return AttentionJudge(context, verdict).run();
}

}  // namespace ulpgate::judge
