#include "conformance/judge/context.h"

#include <cmath>
#include <set>

#include "conformance/comparison.h"
#include "core/layout.h"
#include "core/text.h"
#include "kernels/rounding.h"

namespace ulpgate::judge {
namespace {

// Some columns of a formula that combines linear maps column by column, at a proportional cost; or null.
Expr try_select_columns(const Expr& node, std::span<const Index> cols) {
  if (node->is_linear_map()) return select_columns(node, cols);
  if (node->width == 1 && node->row_count == 1) return node;
  if (node->is_weight && node->rank() == 1) return gather(node, make_index_literal(cols));
  const bool is_unsqueeze = node->is<op::Reshape>() && node->rank() == 3 && node->shape[2] == 1;
  const bool is_along_last_axis = node->is<op::Reduce>()
                                      ? node->rank() == 2
                                      : node->is<op::Concat>() && node->get<op::Concat>().axis == 2;
  if (!node->is<op::Elementwise>() && !is_unsqueeze && !is_along_last_axis) return {};
  std::vector<Expr> args;
  for (const Expr& arg : node->args) {
    if (!args.emplace_back(try_select_columns(arg, cols))) return {};
  }
  return is_unsqueeze ? unsqueeze(args[0], -1) : node.with_args(std::move(args));
}

}  // namespace

StageContext::StageContext(const FormulaSite& formula_site, Range judged_rows, ResultAxes result_axes)
    : site(formula_site),
      format(site.formula->format),
      rows(judged_rows),
      axes(std::move(result_axes)),
      judged_column_count(count_elements(axes.shape) / (site.formula->is_summary() ? 1 : rows.end)),
      faults(list_faults(site.model == nullptr ? "" : site.model->architecture)) {
  for (const std::span<const Fault> part : {list_call_faults(), list_variants()}) {
    for (const Fault& fault : part) faults.push_back(&fault);
  }
  std::ranges::stable_sort(faults, {}, &Fault::expected_verdict);
}

const Kernels& StageContext::get_shared_kernels() {
  static const Kernels shared;
  return shared;
}

Matrix StageContext::evaluate(const Operators& operators, const Expr& formula, const Region& region) const {
  if (const Expr selected = region.cols.empty() || !site.formula->is_linear_map()
                                ? Expr()
                                : try_select_columns(formula, region.cols))
    return evaluate_rows(operators, selected, region.rows);
  const Matrix value = evaluate_rows(operators, formula, region.rows);
  return gather_columns(
      formula->has_key_axis()
          ? remap_key_range(value, formula->get_attention(region.rows).keys(), {0, rows.end})
          : value,
      region.cols);
}

Expr StageContext::apply_fault(const Fault& fault) const {
  const Expr faulty = fault.rewrite(site);
  return faulty ? complete(faulty) : Expr();
}

bool StageContext::is_filler(Index row, Index col) const {
  const Node& node = *(site.stage != nullptr ? site.stage->formula : site.formula);
  if (!node.has_key_axis() || node.is<op::Softmax>()) return col >= judged_column_count;
  return !node.get_attention({row, row + 1}).keys().contains(col % rows.end);
}

Shape StageContext::get_axis_index(Index row, Index col) const {
  const bool is_summary = site.stage != nullptr && site.stage->formula->is_summary();
  return unravel_index(is_summary ? col : row * (count_elements(axes.shape) / rows.end) + col, axes.shape);
}

Shape StageContext::get_user_index(Index row, Index col) const {
  const Shape index = get_axis_index(row, col);
  Shape permuted = index;
  for (std::size_t i = 0; i < axes.user_order.size(); ++i) permuted[i] = index[axes.user_order[i]];
  return permuted;
}

ElementDiagnostic StageContext::diagnose(const Expr& formula, Index row, Index col, double contract,
                                         double actual) const {
  const auto represents = [&](Format candidate) {
    return is_same_value(kernels::round_nearest(candidate, actual), actual);
  };
  const bool is_summary = site.stage != nullptr && site.stage->formula->is_summary();
  ElementDiagnostic diagnostic{.index = get_user_index(row, col),
                               .inputs = {},
                               .contract = contract,
                               .actual = actual,
                               .format = format,
                               .actual_format = represents(format)         ? format
                                                : represents(Format::fp32) ? Format::fp32
                                                                           : Format::fp64};
  if (!formula) return diagnostic;

  const Range row_block = is_summary ? Range{0, rows.end} : Range{row, row + 1};
  diagnostic.exact = evaluate(ideal.operators(), formula, {row_block, {col}}).get(0, 0);
  std::set<std::string> seen;
  for (const Expr& node : sort_topologically(formula)) {
    if (!node->is<op::StageInput, op::Literal>() || !node->has_token_axis() ||
        !seen.insert(to_text(node)).second)
      continue;
    // The queries of a call may be only the last of its keys' positions.
    const Index offset = node->is<op::Literal>() ? node->get<op::Literal>().values.rows() - rows.end : 0;
    if (offset < 0 || node->band.key_count > 0) continue;
    const Matrix values =
        evaluate(ideal.operators(), node, {Range{row_block.end - 1, row_block.end}.shifted(offset)});
    const bool is_aligned = formula->is<op::Elementwise>() && node->width == formula->width &&
                            node->has_key_axis() == formula->has_key_axis();
    diagnostic.inputs.push_back(
        is_aligned ? format_text("{} = {}", to_text(node), describe_bits(values.format(), values.get(0, col)))
                   : format_text("{}: {} values for this token, up to {:.6g} in size", to_text(node),
                                 values.cols(), get_max_magnitude(values)));
  }
  return diagnostic;
}

void StageContext::count_values(Range row_block, const Matrix& contract, const Matrix& actual,
                                const std::function<Matrix()>& compute_ideal, StageVerdict& verdict) const {
  verdict.elements += actual.rows() * judged_column_count;
  verdict.bounded += actual.rows() * judged_column_count;
  for_each_difference(contract, actual, [&](Index r, Index c) {
    ++verdict.differing;
    const double expected = contract.get(r, c);
    const double value = actual.get(r, c);
    verdict.non_finite += std::isfinite(expected) && !std::isfinite(value) ? 1 : 0;
    const double error =
        std::abs(value - expected) / get_ulp(format, std::max(std::abs(value), std::abs(expected)));
    if (std::isfinite(error)) verdict.largest_ulp = std::max(verdict.largest_ulp, error);
  });
  if (std::isfinite(get_max_magnitude(contract))) return;

  const Matrix unrounded = compute_ideal();
  for (Index r = 0; r < contract.rows(); ++r) {
    for (Index c = 0; c < std::min(contract.cols(), judged_column_count); ++c) {
      // A port with a wider format has a finite value where the contract overflows.
      const bool has_finite_ideal = std::isfinite(unrounded.get(r, c));
      if (std::isfinite(contract.get(r, c)) || (has_finite_ideal && std::isfinite(actual.get(r, c))))
        continue;
      --verdict.bounded;
      if (has_finite_ideal && verdict.overflowed++ == 0)
        verdict.first_overflow = get_user_index(row_block.begin + r, c);
    }
  }
}

Matrix narrow_if_exact(const Operators& kernels, const Matrix& values, Format format) {
  if (values.format() == format) return values;
  Matrix narrowed = kernels.cast(format, values);
  for (Index r = 0; r < values.rows(); ++r) {
    if (!std::ranges::equal(values.values(r), narrowed.values(r), is_same_value)) return values;
  }
  return narrowed;
}

}  // namespace ulpgate::judge
