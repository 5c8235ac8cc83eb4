#include "conformance/judge/call_judge.h"

#include <ranges>

#include "core/error.h"
#include "core/evaluator.h"
#include "core/float_environment.h"

namespace ulpgate {
namespace judge {
namespace {

ResultAxes get_result_axes(Layout layout, const Shape& shape) {
  const Index rank = std::ssize(shape);
  ResultAxes axes{shape, {}};
  for (Index axis = 0; axis < rank; ++axis) axes.names.push_back(format_text("axis-{} index", axis));
  const auto name_last_axes = [&](const std::vector<std::string>& names) {
    const Index count = std::min(rank, std::ssize(names));
    std::copy(names.end() - count, names.end(), axes.names.end() - count);
  };
  if (layout == Layout::channels) std::ranges::copy(std::array{"sample", "channel"}, axes.names.begin());
  if (layout == Layout::rows) name_last_axes({"row", "column"});
  if (layout == Layout::tokens_heads)
    name_last_axes(rank == 3 ? std::vector<std::string>{"token", "head", "channel"}
                             : std::vector<std::string>{"token", "channel"});
  if (layout != Layout::heads_tokens) return axes;

  // The matrix has a row for each token.
  name_last_axes({"head", "token", "channel"});
  std::rotate(axes.shape.begin(), axes.shape.end() - 2, axes.shape.end() - 1);
  std::rotate(axes.names.begin(), axes.names.end() - 2, axes.names.end() - 1);
  axes.user_order = move_axis(rank, 0, rank - 2);
  return axes;
}

class CallContext final : public StageContext {
 public:
  CallContext(const Expr& formula, Format dtype, const Matrix& output, ResultAxes result_axes)
      : StageContext({formula, dtype}, {0, output.rows()}, std::move(result_axes)), output_(output) {}

  [[nodiscard]] Matrix read_actual(Range row_block, const Matrix& /*filler*/) const override {
    return narrow_if_exact(kernels, output_.slice_rows(row_block), format);
  }
  [[nodiscard]] Matrix evaluate_rows(const Operators& operators, const Expr& formula,
                                     Range row_block) const override {
    return Evaluator(operators).evaluate(formula, row_block);
  }

 private:
  const Matrix& output_;
};

// Each matrix of a batched linear map is judged on its own. The worst one speaks for all.
StageVerdict judge_batches(const TensorCall& call, const TensorView& output, const CauseSearch& search) {
  const Matrix values = call.to_result_matrix(output);
  const std::vector<OperatorCall>& calls = call.get_calls();
  if (calls.size() == 1) return examine_call(calls[0], values, search, output.shape).verdict;
  const Shape batch_shape(output.shape.begin(), output.shape.end() - 2);
  StageVerdict total{.name = "", .verdict = Verdict::exact};
  for (const auto& [i, part] : std::views::enumerate(calls)) {
    StageVerdict verdict =
        examine_call(part, values.slice_rows(get_block(i, part.inputs[0].rows())), search).verdict;
    const Shape batch = unravel_index(i, batch_shape);
    if (verdict.evidence) verdict.evidence->index.insert_range(verdict.evidence->index.begin(), batch);
    verdict.first_overflow.insert_range(verdict.first_overflow.begin(), batch);
    if (verdict.verdict == Verdict::wrong)
      verdict.detail = format_text("{}, in matrix {}", verdict.detail, describe(batch));
    const Shape first_overflow = (total.overflowed > 0 ? total : verdict).first_overflow;
    if (i == 0 || verdict.verdict > total.verdict) std::swap(total, verdict);
    for (const auto count : {&StageVerdict::elements, &StageVerdict::differing, &StageVerdict::bounded,
                             &StageVerdict::overflowed, &StageVerdict::non_finite})
      total.*count += verdict.*count;
    total.largest_ulp = std::max(total.largest_ulp, verdict.largest_ulp);
    total.first_overflow = first_overflow;
  }
  return total;
}

// True if the result is right with the axes of the tokens and the heads exchanged, in every tensor with both.
bool conforms_with_swapped_heads(std::string_view name, std::span<const std::optional<TensorView>> inputs,
                                 const OperatorOptions& options, const TensorView& output) {
  const auto swap_axes = [](const TensorView& x) {
    const Index rank = std::ssize(x.shape);
    return rank < 3 ? x : x.permute(move_axis(rank, rank - 2, rank - 3));
  };
  std::vector<std::optional<TensorView>> swapped(inputs.begin(), inputs.end());
  for (auto&& [spec, tensor] : std::views::zip(get_operator(name).inputs, swapped)) {
    if (spec.layout == Layout::heads_tokens || spec.layout == Layout::tokens_heads)
      tensor = tensor.transform(swap_axes);
  }
  try {
    return judge_batches(TensorCall(name, swapped, options), swap_axes(output), {.is_enabled = false})
               .get_outcome(Verdict::narrower) == Outcome::pass;
  } catch (const Error&) {
    return false;  // the shapes do not allow that reading
  }
}

}  // namespace

CallFinding examine_call(const OperatorCall& call, const Matrix& output, const CauseSearch& search,
                         const Shape& result_shape) {
  const DefaultFloatEnvironment environment;
  const Expr formula = build_formula(call);
  const Index row_count = call.inputs[0].rows();
  if (output.rows() != row_count || output.cols() != formula->width) {
    fail("{}: the output is {} x {}, but these inputs give {} x {}", call.name, output.rows(), output.cols(),
         row_count, formula->width);
  }
  if (!is_floating_point(output.format()))
    fail("{}: the output is {}; expected a floating-point format", call.name, get_name(output.format()));
  CallContext context(formula, call.inputs[0].format(), output,
                      result_shape.empty()
                          ? get_result_axes(Layout::rows, {row_count, output.cols()})
                          : get_result_axes(get_operator(call.name).inputs[0].layout, result_shape));
  context.search = search;
  CallFinding finding{{call.name, call.name}, {}};
  finding.cause = judge_site(context, finding.verdict);
  return finding;
}

StageVerdict judge_tensors(std::string_view name, std::span<const std::optional<TensorView>> inputs,
                           const OperatorOptions& options, const TensorView& output) {
  StageVerdict verdict = judge_batches(TensorCall(name, inputs, options), output, {});
  const Layout layout = get_operator(name).inputs[0].layout;
  const bool has_heads =
      (layout == Layout::heads_tokens || layout == Layout::tokens_heads) && output.shape.size() >= 3;
  if (verdict.verdict == Verdict::wrong && verdict.cause.empty() && has_heads &&
      conforms_with_swapped_heads(name, inputs, options, output)) {
    verdict.cause = "heads-and-tokens-swapped";
    verdict.detail = layout == Layout::heads_tokens
                         ? "the result is right for the layout [..., T, heads, D]; pass [..., heads, T, D]"
                         : "the result is right for the layout [heads, T, D]; pass [T, heads, D]";
  }
  return verdict;
}

}  // namespace judge

StageVerdict judge_call(const OperatorCall& call, const Matrix& output) {
  return judge::examine_call(call, output).verdict;
}

}  // namespace ulpgate
