#include "conformance/judge/trace_context.h"

#include "core/text.h"

namespace ulpgate::judge {

namespace {

ResultAxes get_stage_axes(const Stage& stage, Index token_count) {
  ResultAxes axes{stage.get_traced_shape(token_count), {}};
  for (std::size_t axis = 0; axis < axes.shape.size(); ++axis)
    axes.names.push_back(format_text("axis-{} index", axis));
  if (stage.formula->is_summary()) return axes;
  axes.names.back() = stage.formula->has_key_axis() ? "key" : "channel";
  axes.names.front() = "token";
  if (axes.shape.size() == 3) axes.names[1] = "head";
  return axes;
}

}  // namespace

TraceContext::TraceContext(const Model& traced_model, const PortTrace& port_trace, const Stage& judged_stage)
    : StageContext({judged_stage.formula, traced_model.dtype, &traced_model, &judged_stage},
                   {port_trace.stages.at(judged_stage.index).first_row, std::ssize(port_trace.tokens)},
                   get_stage_axes(judged_stage, std::ssize(port_trace.tokens))),
      model(traced_model),
      trace(port_trace),
      stage(judged_stage) {
  if (trace.backend != nullptr) backend = trace.backend;
  site.formula = complete(stage.formula);
  is_rounding_required = stage.tags.is_rounding_required;
  judged_column_count = trace.stages.at(stage.index).width;
  // A function of the raw logits is judged on the columns that they have.
  for (const Index input : list_stage_inputs(stage.formula)) {
    if (stage.tags.has_vocabulary_axis && model.stages[input].tags.has_vocabulary_axis &&
        trace.stages.contains(input))
      judged_column_count = std::min(judged_column_count, trace.stages.at(input).width);
  }
}

bool TraceContext::follows_from_tokens(const Stage& other) const {
  return other.layer == kNoLayer && !find_node(other.formula, [&](const Node& node) {
           return node.is_reduction() ||
                  (node.is<op::StageInput>() && !follows_from_tokens(model.get_stage(node)));
         });
}

Expr TraceContext::inline_absent_stages(const Expr& formula) const {
  return inline_stages(model, formula, [&](const Stage& input) {
    return !has_stage(input) &&
           (follows_from_tokens(input) || input.formula->is<op::Slice>() || input.formula->has_key_axis());
  });
}

bool TraceContext::has_columns(const Node& leaf, Index column_count) const {
  const Stage& input = model.get_stage(leaf);
  const auto dumped = trace.stages.find(input.index);
  const bool may_lack_padding = stage.tags.has_vocabulary_axis && input.tags.has_vocabulary_axis;
  return dumped != trace.stages.end() && (may_lack_padding || dumped->second.width >= column_count) &&
         dumped->second.first_row <= rows.begin;
}

Expr TraceContext::complete(const Expr& formula) const {
  Expr completed = inline_absent_stages(formula);
  if (completed->is<op::StageInput>()) return has_columns(*completed, 1) ? completed : Expr();
  const auto lacks_input = [&](const Node& node) {
    return std::ranges::any_of(node.args, [&](const Expr& arg) {
      const auto* slice = std::get_if<op::Slice>(&node.kind);
      const bool reads_prefix = slice != nullptr && slice->axis == 1;
      return arg->is<op::StageInput>() &&
             !has_columns(*arg, reads_prefix ? arg->width / arg->shape[1] * slice->range.end : arg->width);
    });
  };
  return find_node(completed, lacks_input) ? Expr() : completed;
}

Matrix TraceContext::evaluate_rows(const Operators& operators, const Expr& formula, Range row_block) const {
  PortSource source(trace, kernels, &operators == &kernels || &operators == backend);
  return Evaluator(operators, source, trace.tokens).evaluate(formula, row_block);
}

Matrix TraceContext::read_actual(Range row_block, const Matrix& filler) const {
  const Node& node = *stage.formula;
  Matrix values = trace.stages.at(stage.index)
                      .tensor.read_rows(node.is_summary() ? Range{0, 1} : row_block, filler.cols());
  if ((node.has_key_axis() && !node.is<op::Softmax>()) || judged_column_count < filler.cols()) {
    values = values.clone();
    for (Index r = 0; r < values.rows(); ++r) {
      for (Index c = node.has_key_axis() ? 0 : judged_column_count; c < values.cols(); ++c) {
        if (is_filler(row_block.begin + r, c)) values.set(r, c, filler.get(r, c));
      }
    }
  }
  return narrow_if_exact(kernels, values, format);
}

}  // namespace ulpgate::judge
