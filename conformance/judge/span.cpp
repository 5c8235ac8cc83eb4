#include <cmath>
#include <set>

#include "conformance/judge/trace_context.h"
#include "core/forward.h"
#include "core/text.h"

// With stages missing, conforming rounding differences grow on the way, and only gross errors stand out: the
// port's distance from the ideal is compared with the contract's own, over the same span.
namespace ulpgate::judge {
namespace {

constexpr double kMaxErrorRatio = 2;  // times the contract's

// The stages that this one depends on, as a model of their own that ends with it. Each whole stage of the
// trace is read instead of computed.
Model extract_span(const TraceContext& context) {
  const Model& whole = context.model;
  std::map<Index, Expr> formulas = {{context.stage.index, context.stage.formula}};
  for (auto entry = formulas.end(); entry != formulas.begin();) {
    for (const Index index : list_stage_inputs((--entry)->second)) {
      const Expr reference = whole.stages[index].make_reference();
      const auto dumped = context.trace.stages.find(index);
      formulas[index] = whole.stages[index].formula;
      if (dumped == context.trace.stages.end() || dumped->second.first_row > 0 ||
          dumped->second.width < reference->width)
        continue;
      const Tensor& tensor = dumped->second.tensor;
      const Expr stored = reference.with_kind(op::Stored{std::make_shared<Tensor>(tensor)})
                              .with_format(tensor.require_format());
      formulas[index] = stored->format == Format::fp64 ? to_fp32(stored) : stored;
    }
  }
  Model span{whole.architecture, whole.dtype, whole.vocabulary_size, whole.layer_count,
             whole.padding_row_count};
  std::map<Index, Index> new_indices;
  for (const auto& [index, formula] : formulas) {
    Stage& stage = span.stages.emplace_back(whole.stages[index]);
    stage.index = new_indices[index] = std::ssize(span.stages) - 1;
    stage.formula = rewrite(formula, [&](const Expr& node) {
      const auto* input = std::get_if<op::StageInput>(&node->kind);
      return input == nullptr ? Expr()
                              : node.with_kind(op::StageInput{input->name, new_indices.at(input->index)});
    });
  }
  return span;
}

std::vector<std::string> list_missing_stages(const TraceContext& context) {
  std::set<Index> needed = {context.stage.index};
  std::vector<std::string> names;
  for (auto entry = needed.end(); entry != needed.begin();) {
    const Index i = *--entry;
    const Stage& stage = context.model.stages[i];
    if (i != context.stage.index && context.has_stage(stage) &&
        context.trace.stages.at(i).width >= stage.formula->width)
      continue;
    if (i != context.stage.index) names.push_back(stage.name);
    for (const Index input : list_stage_inputs(context.inline_absent_stages(stage.formula)))
      needed.insert(input);
  }
  std::reverse(names.begin(), names.end());
  return names;
}

}  // namespace

void judge_span(const TraceContext& context, StageVerdict& verdict) {
  verdict.missing = list_missing_stages(context);
  // One number says nothing about the spread of conforming results.
  if (context.stage.formula->is<op::Loss>()) {
    verdict.detail = "needs all of the logits; dump those, or leave it out";
    return;
  }
  constexpr Index kChunk = 128;
  const Model model = extract_span(context);
  const auto is_judged_stage = [&](const Stage& stage) { return stage.name == context.stage.name; };
  Forward contract_pass(model, context.trace.tokens, *context.backend,
                        {is_judged_stage, kChunk, make_streaming_cache()});
  Forward ideal_pass(model, context.trace.tokens, context.ideal.operators(),
                     {is_judged_stage, kChunk, make_streaming_cache()});
  double port_error = 0;
  double contract_error = 0;
  double row_count = 0;
  double max_error = -1;
  while (const std::optional<StageRows> computed = contract_pass.next()) {
    const StageRows unrounded = ideal_pass.next().value();

    const Range rows = computed->rows.within(context.rows);
    if (rows.size() == 0 || computed->is_provisional) continue;
    const Range local_rows =
        context.stage.formula->is_summary() ? Range{0, 1} : rows.shifted(-computed->rows.begin);
    const Matrix contract = to_traced_layout(*computed, context.rows.end).slice_rows(local_rows);
    Matrix exact = to_traced_layout(unrounded, context.rows.end).slice_rows(local_rows);
    const Matrix actual = context.read_actual(rows, contract);
    context.count_values(rows, contract, actual, [&] { return exact; }, verdict);
    for (Index r = 0; r < local_rows.size(); ++r) {
      const std::vector<double> ideal_values = exact.values(r);
      double size = 0;
      double row_contract_error = 0;
      for (Index c = 0; c < exact.cols(); ++c) {
        size += ideal_values[c] * ideal_values[c];
        row_contract_error += std::pow(contract.get(r, c) - ideal_values[c], 2);
      }
      if (!std::isfinite(row_contract_error)) {
        verdict.bounded -= std::ranges::count_if(contract.values(r, {0, context.judged_column_count}),
                                                 [](double x) { return std::isfinite(x); });
        continue;
      }
      size = std::max(size, 0x1p-240);
      // However small the contract's error is, one 16-bit rounding on the way is allowed for.
      contract_error += std::max(row_contract_error / size, std::pow(get_ulp(model.dtype, 1), 2) / 24);
      ++row_count;
      for (Index c = 0; c < exact.cols(); ++c) {
        const double error =
            std::isnan(actual.get(r, c)) ? kInfinity : std::pow(actual.get(r, c) - ideal_values[c], 2) / size;
        port_error += error;
        if (error <= max_error) continue;
        max_error = error;
        const double radius =
            4 * kMaxErrorRatio * std::sqrt(row_contract_error / static_cast<double>(exact.cols()));
        verdict.evidence = context.diagnose({}, rows.begin + r, c, contract.get(r, c), actual.get(r, c));
        verdict.evidence->exact = ideal_values[c];
        verdict.evidence->allowed = {ideal_values[c] - radius, ideal_values[c] + radius};
      }
    }
  }
  // A row's errors have few sources and move together, so with few rows the ratio is itself uncertain.
  const double ratio = row_count == 0 ? 0 : std::sqrt(port_error / contract_error);
  const bool is_gross =
      ratio > kMaxErrorRatio * (1 + 2 / row_count + 4 / std::sqrt(static_cast<double>(verdict.elements)));
  verdict.verdict = verdict.differing == 0 ? Verdict::exact : is_gross ? Verdict::wrong : Verdict::plausible;
  if (!is_gross) verdict.evidence.reset();
  if (verdict.differing == 0) return;
  verdict.basis = Basis::statistical;
  verdict.detail =
      format_text("{}over a span of {}, the error is {:.3g} times the contract's",
                  !is_gross                ? ""
                  : verdict.non_finite > 0 ? "cause unknown: NaN or infinity from finite inputs; "
                                           : "cause unknown: ",
                  format_count(std::ssize(verdict.missing), "missing stage"), ratio);
}

}  // namespace ulpgate::judge
