// The evaluator, the forward pass and the ideal interpreter, on real families.

#include "core/forward.h"

#include "conformance/comparison.h"
#include "conformance/interpreters/ideal.h"
#include "core/graph.h"
#include "tools/testing/testing.h"
#include "ulpgate/backends.h"

namespace ulpgate::testing {
namespace {

TEST(Evaluator, ComputesAnyRowsOfAnyStage) {
  const Kernels kernels;
  for (const char* name : {"limite-a", "rwkv6-a"}) {
    const Fixture fixture(name);
    const Tensors trace = fixture.read_trace("contract");
    const Index tokens = std::ssize(fixture.tokens);
    TraceSource source(trace, tokens);
    Evaluator evaluator(kernels, source, fixture.tokens);
    for (const Stage& stage : fixture.model.stages) {
      if (stage.formula->is_summary()) continue;
      for (const Range rows : {Range{13, 17}, Range{0, 2}}) {
        const Matrix value =
            to_traced_layout({&stage, rows, evaluator.evaluate(stage.formula, rows)}, tokens);
        ASSERT_TRUE(has_same_bits(trace.at(stage.name).read().slice_rows(rows), value)) << stage.name;
      }
    }
  }
}

TEST(Evaluator, ComputesSelectedColumnsOfAFoldedLinearMap) {
  const Fixture fixture("limite-a");
  const Tensors trace = fixture.read_trace("contract");
  TraceSource source(trace, 24);
  const std::vector<Index> cols = {3, 127, 128, 129, 255};
  const Matrix full = trace.at("layers.1.attn.qkv").read();
  const Matrix selected =
      Evaluator(Kernels(), source, fixture.tokens)
          .evaluate(select_columns(fixture.model.get_stage("layers.1.attn.qkv").formula, cols), {0, 24});
  EXPECT_TRUE(has_same_bits(
      Matrix::generate(Format::bf16, 24, 5, [&](Index r, Index c) { return full.get(r, cols[c]); }),
      selected));
}

TEST(Forward, GivesTheSameBitsFarPastTheWindow) {
  const Model model = make_builtin_case("limite-odd").load_model();
  const std::vector<Index> tokens = make_seeded_prompt(model, 700, 1);
  const Kernels kernels;
  const Tensors full = run_to_tensors(model, tokens, kernels, {.selected = is_logits, .chunk = 700});
  for (const Index chunk : {0, 1, 3, 65})
    EXPECT_TRUE(has_same_stages(
        full, run_to_tensors(model, tokens, kernels, {.selected = is_logits, .chunk = chunk})))
        << chunk;
}

std::map<std::string, Matrix> run_ideal(const Model& model, const std::vector<Index>& tokens, Index bits) {
  const Ideal ideal(bits);
  std::map<std::string, Matrix> stages;
  for (Forward pass(model, tokens, ideal.operators()); const auto rows = pass.next();)
    stages[rows->stage->name] = Ideal::to_readable(rows->value);
  return stages;
}

double get_max_error(const Matrix& a, const Matrix& b) {
  Distance distance;
  distance.add(a, b);
  return distance.count == a.size() ? distance.largest : kInfinity;
}

TEST(Ideal, IsTheSameInFp64AndInMultiprecision) {
  for (const char* name : {"limite-b", "rwkv6-exports"}) {
    Fixture fixture(name);
    fixture.tokens.resize(8);
    const auto precise = run_ideal(fixture.model, fixture.tokens, 200);
    for (const auto& [stage, value] : run_ideal(fixture.model, fixture.tokens, 0)) {
      EXPECT_LE(get_max_error(precise.at(stage), value), 1e-11 * get_max_magnitude(value)) << stage;
    }
  }
}

TEST(Ideal, UsesTheRequestedPrecision) {
  constexpr Rounding f{Format::fp32};
  const Expr tiny = f(f(constant(1) + constant(0x1p-100)) - constant(1));
  EXPECT_EQ(Ideal::to_readable(evaluate_fixed(Ideal(128).operators(), tiny)).get(0, 0), 0x1p-100);
  EXPECT_EQ(Ideal::to_readable(evaluate_fixed(Ideal(64).operators(), tiny)).get(0, 0), 0);
}

void expect_pytorch_fp64(const Fixture& fixture, const Model& model, double tolerance) {
  const auto ideal = run_ideal(model, fixture.tokens, 0);
  for (const auto& [name, tensor] : fixture.read_trace("pytorch-fp64")) {
    EXPECT_TRUE(name == "input_ids" || get_max_error(ideal.at(name), tensor.read()) <= tolerance)
        << name << ": " << get_max_error(ideal.at(name), tensor.read());
  }
}

// That run had the contract's RoPE tables, fp64's epsilon and an unrounded scale; its XSA and head were fp32.
TEST(Ideal, MatchesPytorchInFp64ForLimite) {
  const Fixture fixture("limite-a");
  const Tensors contract = fixture.read_trace("contract");
  Model model = fixture.model;
  for (Stage& stage : model.stages) {
    stage.formula = rewrite(stage.formula, [](const Expr& node) {
      return node->is<op::Norm>() ? node.with_kind(op::Norm{0x1p-52, false}) : Expr();
    });
    if (stage.role == "attn.scores")
      stage.formula = stage.formula.with_arg(1, literal("s", Matrix::scalar(Format::fp64, 0.1), {}));
    if (stage.role == "rope.cos" || stage.role == "rope.sin")
      stage.formula = token_rows(stage.name, contract.at(stage.name).read());
  }
  expect_pytorch_fp64(fixture, model, 1e-5);
}

// That run had the weights as the fp16 run holds them, after division.
TEST(Ideal, MatchesPytorchInFp64ForRwkv6) {
  const Fixture fixture("rwkv6-a");
  Model model = fixture.model;
  for (Stage& stage : model.stages) {
    stage.formula = rewrite(stage.formula, [](const Expr& node) {
      return node->is_weight ? literal("w", evaluate_fixed(Reference(), node), node->shape) : Expr();
    });
  }
  expect_pytorch_fp64(fixture, model, 1e-10);
}

}  // namespace
}  // namespace ulpgate::testing
