#pragma once

#include "conformance/interpreters/intervals.h"
#include "conformance/judge/context.h"

namespace ulpgate::judge {

// An element's row in the whole result, and its column.
struct Element {
  Index row;
  Index col;
};

// The elements that lie outside their intervals.
struct BoundViolations {
  std::vector<Element> elements = {};
  Element furthest = {0, 0};  // or, if none lies outside, one that differs from the contract
  Interval allowed = {0, 0};  // for that one
  Basis basis = Basis::proved;
  Index unusual_count =
      0;  // of the sample, outside the typical bound; also in `elements` if they are too many
  Index unbounded_count = 0;  // whose interval would pass any value of a plausible size

  [[nodiscard]] bool empty() const { return elements.empty(); }
};

// What an element's error is measured against: its own size, or in a sum of products the row's RMS.
Matrix get_error_scale(const Expr& formula, const Matrix& contract, const Matrix& actual);

// Measures some rows in which the actual bits are not all the contract's. It decides nothing.
class BlockMeasurement {
 public:
  BlockMeasurement(const StageContext& stage_context, Range block_rows, Matrix contract_values,
                   Matrix actual_values);

  [[nodiscard]] bool has_contract_format() const { return actual.format() == context.format; }

  // Every element must be within the worst-case bound, all but 1% (and chance) within the typical one, and
  // those of a linear map within three times that.
  [[nodiscard]] BoundViolations check_bounds(const Expr& formula, BoundOptions options,
                                             bool has_fp32_weights = false) const;
  // True if the variant applies, and the values keep its bounds.
  [[nodiscard]] bool fits_variant(const Fault& variant) const;
  // The values that differ from the contract, and that the variant puts no bound on.
  [[nodiscard]] Index count_unbounded(const Fault& variant) const;
  // True if every value, also one that has the contract's bits, is within the faulty formula's
  // bounds, or with `has_margin` within a ULP of them.
  [[nodiscard]] bool leaves_only_rounding(const Fault& fault, const Expr& formula, bool has_margin) const;
  // The bounds of a long sum are wide enough to hide a fault. True if at least 50 sampled elements differ
  // from the contract and no conforming sum explains them. One does if it changes at least 10% as many, 90%
  // of those to the actual values.
  [[nodiscard]] bool has_unexplained_differences() const;
  // True if a conforming order of summation in SIMD lanes has the sample's very bits.
  [[nodiscard]] bool has_conforming_bits() const;
  // Takes the violations of the contract's own bounds. Elements that are not judged, not finite or allowed
  // any value are no evidence of a cause, so the sample gets the contract's values there.
  void prepare_cause_search(const BoundViolations& violations);
  // The same, for another result on the sample.
  void fill_excluded(const Matrix& values) const;
  // What each sampled error is measured against; infinite for an excluded element.
  [[nodiscard]] Matrix get_sample_scale() const;
  // The RMS error of the sample, as a multiple of the contract's.
  [[nodiscard]] double measure_cost() const;
  [[nodiscard]] ElementDiagnostic diagnose(const BoundViolations& violations) const;

  const StageContext& context;
  const Range rows;
  const Matrix contract;
  const Matrix actual;
  Region sample;  // where the differences are densest
  Matrix sampled_contract;
  Matrix sampled_actual;

 private:
  void choose_regions();
  [[nodiscard]] Matrix extract(const Matrix& block, const Region& region) const;
  // Calls visit(element, its interval, the contract's value, the actual one).
  template <typename Visit>
  void visit_intervals(const Expr& formula, BoundOptions options, const Region& region,
                       const Visit& visit) const;
  [[nodiscard]] BoundViolations find_violations(const Expr& formula, BoundOptions options,
                                                const Region& region,
                                                std::vector<Element>* outliers = nullptr) const;
  // What find_violations gives for all that differs in a linear map, if screen_linear_map finds none.
  [[nodiscard]] std::optional<BoundViolations> screen_differences(const Expr& formula,
                                                                  std::vector<Element>& outliers) const;

  Region differing_;
  Region probe_;  // around the furthest violation, where most candidates fail
  std::vector<Range> differing_rows_;
  std::vector<Element> excluded_;  // as indices into the sample
  Index difference_count_ = 0;
};

}  // namespace ulpgate::judge
