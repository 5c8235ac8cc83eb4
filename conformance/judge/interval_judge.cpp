// The policy: which verdict a block's measurements earn.

#include "conformance/comparison.h"
#include "conformance/judge/cause.h"
#include "conformance/judge/fits.h"
#include "core/parallel.h"

namespace ulpgate::judge {
namespace {

constexpr Index kBlockElements = 20'000'000;
constexpr Index kMinUnusualCount = 3;

struct Ruling {
  Verdict verdict;
  std::optional<Fault> cause = {};
};

Ruling rule_by(const Fault& cause) { return {cause.expected_verdict, cause}; }

// Such bounds are far wider than one algorithm's errors, so a fault could hide in them.
bool is_loose(const Fault& variant) {
  return variant.allowance == Allowance::absolute_function_error ||
         variant.allowance == Allowance::chunked_recurrence ||
         variant.allowance == Allowance::chunked_recurrence_in_16_bits;
}

std::optional<Fault> find_variant(const BlockMeasurement& block, bool are_loose) {
  for (const Fault* variant : block.context.faults) {
    const bool is_variant =
        variant->expected_verdict == Verdict::wider || variant->expected_verdict == Verdict::narrower;
    if (!is_variant || is_loose(*variant) != are_loose || !block.fits_variant(*variant)) continue;
    // Steps in 16 bits could not be far more accurate than the contract.
    const bool has_narrow_steps =
        variant->allowance == Allowance::flushed_steps || variant->allowance == Allowance::softmax_in_steps;
    if (has_narrow_steps && !block.has_contract_format() && block.measure_cost() < 0.1) continue;
    // Its bounds may hold only because they are a little wider.
    const bool has_replay =
        variant->expected_verdict == Verdict::narrower && variant->allowance == Allowance::none;
    if (!has_replay || reduces_error(block, *variant)) return *variant;
  }
  for (const Fault& fit : are_loose ? std::vector<Fault>() : fit_partial_sums(block)) {
    if (fit.expected_verdict == Verdict::narrower && block.fits_variant(fit)) return fit;
  }
  return std::nullopt;
}

// True if leaving out roundings accounts for the values. Otherwise `violations` are those that remain.
bool omits_roundings(const BlockMeasurement& block, BoundViolations& violations) {
  const Expr& formula = block.context.site.formula;
  const auto fits_fp32_weights = [&] {
    const auto prepares_weight = [](const Node& node) {
      return node.is<op::MatMul>() && find_node(node.args[1], &Node::is_rounded);
    };
    return find_node(formula, prepares_weight) && block.check_bounds(formula, {.wider = true}, true).empty();
  };
  // A port that dumps fp32 most likely keeps its weights in fp32 too, so that reading goes first.
  if (!block.has_contract_format() && fits_fp32_weights()) return true;
  BoundViolations remaining = block.check_bounds(formula, {.wider = true});
  if (remaining.empty() || (block.has_contract_format() && fits_fp32_weights())) return true;
  violations = std::move(remaining);
  return false;
}

// Conforming noise can resemble a fault's, so a replay counts only if the values are unusual.
Ruling rule_within_bounds(const BlockMeasurement& block, const BoundViolations& violations) {
  const bool is_fp32_sum = block.context.site.formula->is_linear_map() && !is_16_bit(block.actual.format());
  const bool is_suspect =
      block.context.search.has_random_inputs &&
      (is_fp32_sum || violations.unusual_count >= kMinUnusualCount || block.has_unexplained_differences());
  const std::optional<Fault> cause = is_suspect ? find_reproducing_cause(block) : std::nullopt;
  return cause && cause->expected_verdict >= Verdict::narrower ? rule_by(*cause)
                                                               : Ruling{Verdict::conforming};
}

Ruling rule_outside_bounds(const BlockMeasurement& block, BoundViolations& violations) {
  const bool may_vary = !block.context.is_rounding_required || block.has_contract_format();
  for (const Fault* variant : block.context.faults) {
    const bool is_exact_variant =
        variant->expected_verdict == Verdict::wider && !variant->may_omit_roundings && !is_loose(*variant);
    if (is_exact_variant && block.has_contract_format() && block.fits_variant(*variant))
      return rule_by(*variant);
  }
  // The hull of the rounded and the unrounded values holds some faults too, so their bits go first.
  std::optional<Fault> cause = find_reproducing_cause(block);
  if (cause && cause->expected_verdict == Verdict::wrong) return rule_by(*cause);
  if (may_vary) {
    if (cause && cause->expected_verdict == Verdict::wider) return rule_by(*cause);
    if (omits_roundings(block, violations)) return {Verdict::wider};
    if (cause && cause->expected_verdict == Verdict::narrower) return rule_by(*cause);
    if (const std::optional<Fault> variant = find_variant(block, false)) return rule_by(*variant);
  }
  cause = find_explaining_cause(block, violations);
  if (!cause && may_vary) cause = find_variant(block, true);
  return cause ? rule_by(*cause) : Ruling{Verdict::wrong};
}

void judge_block(BlockMeasurement block, StageVerdict& verdict, std::optional<Fault>& cause) {
  const StageContext& context = block.context;
  BoundViolations violations = block.check_bounds(context.site.formula, {});
  const Index unbounded_count = violations.unbounded_count;
  block.prepare_cause_search(violations);
  const Ruling ruling =
      violations.empty() ? rule_within_bounds(block, violations) : rule_outside_bounds(block, violations);
  const bool widens_bounds = ruling.cause && ruling.verdict != Verdict::wrong &&
                             (ruling.cause->allowance != Allowance::none || ruling.cause->may_omit_roundings);
  verdict.bounded -= widens_bounds ? block.count_unbounded(*ruling.cause) : unbounded_count;
  if (ruling.verdict <= verdict.verdict) return;

  const bool is_by_replay = violations.empty() && ruling.cause;
  verdict.verdict = ruling.verdict;
  verdict.basis = is_by_replay || (ruling.verdict == Verdict::wrong && violations.basis == Basis::statistical)
                      ? Basis::statistical
                      : Basis::proved;
  verdict.evidence = block.diagnose(violations);
  verdict.cost = ruling.verdict == Verdict::narrower ? block.measure_cost() : 0;
  verdict.cause.clear();
  cause = ruling.cause;
  if (cause) {
    set_cause(verdict, *cause);
  } else if (ruling.verdict == Verdict::wrong) {
    verdict.detail =
        describe_symptom(context, block.rows, block.contract, block.actual, violations.elements,
                         verdict.basis == Basis::proved ? "the error bound of fp32 arithmetic"
                                                        : "the 99% error bound of fp32 summation");
  } else {
    verdict.detail = ruling.verdict == Verdict::wider ? "some of the contract's roundings are left out" : "";
  }
}

}  // namespace

std::optional<Fault> judge_by_intervals(const StageContext& context, StageVerdict& verdict) {
  const Expr& formula = context.site.formula;
  const Index token_count = context.rows.end;
  const Index block_length =
      formula->is_summary() ? token_count
                            : choose_grain(count_elements(context.axes.shape) / token_count, kBlockElements);
  verdict.verdict = Verdict::exact;
  std::optional<Fault> cause;
  for_each_block(context.rows, block_length, [&](Range rows) {
    const Matrix contract = context.evaluate(*context.backend, formula, {rows});
    const Matrix actual = context.read_actual(rows, contract);
    const Index previous_count = verdict.differing;
    context.count_values(
        rows, contract, actual, [&] { return context.evaluate(context.ideal.operators(), formula, {rows}); },
        verdict);
    if (verdict.differing > previous_count && verdict.verdict != Verdict::wrong)
      judge_block(BlockMeasurement(context, rows, contract, actual), verdict, cause);
  });
  return cause;
}

}  // namespace ulpgate::judge
