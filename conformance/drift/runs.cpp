#include "conformance/drift/runs.h"

#include <numeric>

#include "conformance/judge/trace_context.h"

namespace ulpgate::drift_runs {
namespace {

void add_logits(const Setting& setting, Index first_position, const Matrix& ideal_values,
                const Matrix& logits, Format format, DriftRun& run) {
  if (!run.predictions) run.predictions.emplace(setting.tokens, setting.sampling);
  run.predictions.value().add(first_position, ideal_values, logits);
  run.by_position.resize(first_position, kNaN);
  for (Index r = 0; r < ideal_values.rows(); ++r) {
    ErrorStats row;
    row.add(ideal_values.slice_rows({r, r + 1}), logits.slice_rows({r, r + 1}), format);
    run.by_position.push_back(row.relative());
  }
}

}  // namespace

void ModelRun::share_layers(ModelRun& other) {
  const auto [own, others] = std::ranges::mismatch(
      model_.stages, other.model_.stages,
      [](const Stage& a, const Stage& b) { return to_text(a.formula) == to_text(b.formula); });
  if (is_comparable_ || tracker_ || own == model_.stages.end() || !own->tags.is_head) return;
  const Expr head = inline_stages(model_, model_.get_logits().formula,
                                  [&](const Stage& stage) { return stage.index >= own->index; });
  if (list_stage_inputs(head) != list_stage_inputs(others->formula)) return;
  first_own_index_ = own->index;
  head_ = head;
  head_evaluator_.emplace(operators_, other.pass_, setting_.tokens);
}

std::optional<StageRows> ModelRun::follow(const StageRows& ideal_values) {
  if (head_ && ideal_values.stage->index == first_own_index_)
    logits_ = head_evaluator_->evaluate(head_, ideal_values.rows);
  if (!selected_(*ideal_values.stage)) return std::nullopt;
  StageRows rows =
      head_ ? StageRows{&model_.get_logits(), ideal_values.rows, std::move(logits_)} : pass_.next().value();
  const Stage& stage = *rows.stage;
  StageDrift& drift = result_.stages[stage.index];
  if (tracker_) tracker_->add(rows);
  if (is_comparable_) {
    const Matrix exact = Ideal::to_readable(stage_ideal_.evaluate(stage.formula, rows.rows));
    if (!rows.is_provisional) drift.added.add(exact, rows.value, stage.format());
  }
  if (!rows.is_provisional && (is_comparable_ || is_logits(stage)))
    drift.accumulated.add(ideal_values.value, rows.value, stage.format());
  if (is_logits(stage))
    add_logits(setting_, rows.rows.begin, ideal_values.value, rows.value, stage.format(), result_);
  return rows;
}

void SampledRun::follow(const StageRows& contract) {
  constexpr Index kRows = 16;
  constexpr Index kColumns = 64;
  Expr formula = contract.stage->formula;
  if (formula->is_summary()) return;
  Range rows = random_.run_in(contract.rows, formula->is_linear_map() ? kRows : 2);
  if (formula->is_linear_map()) {
    const Range range = random_.run_in({0, formula->width}, kColumns);
    std::vector<Index> cols(range.size());
    std::iota(cols.begin(), cols.end(), range.begin);
    formula = select_columns(formula, cols);
  } else if (formula->is<op::Wkv>()) {
    Expr& head = heads_[contract.stage->index];
    if (!head) head = select_head(formula, random_.below(formula->shape[1]));
    formula = head;
    rows = contract.rows;
  }
  result_.stages[contract.stage->index].added.add(Ideal::to_readable(exact_.evaluate(formula, rows)),
                                                  emulated_.evaluate(formula, rows), formula->format);
}

void PortRun::follow(const StageRows& ideal_values) {
  const Stage& stage = *ideal_values.stage;
  const auto dumped = trace_.stages.find(stage.index);
  if (dumped == trace_.stages.end() || ideal_values.is_provisional) return;
  const judge::TraceContext context(model_, trace_, stage);
  const Range rows = ideal_values.rows.within(context.rows);
  if (rows.size() == 0) return;
  const Range local_rows = stage.formula->is_summary() ? Range{0, 1} : rows.shifted(-ideal_values.rows.begin);
  const Matrix ideal_rows = to_traced_layout(ideal_values, setting_.count()).slice_rows(local_rows);
  const Range cols{0, dumped->second.width};
  const Matrix values =
      context.read_actual(rows, Matrix::zeros(Format::fp32, local_rows.size(), ideal_rows.cols()))
          .slice_cols(cols);
  StageDrift& drift = result_.stages[stage.index];
  drift.accumulated.add(ideal_rows.slice_cols(cols), values, stage.format());
  if (is_logits(stage))
    add_logits(setting_, rows.begin, ideal_rows.slice_cols(cols), values, stage.format(), result_);

  if (!context.site.formula) return;
  const Matrix exact =
      Ideal::to_readable(context.evaluate_rows(setting_.ideal.operators(), context.site.formula, rows));
  drift.added.add(to_traced_layout({&stage, rows, exact}, setting_.count()).slice_cols(cols), values,
                  stage.format());
}

}  // namespace ulpgate::drift_runs
