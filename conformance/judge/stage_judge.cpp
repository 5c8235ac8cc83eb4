#include "conformance/judge/stage_judge.h"

#include "conformance/judge/trace_context.h"
#include "core/graph.h"
#include "core/text.h"

namespace ulpgate::judge {
namespace {

StageVerdict judge_stage(const Model& model, const PortTrace& trace, const Stage& stage) {
  const StageVerdict blank{stage.name, stage.role, stage.layer};
  StageVerdict verdict = blank;
  TraceContext context(model, trace, stage);
  if (!context.site.formula) {
    judge_span(context, verdict);
    return verdict;
  }
  judge_site(context, verdict);
  // Columns whose inputs were cut off can still be grossly wrong.
  const Index dumped_width = trace.stages.at(stage.index).width;
  if (context.judged_column_count == dumped_width || verdict.verdict == Verdict::wrong) return verdict;
  context.judged_column_count = dumped_width;
  StageVerdict whole = blank;
  judge_span(context, whole);
  return whole.verdict == Verdict::wrong ? whole : verdict;
}

// The stage with its inputs rounded to `format`. Empty if none is held in more bits than the contract gives
// it.
std::optional<StageVerdict> judge_on_rounded_inputs(const Model& model, PortTrace& trace, const Stage& stage,
                                                    Format format) {
  static const Kernels kernels;
  const Expr formula = TraceContext(model, trace, stage).site.formula;
  std::map<Index, Tensor> originals;
  for (const Index input : formula ? list_stage_inputs(formula) : std::vector<Index>()) {
    Tensor& tensor = trace.stages.at(input).tensor;
    const Index row_count = std::ssize(trace.tokens);
    const Matrix last_row = tensor.read_rows({row_count - 1, row_count}, tensor.size() / row_count);
    const Format contract_format = model.stages[input].format();
    if (!is_16_bit(contract_format) ||
        is_16_bit(narrow_if_exact(kernels, last_row, contract_format).format()))
      continue;
    originals[input] = tensor;
    tensor = Tensor::from_generator(
        tensor.name, tensor.shape, Format::fp32, [original = tensor, format](Range elements) {
          return kernels.cast(
              Format::fp32,
              kernels.cast(format, original.read_rows(elements, 1).reshaped(1, elements.size())));
        });
  }
  if (originals.empty()) return std::nullopt;
  StageVerdict verdict = judge_stage(model, trace, stage);
  for (const auto& [input, tensor] : originals) trace.stages.at(input).tensor = tensor;
  if (verdict.verdict <= Verdict::wider && verdict.cause.empty()) {
    verdict.verdict = Verdict::wider;
    verdict.detail = format_text("its inputs are rounded to {} as they are read", get_name(format));
  }
  return verdict;
}

}  // namespace

StageVerdict StageJudge::judge(const Model& model, PortTrace& trace, const Stage& stage) {
  std::vector<Format>& formats = formats_by_role_[stage.role];
  if (formats.empty()) {
    formats = {Format::fp32};
    if (find_node(stage.formula, &Node::is<op::MatMul, op::QueryKey, op::Context>)) {
      formats.push_back(model.dtype);
      if (model.dtype != Format::fp16) formats.push_back(Format::fp16);
    }
  }
  std::optional<StageVerdict> best;
  for (auto format = formats.begin(); format != formats.end(); ++format) {
    std::optional<StageVerdict> verdict = *format == Format::fp32
                                              ? judge_stage(model, trace, stage)
                                              : judge_on_rounded_inputs(model, trace, stage, *format);
    if (!verdict || (*format != Format::fp32 && verdict->overflowed > 0)) continue;
    if (verdict->verdict <= Verdict::wider) {
      // The next layer most likely does the same.
      std::rotate(formats.begin(), format, format + 1);
      return *std::move(verdict);
    }
    const auto rank = [](const StageVerdict& other) { return std::pair(other.verdict, other.cause.empty()); };
    if (!best || rank(*verdict) < rank(*best)) best = std::move(verdict);
  }
  return best.value();
}

}  // namespace ulpgate::judge
