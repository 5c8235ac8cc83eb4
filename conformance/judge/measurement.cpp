#include "conformance/judge/measurement.h"

#include <cmath>
#include <numeric>
#include <ranges>

#include "conformance/comparison.h"
#include "conformance/interpreters/interval_arithmetic.h"
#include "conformance/judge/sparse_screen.h"
#include "core/evaluator.h"
#include "core/layout.h"
#include "core/parallel.h"

namespace ulpgate::judge {
namespace {

constexpr Index kMinUnexplainedCount = 50;
constexpr Index kMaxSampleElements = 1 << 18;
constexpr Index kSampleDifferenceCount = 2048;
constexpr Index kMinSampleRows = 8;
constexpr Index kSampleRows = 32;  // these three for a linear map
constexpr Index kSampleColumns = 64;
constexpr std::size_t kOutlierCount = 16;
constexpr Index kIntervalElements = 1 << 22;  // that exist at one time
// Twice the typical radius bounds a truncating sum in index order, whatever its terms.
constexpr double kOutlierFactor = 3;

// The elements whose errors beyond a ULP are the largest fractions of their intervals.
class OutlierRanking {
 public:
  void add(Element element, Format format, double expected, double value, double width) {
    const double error = std::abs(value - expected) - get_ulp(format, value);
    if (error > 0 && std::isfinite(error / width)) errors_.emplace_back(error / width, element);
  }

  std::vector<Element> take_largest() {
    const auto count = static_cast<Index>(std::min(kOutlierCount, errors_.size()));
    std::ranges::partial_sort(errors_, errors_.begin() + count, std::greater(),
                              &std::pair<double, Element>::first);
    return errors_ | std::views::take(count) | std::views::values | std::ranges::to<std::vector>();
  }

 private:
  std::vector<std::pair<double, Element>> errors_;
};

// An interval for each weight of a matrix would allow far more than either reading of it does, so a
// matrix is taken as numbers: the contract's, or with `in_fp32` those of a port that folds and divides in
// fp32.
Expr evaluate_weights(const Expr& formula, const Operators& kernels, bool in_fp32) {
  const auto evaluate_lazily = [&](const Expr& original) {
    const Expr matrix = rewrite(original, [&](const Expr& part) {
      return in_fp32 && part->is_rounded() ? part.with_format(Format::fp32) : Expr();
    });
    return weight(
        Tensor::from_generator("weights", matrix->shape, matrix->format, [matrix, &kernels](Range elements) {
          return Evaluator(kernels).evaluate(matrix,
                                             {elements.begin / matrix->width, elements.end / matrix->width});
        }));
  };
  return rewrite(formula, [&](const Expr& node) {
    if (!node->is<op::MatMul>()) return node;
    std::vector<Expr> args = node->args;
    for (std::size_t i = 1; i < args.size(); ++i) {
      if (args[i]->is_weight) args[i] = evaluate_lazily(args[i]);
    }
    return node.with_args(std::move(args));
  });
}

BoundOptions get_bound_options(const Fault& fault, bool may_omit_roundings) {
  return {.wider = may_omit_roundings || fault.may_omit_roundings,
          .narrowing = fault.arithmetic.narrowing,
          .tf32 = fault.arithmetic.tf32,
          .allowance = fault.allowance};
}

// Sums in index order and on tensor cores err the most, and in one direction.
std::vector<std::unique_ptr<Operators>> list_conforming_sums() {
  std::vector<std::unique_ptr<Operators>> sums;
  sums.push_back(emulate_in_fp64({.narrowing = Narrowing::through_fp32}));
  sums.push_back(emulate_in_fp32({Summation::sequential}));
  sums.push_back(emulate_in_fp32(on_tensor_cores(kA100Accumulator)));
  return sums;
}

}  // namespace

Matrix get_error_scale(const Expr& formula, const Matrix& contract, const Matrix& actual) {
  const bool cancels = static_cast<bool>(find_node(
      formula, &Node::is<op::MatMul, op::QueryKey, op::Context, op::Wkv, op::WkvState, op::SwapPairs>));
  const Matrix scale = Matrix::zeros(Format::fp64, contract.rows(), contract.cols());
  for (Index r = 0; r < scale.rows(); ++r) {
    Distance row;
    row.add(contract.slice_rows({r, r + 1}), contract.slice_rows({r, r + 1}));
    const double rms = std::sqrt(row.squared_size / static_cast<double>(std::max<Index>(1, row.count)));
    for (Index c = 0; c < scale.cols(); ++c)
      scale.set(r, c,
                std::max({cancels ? rms : 0, std::abs(contract.get(r, c)), std::abs(actual.get(r, c)),
                          get_min_normal(contract.format())}));
  }
  return scale;
}

BlockMeasurement::BlockMeasurement(const StageContext& stage_context, Range block_rows,
                                   Matrix contract_values, Matrix actual_values)
    : context(stage_context),
      rows(block_rows),
      contract(std::move(contract_values)),
      actual(std::move(actual_values)),
      sample{rows},
      differing_{rows},
      differing_rows_{rows} {
  choose_regions();
  sampled_contract = extract(contract, sample);
  sampled_actual = extract(actual, sample);
}

// Only elements that differ need a bound.
void BlockMeasurement::choose_regions() {
  std::vector<Index> prefix_counts(contract.rows() + 1);
  for_each_difference(contract, actual, [&](Index r, Index) { ++prefix_counts[r + 1]; });
  std::partial_sum(prefix_counts.begin(), prefix_counts.end(), prefix_counts.begin());
  difference_count_ = prefix_counts.back();
  if (context.site.formula->is_summary()) return;
  const bool is_linear = context.site.formula->is_linear_map();
  const Index enough_rows = ceil_div(kSampleDifferenceCount * contract.rows(), difference_count_);
  const Index height =
      std::min(contract.rows(), is_linear ? kSampleRows
                                          : std::min(std::max(kMinSampleRows, enough_rows),
                                                     choose_grain(contract.cols(), kMaxSampleElements)));
  Index first = 0;
  for (Index r = 0; r + height <= contract.rows(); ++r) {
    if (prefix_counts[r + height] - prefix_counts[r] > prefix_counts[first + height] - prefix_counts[first])
      first = r;
  }
  sample.rows = Range{first, first + height}.shifted(rows.begin);
  if (find_node(context.site.formula, &Node::is<op::Wkv>)) {
    // The bounds of the chunked form depend on whole chunks.
    sample.rows = Range{sample.rows.begin / kChunkLength * kChunkLength,
                        ceil_div(sample.rows.end, kChunkLength) * kChunkLength}
                      .within(rows);
    return;
  }
  if (!is_linear) {
    // Runs of rows that are far enough apart to be evaluated separately.
    const Index max_gap = (1 << 12) / contract.cols();
    differing_rows_.clear();
    for (Index row = rows.begin; row < rows.end; ++row) {
      if (prefix_counts[row - rows.begin + 1] == prefix_counts[row - rows.begin]) continue;
      if (differing_rows_.empty() || row - differing_rows_.back().end > max_gap)
        differing_rows_.push_back({row, row});
      differing_rows_.back().end = row + 1;
    }
    return;
  }

  std::vector<Index> sampled_counts(contract.cols(), -1);
  for_each_difference(contract, actual, [&](Index r, Index c) {
    sampled_counts[c] = std::max<Index>(sampled_counts[c], 0) + (r >= first && r < first + height ? 1 : 0);
  });
  for (Index c = 0; c < contract.cols(); ++c) {
    if (sampled_counts[c] >= 0) differing_.cols.push_back(c);
  }
  sample.cols = differing_.cols;
  std::ranges::stable_sort(sample.cols, std::greater(), [&](Index c) { return sampled_counts[c]; });
  sample.cols.resize(std::min(kSampleColumns, std::ssize(sample.cols)));
  std::ranges::sort(sample.cols);
}

Matrix BlockMeasurement::extract(const Matrix& block, const Region& region) const {
  return gather_columns(
      context.site.formula->is_summary() ? block : block.slice_rows(region.rows.shifted(-rows.begin)),
      region.cols);
}

template <typename Visit>
void BlockMeasurement::visit_intervals(const Expr& formula, BoundOptions options, const Region& region,
                                       const Visit& visit) const {
  Index width = contract.cols();
  for (const Expr& node : sort_topologically(formula))
    width = std::max(width, node->has_token_axis() ? node->width : 0);
  const bool is_scan = formula->is_summary() || find_node(formula, &Node::is<op::Wkv>);
  for_each_block(region.rows, is_scan ? region.rows.size() : choose_grain(width, kIntervalElements),
                 [&](Range block) {
                   const Region part{block, region.cols};
                   const Matrix allowed = context.evaluate(Intervals(options), formula, part);
                   const Matrix expected = extract(contract, part);
                   const Matrix values = extract(actual, part);
                   for (Index r = 0; r < values.rows(); ++r) {
                     const std::vector<double> expected_row = expected.values(r);
                     const std::vector<double> row = values.values(r);
                     for (Index c = 0; c < values.cols(); ++c) {
                       const Element element{block.begin + r, region.cols.empty() ? c : region.cols[c]};
                       visit(element, get_interval(allowed, r, c), expected_row[c], row[c]);
                     }
                   }
                 });
}

BoundViolations BlockMeasurement::find_violations(const Expr& formula, BoundOptions options,
                                                  const Region& region,
                                                  std::vector<Element>* outliers) const {
  BoundViolations violations{.basis = options.typical ? Basis::statistical : Basis::proved};
  // The typical bound narrows the worst case of a linear map.
  const double vacuous_width =
      formula->is_linear_map() ? kInfinity : 2 * get_max_magnitude(sampled_contract) + 0x1p-100;
  OutlierRanking ranking;
  double max_excess = -kInfinity;
  const auto visit = [&](Element element, Interval range, double expected, double value) {
    if (is_same_value(expected, value)) return;
    const double width = range.high - range.low;
    const bool is_inside = range.contains(value);
    if (is_inside && std::isfinite(expected) &&
        (!std::isfinite(width) || width > std::max(vacuous_width, std::abs(expected))))
      ++violations.unbounded_count;
    if (outliers != nullptr) ranking.add(element, context.format, expected, value, width);
    if (!is_inside) violations.elements.push_back(element);
    const double excess = is_inside ? -1 : std::max(range.low - value, value - range.high);
    if (excess <= max_excess || max_excess == kInfinity) return;
    max_excess = std::isnan(excess) ? kInfinity : excess;
    violations.furthest = element;
    violations.allowed = range;
  };
  for (const Range run : differing_rows_) {
    if (const Range part = run.within(region.rows); part.size() > 0)
      visit_intervals(formula, options, {part, region.cols}, visit);
  }
  if (outliers != nullptr) *outliers = ranking.take_largest();
  return violations;
}

std::optional<BoundViolations> BlockMeasurement::screen_differences(const Expr& formula,
                                                                    std::vector<Element>& outliers) const {
  // A dot product takes about as long as two elements of the intervals' matrix products.
  if (!formula->is_linear_map() || difference_count_ * 4 > contract.size()) return std::nullopt;
  std::vector<Element> elements;
  for_each_difference(contract, actual, [&](Index r, Index c) { elements.push_back({rows.begin + r, c}); });
  const std::optional<std::vector<double>> widths = screen_linear_map(*this, formula, elements);
  if (!widths) return std::nullopt;
  OutlierRanking ranking;
  for (const auto& [element, width] : std::views::zip(elements, *widths)) {
    const Index r = element.row - rows.begin;
    ranking.add(element, context.format, contract.get(r, element.col), actual.get(r, element.col), width);
  }
  outliers = ranking.take_largest();
  return find_violations(formula, {}, {{elements[0].row, elements[0].row + 1}, {elements[0].col}});
}

BoundViolations BlockMeasurement::check_bounds(const Expr& formula, BoundOptions options,
                                               bool has_fp32_weights) const {
  const Expr bounded = evaluate_weights(formula, context.kernels, has_fp32_weights);
  std::vector<Element> outliers;
  const std::optional<BoundViolations> screened =
      options == BoundOptions{} ? screen_differences(bounded, outliers) : std::nullopt;
  BoundViolations worst_case = screened ? *screened
                                        : find_violations(bounded, options, differing_,
                                                          bounded->is_linear_map() ? &outliers : nullptr);
  if (!worst_case.empty() || !find_node(bounded, &Node::is_reduction)) return worst_case;

  options.typical = true;
  BoundViolations typical = find_violations(bounded, options, sample);
  const double allowance = 0.01 * static_cast<double>(actual.size()) *
                           static_cast<double>(count_differences(sampled_contract, sampled_actual)) /
                           static_cast<double>(difference_count_);
  worst_case.unusual_count = std::ssize(typical.elements);
  if (static_cast<double>(worst_case.unusual_count) > allowance + 3 * std::sqrt(allowance) &&
      !has_conforming_bits())
    return typical;

  options.typical_factor = kOutlierFactor;
  BoundViolations gross;
  for (const auto [row, col] : outliers) {
    BoundViolations single = find_violations(bounded, options, {{row, row + 1}, {col}});
    if (single.empty()) continue;
    if (gross.empty()) {
      gross = std::move(single);
    } else {
      gross.elements.push_back({row, col});
    }
  }
  return gross.empty() || has_conforming_bits() ? worst_case : gross;
}

bool BlockMeasurement::fits_variant(const Fault& variant) const {
  const Expr formula =
      variant.arithmetic.summation == Summation::blocked ? context.apply_fault(variant) : Expr();
  if (!formula) return false;
  const BoundOptions options = get_bound_options(variant, !has_contract_format());
  const Expr bounded = evaluate_weights(formula, context.kernels, false);
  return find_violations(bounded, options, probe_).empty() &&
         find_violations(bounded, options, sample).empty() && check_bounds(formula, options).empty();
}

Index BlockMeasurement::count_unbounded(const Fault& variant) const {
  const Expr bounded = evaluate_weights(context.apply_fault(variant), context.kernels, false);
  return find_violations(bounded, get_bound_options(variant, !has_contract_format()), differing_)
      .unbounded_count;
}

bool BlockMeasurement::leaves_only_rounding(const Fault& fault, const Expr& formula, bool has_margin) const {
  const Format coarsest = is_16_bit(actual.format()) ? actual.format() : context.format;
  // Of a linear map, each column that differs, and enough others to show that the fault would leave them
  // alone.
  Region region = differing_;
  if (!region.cols.empty())
    region.cols.append_range(std::views::iota(Index{0}, contract.cols()) |
                             std::views::stride(1 + contract.cols() / kSampleColumns));
  bool is_inside = true;
  const auto visit = [&](Element element, Interval range, double expected, double value) {
    // A fitted parameter is known to about three digits of its effect.
    const double margin = get_ulp(coarsest, value) + 0x1p-9 * std::abs(value - expected);
    is_inside = is_inside && (widen_interval(range, has_margin ? margin : 0).contains(value) ||
                              (!std::isfinite(expected) && !std::isfinite(value)) ||
                              context.is_filler(element.row, element.col));
  };
  const Expr bounded = evaluate_weights(formula, context.kernels, false);
  // The port may also leave out roundings.
  return std::ranges::any_of(std::array{false, true}, [&](bool may_omit_roundings) {
    is_inside = true;
    for (const Region& part : {probe_, region}) {
      if (is_inside) visit_intervals(bounded, get_bound_options(fault, may_omit_roundings), part, visit);
    }
    return is_inside;
  });
}

bool BlockMeasurement::has_unexplained_differences() const {
  const Expr& formula = context.site.formula;
  if (!formula->is_linear_map() || !is_16_bit(actual.format())) return false;
  const Index difference_count = count_differences(sampled_contract, sampled_actual);
  const auto explains = [&](const std::unique_ptr<Operators>& emulation) {
    const Agreement agreement =
        measure_agreement(sampled_contract, sampled_actual, context.evaluate(*emulation, formula, sample));
    return 10 * agreement.changed_count >= difference_count &&
           10 * agreement.matching_count >= 9 * agreement.changed_count;
  };
  return difference_count >= kMinUnexplainedCount && std::ranges::none_of(list_conforming_sums(), explains);
}

bool BlockMeasurement::has_conforming_bits() const {
  const Expr& formula = context.site.formula;
  if (!formula->is_linear_map()) return false;
  const auto reproduces = [&](Index lane_count) {
    const auto emulation = emulate_in_fp32({.summation = Summation::lanes, .lane_count = lane_count});
    return count_differences(context.evaluate(*emulation, formula, sample), sampled_actual) == 0;
  };
  return count_differences(sampled_contract, sampled_actual) * 2 >=
             std::min(difference_count_, sampled_actual.size()) &&
         std::ranges::any_of(std::array<Index, 6>{2, 4, 8, 16, 32, 64}, reproduces);
}

void BlockMeasurement::prepare_cause_search(const BoundViolations& violations) {
  const auto [furthest_row, furthest_col] = violations.furthest;
  probe_ = sample;
  if (!context.site.formula->is_summary() && !find_node(context.site.formula, &Node::is<op::Wkv>))
    probe_.rows = {furthest_row, furthest_row + 1};
  if (!probe_.cols.empty()) probe_.cols = {furthest_col};

  const bool has_unbounded = violations.unbounded_count > 0;
  const Matrix allowed =
      has_unbounded ? context.evaluate(Intervals({}),
                                       evaluate_weights(context.site.formula, context.kernels, false), sample)
                    : sampled_contract;
  for (Index r = 0; r < allowed.rows(); ++r) {
    for (Index c = 0; c < allowed.cols(); ++c) {
      const Interval range = get_interval(allowed, r, c);
      if (!std::isfinite(sampled_contract.get(r, c)) ||
          (range.low == -kInfinity && range.high == kInfinity) ||
          context.is_filler(sample.rows.begin + r, sample.cols.empty() ? c : sample.cols[c]))
        excluded_.push_back({r, c});
    }
  }
  sampled_actual = sampled_actual.clone();
  fill_excluded(sampled_actual);
}

void BlockMeasurement::fill_excluded(const Matrix& values) const {
  for (const auto [row, col] : excluded_) values.set(row, col, sampled_contract.get(row, col));
}

Matrix BlockMeasurement::get_sample_scale() const {
  Matrix scale = get_error_scale(context.site.formula, sampled_contract, sampled_actual);
  for (const auto [row, col] : excluded_) scale.set(row, col, kInfinity);
  return scale;
}

double BlockMeasurement::measure_cost() const {
  const Matrix ideal = context.evaluate(context.ideal.operators(), context.site.formula, sample);
  Distance contract_distance;
  Distance actual_distance;
  contract_distance.add(ideal, sampled_contract);
  actual_distance.add(ideal, sampled_actual);
  return actual_distance.rms() / contract_distance.rms();
}

ElementDiagnostic BlockMeasurement::diagnose(const BoundViolations& violations) const {
  const auto [row, col] = violations.furthest;
  ElementDiagnostic diagnostic = context.diagnose(
      context.site.formula, row, col, contract.get(row - rows.begin, col), actual.get(row - rows.begin, col));
  diagnostic.allowed = violations.allowed;
  return diagnostic;
}

}  // namespace ulpgate::judge
