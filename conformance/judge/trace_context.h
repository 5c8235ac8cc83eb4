#pragma once

#include "conformance/judge/context.h"
#include "conformance/judge/port_trace.h"

namespace ulpgate::judge {

// One stage of someone's trace, whose inputs are the trace's own.
class TraceContext final : public StageContext {
 public:
  // All three must outlive it, and the trace must have the stage.
  TraceContext(const Model& traced_model, const PortTrace& port_trace, const Stage& judged_stage);

  [[nodiscard]] Expr complete(const Expr& formula) const override;
  [[nodiscard]] Matrix read_actual(Range row_block, const Matrix& filler) const override;
  [[nodiscard]] Matrix evaluate_rows(const Operators& operators, const Expr& formula,
                                     Range row_block) const override;

  [[nodiscard]] bool has_stage(const Stage& other) const { return trace.stages.contains(other.index); }
  // Substitutes the absent stages that cost no certainty: those that follow from the tokens alone, those
  // that only select columns, and attention's scores.
  [[nodiscard]] Expr inline_absent_stages(const Expr& formula) const;

  const Model& model;
  const PortTrace& trace;
  const Stage& stage;

 private:
  [[nodiscard]] bool follows_from_tokens(const Stage& other) const;
  [[nodiscard]] bool has_columns(const Node& leaf, Index column_count) const;
};

// For a stage whose inputs are not all in the trace.
void judge_span(const TraceContext& context, StageVerdict& verdict);

}  // namespace ulpgate::judge
