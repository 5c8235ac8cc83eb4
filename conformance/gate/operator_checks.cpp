
#include <cmath>

#include "conformance/gate/checks.h"
#include "core/graph.h"
#include "core/operators/hard_calls.h"
#include "core/text.h"

namespace ulpgate {
namespace {

constexpr Rounding f = to_fp32;

// The result, and before it the scores and probabilities of attention, which later roundings could hide.
void compare_call(CheckRun& run, const OperatorCall& call) {
  const Expr formula = build_formula(call);
  const std::vector<Index> tokens(call.inputs[0].rows());
  for (const Expr& node : sort_topologically(formula)) {
    if (node != formula && !(node->has_key_axis() && node->is_rounded())) continue;
    run.compare_formula(node == formula ? call.name : to_text(node), {node, call.inputs[0].format()}, tokens,
                        "on " + describe_inputs(call));
  }
  if (!formula->is_linear_map()) return;

  // The first token once more, as decoding would compute it.
  const Matrix x = call.inputs[0].slice_rows({0, 1});
  for (const auto& backend : run.use_all_backends()) {
    if (const PackedGemv packed = backend->prepare_weight(x.format(), call.inputs[1])) {
      const Matrix expected = run.reference.linear(x.format(), x, call.inputs[1]);
      run.record(find_first_mismatch(call.name, expected, packed(x)), expected.size(), backend.get(),
                 "from packed weights");
    }
  }
}

// Operands of each pair of formats; fp32 ones sit beside the result's ties, where rounding twice fails.
void check_arithmetic(CheckRun& run, Format format) {
  constexpr Index kRows = 10;
  constexpr Index kCols = 67;
  Random random(run.seed, "arithmetic");
  const Rounding b{format};
  for (const Pattern pattern : {Pattern::normal, Pattern::ties, Pattern::extremes, Pattern::non_finite}) {
    for (const Format other : {Format::bf16, Format::fp16, Format::fp32}) {
      const Expr x = token_rows("x", generate_matrix(pattern, format, kRows, kCols, random));
      const Expr y = token_rows(
          "y",
          generate_matrix(pattern, other, kRows + 1, kCols, random).slice_rows({random.below(2), kRows + 1}));
      for (const Scalar op : {Scalar::add, Scalar::subtract, Scalar::multiply, Scalar::divide, Scalar::max}) {
        run.compare_formula(get_name(op), b(apply(op, {x, y})), kRows);
      }
      run.compare_formula("cast", b(y), kRows);
      run.compare_formula("square", b(square(-y)), kRows);
    }
  }
  if (!is_16_bit(format)) return;
  const Expr all = token_rows("x", enumerate_values(format));
  run.compare_formula("x * 1.7", b(all * constant(1.7)), 256);
  run.compare_formula("x + half a step + 2^-30", b(all + constant(get_ulp(format, 1) / 2 + 0x1p-30)), 256);
}

void check_reductions(CheckRun& run, Format format) {
  Random random(run.seed, "reductions");
  for (const Pattern pattern : kPatterns) {
    for (const Index group : {1, 22, 128}) {
      const Expr x = token_rows("x", generate_matrix(pattern, format, 10, 3 * group, random));
      run.compare_formula("sum", f(sum(split_heads(x, group))), 10);
      run.compare_formula("length", f(length(split_heads(x, group))), 10);
      run.compare_formula("max", reduce_max(split_heads(x, group)), 10);
    }
  }
  // The hypotenuse of 3k and 4k is a tie if 5k is odd and has one bit too many.
  const double k = 2 * std::floor(power_of_two(get_value_set(format).precision) / 10) + 3;
  run.compare_formula(
      "length", Rounding{format}(length(token_rows("x", Matrix::of(format, std::array{3 * k, 4 * k})))), 1);
}

void check_fp32_functions(CheckRun& run) {
  Random random(run.seed, "functions");
  // Small multiples of 2^-24 make the first terms of a series tie.
  const Matrix values = Matrix::generate(Format::fp32, 30, 257, [&](Index r, Index) {
    const double normal = random.normal();
    return r < 3 ? std::round(normal * 20) * 0x1p-24 : normal * power_of_two(static_cast<int>(r) - 20);
  });
  for (const Matrix& inputs : {values, generate_matrix(Pattern::extremes, Format::fp32, 30, 33, random),
                               generate_matrix(Pattern::non_finite, Format::fp32, 30, 3, random)}) {
    const Expr x = token_rows("x", inputs);
    for (const Scalar op : {Scalar::exp, Scalar::sigmoid, Scalar::silu, Scalar::gelu, Scalar::gelu_tanh,
                            Scalar::tanh, Scalar::cos, Scalar::sin}) {
      run.compare_formula(get_name(op), f(apply(op, {x})), 30);
    }
    run.compare_formula("pow", f(pow(constant(1.0 / 1024), x)), 30);
  }
}

void check_loss(CheckRun& run) {
  Random random(run.seed, "loss");
  const auto compare = [&](const Matrix& logits) {
    std::vector<Index> tokens(logits.rows());
    for (Index& token : tokens) token = logits.cols() == 2 ? 1 : random.below(logits.cols());
    run.compare_formula("loss", {loss(token_rows("logits", logits)), Format::fp32}, tokens);
  };
  for (const Pattern pattern : kPatterns) {
    for (const Index rows : {1, 2, 9})
      compare(generate_matrix(pattern, Format::fp32, rows, rows == 2 ? 1 : 601, random));
  }
  // A tie plus almost nothing, and almost nothing alone.
  for (const auto& [other, target] :
       {std::pair(0x1p24, -1.0), {0x1p24, -3.0}, {-60.0, 0.0}, {-0x1p100, 0.0}}) {
    compare(Matrix::of(Format::fp32, std::array{other, target, other, target}, 2));
  }
}

}  // namespace

void add_operator_checks(Checks& checks) {
  const auto add = [&](std::string_view name, std::string_view variant, std::function<void(CheckRun&)> run) {
    checks.push_back({format_text("operator/{}/{}", name, variant), std::move(run)});
  };
  for (const Format format : {Format::bf16, Format::fp16, Format::fp32}) {
    add("arithmetic", get_name(format), [=](CheckRun& run) { check_arithmetic(run, format); });
    add("reductions", get_name(format), [=](CheckRun& run) { check_reductions(run, format); });
    for (const OperatorSpec& spec : list_operators()) {
      if (spec.is_elementwise) {
        if (!is_16_bit(format)) continue;
        add(spec.name, format_text("{}/all-inputs", get_name(format)), [=, &spec](CheckRun& run) {
          compare_call(run, {std::string(spec.name), {enumerate_values(format)}});
        });
        continue;
      }
      for (const Pattern pattern : kPatterns) {
        add(spec.name, format_text("{}/{}", get_name(format), get_name(pattern)), [=, &spec](CheckRun& run) {
          for (const OperatorCall& call : make_hard_calls(spec.name, format, pattern, run.seed))
            compare_call(run, call);
        });
      }
    }
    if (!is_16_bit(format)) continue;
    add("linear", format_text("{}/to-fp32", get_name(format)), [=](CheckRun& run) {
      Random random(run.seed, "to-fp32");
      for (const Pattern pattern : kPatterns) {
        for (const Index rows : {2, 19})
          compare_call(run, make_hard_linear(pattern, format, Format::fp32, rows, 21, 1280, random));
      }
    });
    for (const Scalar op : {Scalar::gelu_tanh, Scalar::exp}) {
      add(get_name(op), format_text("{}/all-inputs", get_name(format)), [=](CheckRun& run) {
        // Only models use these two, and they round exp to fp32.
        run.compare_formula(get_name(op),
                            Rounding{op == Scalar::exp ? Format::fp32 : format}(
                                apply(op, {token_rows("x", enumerate_values(format))})),
                            256);
      });
    }
    add("cast", format_text("{}/all-inputs", get_name(format)), [=](CheckRun& run) {
      const Expr all = token_rows("x", enumerate_values(format));
      run.compare_formula("cast", Rounding{format == Format::bf16 ? Format::fp16 : Format::bf16}(all), 256);
      run.compare_formula("halving", Rounding{format}(all / constant(32)), 256);
    });
  }
  add("functions", "fp32", check_fp32_functions);
  add("loss", "fp32", check_loss);
}

}  // namespace ulpgate
