#include "conformance/judge/attention_replay.h"

#include <cmath>

#include "conformance/comparison.h"
#include "core/layout.h"
#include "core/parallel.h"
#include "kernels/rounding.h"

namespace ulpgate::judge {
namespace {

// Key by key, the output is rescaled if the maximum rises, and gets the key's weighted value. Both steps
// round.
Matrix accumulate_in_fp16(const Matrix& scores, const Matrix& v, const Attention& attention,
                          Index head_size) {
  const auto round = [](double x) { return kernels::round_nearest(get_value_set(Format::fp16), x); };
  const Range keys = attention.keys();
  const Index group_size = attention.heads * head_size / v.cols();
  Matrix y(Format::fp64, scores.rows(), attention.heads * head_size);
  parallel_for_each(scores.rows() * attention.heads, 1, [&](Index task) {
    const Index row = task / attention.heads;
    const Index head = task % attention.heads;
    const Range visible = attention.visible(row);
    const std::span output(y.at<double>(row, head * head_size), head_size);
    std::ranges::fill(output, 0);
    double largest = -kInfinity;
    double total = 0;
    for (Index key = visible.begin; key < visible.end; ++key) {
      const double score = scores.get(row, head * keys.size() + key);
      if (score == -kInfinity) continue;
      const double correction = std::exp(largest - std::max(largest, score));
      largest = std::max(largest, score);
      const double weight = std::exp(score - largest);
      total = total * correction + weight;
      for (Index c = 0; c < head_size; ++c)
        output[c] =
            round(round(output[c] * correction) + weight * v.get(key, head / group_size * head_size + c));
    }
    for (double& value : output) value /= total;
  });
  return y;
}

}  // namespace

std::optional<Fault> replay_fp16_output(const StageContext& context, StageVerdict& verdict) {
  constexpr Index kBlockRowCount = 16;
  const Expr& formula = context.site.formula;
  const Expr& scores = formula->args[0]->args[0];
  const Operators& ideal = context.ideal.operators();
  Distance actual_error;
  Distance contract_error;
  for (Index first = context.rows.begin; first < context.rows.end; first += kBlockRowCount) {
    const Range rows = context.rows.within({first, first + kBlockRowCount});
    const Attention attention = formula->get_attention(rows);
    const Matrix replayed = accumulate_in_fp16(
        remap_key_range(context.evaluate_rows(ideal, scores, rows), scores->get_attention(rows).keys(),
                        attention.keys()),
        context.evaluate_rows(ideal, formula->args[1], attention.keys()), attention, formula->shape[2]);
    const Matrix exact = context.evaluate(ideal, formula, {rows});
    const Matrix contract = context.evaluate(context.kernels, formula, {rows});
    const Matrix actual = context.read_actual(rows, contract);
    // As of any cause: it removes 90% of the squared error. An output of 16 bits adds its own rounding.
    const double rounding =
        std::pow(get_ulp(actual.format() == Format::fp64 ? Format::fp32 : actual.format(), 1), 2) / 12;
    for (Index r = 0; r < rows.size(); ++r) {
      Distance before;
      Distance after;
      before.add(exact.slice_rows({r, r + 1}), actual.slice_rows({r, r + 1}));
      after.add(replayed.slice_rows({r, r + 1}), actual.slice_rows({r, r + 1}));
      if (after.count < actual.cols() ||
          !(after.squared_error <= 0.1 * before.squared_error + rounding * after.squared_size))
        return std::nullopt;
    }
    actual_error.add(exact, actual);
    contract_error.add(exact, contract);
  }
  Fault cause{.name = "attention-output-in-fp16",
              .description = "the running output of fused attention is rounded to fp16 after every key",
              .expected_verdict = Verdict::narrower,
              .rewrite = {},
              .advice = "in llama.cpp, --flash-attn off avoids it"};
  verdict.verdict = Verdict::narrower;
  verdict.cost = actual_error.rms() / contract_error.rms();
  set_cause(verdict, cause);
  return cause;
}

}  // namespace ulpgate::judge
