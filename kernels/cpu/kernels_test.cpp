#include <cfenv>

#include "conformance/cases.h"
#include "core/forward.h"
#include "core/operators/hard_calls.h"
#include "core/parallel.h"
#include "tools/testing/testing.h"
#include "ulpgate/backends.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ulpgate::testing {
namespace {

constexpr Rounding f{Format::fp32};
constexpr Rounding b{Format::bf16};

class OnEveryPath : public ::testing::TestWithParam<Path> {
 protected:
  // The bits are the reference's, and some result came through the tier.
  void expect_tier(Tier tier, const std::function<Matrix(const Operators&)>& compute) const {
    const Kernels kernels(GetParam());
    EXPECT_TRUE(has_same_bits(compute(Reference()), compute(kernels))) << "tier " << static_cast<int>(tier);
    EXPECT_GT(kernels.get_entry_count(tier), 0) << "tier " << static_cast<int>(tier);
  }
  void expect_tier(Tier tier, const OperatorCall& call) const {
    expect_tier(tier, [&](const Operators& operators) { return run_operator(operators, call); });
  }
  void expect_tier(Tier tier, const Expr& formula) const {
    expect_tier(tier, [&](const Operators& operators) { return evaluate_fixed(operators, formula); });
  }
  Matrix normal(Format format, Index rows, Index cols) {
    return generate_matrix(Pattern::normal, format, rows, cols, random_);
  }

  Random random_{11};
};

TEST_P(OnEveryPath, ElementwiseTiers) {
  const Expr all = literal("x", enumerate_values(Format::bf16));
  expect_tier(Tier::arithmetic_fp32, b(all * all));
  expect_tier(Tier::arithmetic_tie, b(all * constant(1.7)));
  expect_tier(Tier::function_table, b(b(silu(all)) * all));
  expect_tier(Tier::function_fp64, f(exp(literal("x", normal(Format::fp32, 3, 50)))));
  expect_tier(Tier::function_mpfr, f(sigmoid(constant(0x1p-23))));
}

TEST_P(OnEveryPath, LinearTiers) {
  for (const Index rows : {1, 40}) {  // dot products, and tiles
    const OperatorCall dense =
        make_hard_linear(Pattern::normal, Format::bf16, Format::fp32, rows, 3000 / rows, 1280, random_);
    expect_tier(Tier::linear_fp64, dense);
    expect_tier(Tier::linear_exact,
                make_hard_linear(Pattern::ties, Format::bf16, Format::bf16, rows, 30, 1280, random_));
    expect_tier(Tier::linear_exact,
                make_hard_linear(Pattern::ties, Format::fp16, Format::fp16, rows, 30, 1280, random_));
  }
}

TEST_P(OnEveryPath, LinearTiersOf16BitFormats) {
  for (const Format format : {Format::bf16, Format::fp16}) {
    if (format == Format::bf16 && GetParam() == Path::avx512_bf16) continue;
    expect_tier(Tier::linear_fp32, make_hard_linear(Pattern::normal, format, format, 3, 500, 300, random_));
    if (GetParam() == Path::portable) continue;
    // More than one block of each operand. The rows with no unit leave their own block to fp64.
    const OperatorCall call = make_hard_linear(Pattern::normal, format, format, 165, 141, 300, random_);
    call.inputs[0].slice_rows({7, 8}).fill_zero();
    call.inputs[1].set(70, 299, kInfinity);
    call.inputs[1].set(71, 0, kNaN);
    expect_tier(Tier::linear_integer, call);
  }
}

TEST_P(OnEveryPath, LinearTiersOfTheBf16Instruction) {
  if (GetParam() != Path::avx512_bf16) GTEST_SKIP() << "this path has no bf16 dot product";
  for (const Index rows : {1, 40}) {
    const OperatorCall dense =
        make_hard_linear(Pattern::normal, Format::bf16, Format::bf16, rows, 3000 / rows, 1280, random_);
    expect_tier(Tier::linear_fp32, dense);
    expect_tier(Tier::linear_compensated, dense);
  }
}

TEST(PackedWeights, AreUsedForDecodingWithinTheBudget) {
  if (Kernels().path() != Path::avx512_bf16) GTEST_SKIP() << "this CPU has no bf16 dot product";
  Random random(12);
  const auto generate = [&](Index rows) {
    return generate_matrix(Pattern::normal, Format::bf16, rows, 1280, random);
  };
  const Tensor stored = Tensor::from_matrix("weight", {1280, 1280}, generate(1280).clone());
  Model model{"test", Format::bf16, 1};
  model.add_stage(kNoLayer, "y", b(linear(token_rows("x", generate(10)), weight(stored))));
  for (const Index budget : {Index{0}, Index{1} << 30}) {
    const Kernels kernels;
    run_to_tensors(model, std::vector<Index>(10), kernels,
                   {.chunk = 1, .weights = std::make_shared<WeightCache>(budget)});
    EXPECT_EQ(kernels.get_entry_count(Tier::linear_packed) > 0, budget > 0);
  }
}

TEST(PackedWeights, KeepEveryBitPatternOfBf16) {
  const Kernels kernels;
  if (kernels.path() != Path::avx512_bf16) GTEST_SKIP() << "this CPU has no bf16 dot product";
  // Each value stands in a row of its own, alone and then as an outlier beside a larger one.
  const Matrix all = enumerate_values(Format::bf16).reshaped(1 << 16, 1);
  for (const double beside : {0.0, 1.0}) {
    const Matrix weight = Matrix::zeros(Format::bf16, all.rows(), 100);
    for (Index n = 0; n < all.rows(); ++n) {
      weight.set(n, 99, all.get(n, 0));
      weight.set(n, 7, beside);
    }
    const Matrix x = Matrix::generate(Format::bf16, 1, 100, [](Index, Index k) { return k == 99 ? 1 : 0; });
    EXPECT_TRUE(has_same_bits(Reference().linear(Format::bf16, x, weight),
                              kernels.prepare_weight(Format::bf16, weight)(x)));
  }
}

TEST_P(OnEveryPath, NormTiers) {
  expect_tier(Tier::norm_fp32, {"rms_norm", {normal(Format::bf16, 4, 1280)}});
  expect_tier(Tier::norm_fp64, {"layer_norm", {normal(Format::fp16, 4, 5120)}});
  const Matrix ones = make_row(Format::bf16, {1, 1, 1, 1});
  expect_tier(Tier::norm_exact,
              {"layer_norm",
               {make_row(Format::bf16, {3, -3, 3, -3}), ones, make_row(Format::bf16, {0x1p-8, 1, -1, 0})},
               {.epsilon = 0}});
  expect_tier(Tier::length_fp64, f(length(literal("x", normal(Format::bf16, 2, 128)))));
  expect_tier(Tier::length_exact,
              f(length(literal("x", make_row(Format::fp32, {3 * 3355445, 4 * 3355445})))));
}

TEST_P(OnEveryPath, SoftmaxAndLossTiers) {
  expect_tier(Tier::softmax_fp32, {"softmax", {normal(Format::bf16, 3, 100)}});
  expect_tier(Tier::softmax_fp64, {"softmax", {normal(Format::bf16, 30, 1025)}});
  expect_tier(Tier::softmax_mpfr, {"softmax", {make_row(Format::fp32, {0, 0x1p-23})}});
  const auto make_loss_function = [](const Matrix& logits) {
    return [logits](const Operators& operators) {
      Model model{"test", Format::bf16, 1};
      model.add_stage(kNoLayer, "loss", loss(token_rows("logits", logits)));
      return run_to_tensors(model, std::vector<Index>(logits.rows()), operators).at("loss").read();
    };
  };
  expect_tier(Tier::loss_fp64, make_loss_function(normal(Format::fp32, 5, 300)));
  expect_tier(Tier::loss_mpfr,
              make_loss_function(Matrix::of(Format::fp32, std::array{0.0, -60.0, 0.0, 0.0}, 2)));
}

TEST_P(OnEveryPath, RecurrenceTiers) {
  const Matrix ones = make_row(Format::fp16, {1, 1});
  const OperatorCall tied{
      "wkv6", {make_row(Format::fp16, {1, 0x1p-24}), ones, ones, make_row(Format::fp32, {1, 1}), ones}};
  expect_tier(Tier::wkv_fp64, tied);
  expect_tier(Tier::wkv_exact, tied);
}

TEST_P(OnEveryPath, LargeShapesCrossEveryBlock) {
  const Kernels kernels(GetParam());
  for (const Format format : {Format::bf16, Format::fp16}) {
    const OperatorCall call{"linear", {normal(format, 530, 300), normal(format, 205, 300)}};
    const Matrix expected = run_operator(Reference(), call);
    for (const int threads : {1, 2, 7}) {
      set_thread_count(threads);
      EXPECT_TRUE(has_same_bits(expected, run_operator(kernels, call))) << threads << " threads";
    }
  }
  set_thread_count(0);
  const OperatorCall deep{"linear", {normal(Format::bf16, 9, 70000), normal(Format::bf16, 3, 70000)}};
  EXPECT_TRUE(has_same_bits(run_operator(Reference(), deep), run_operator(kernels, deep)));
}

TEST(Decoding, SharesAttentionBetweenAnyThreadCount) {
  Random random(13);
  const auto generate = [&](Index rows, Index cols) {
    return generate_matrix(Pattern::normal, Format::bf16, rows, cols, random);
  };
  const OperatorCall call{
      "attention", {generate(1, 30), generate(400, 15), generate(400, 15)}, {.head_size = 5, .window = 300}};
  const Matrix expected = run_operator(Reference(), call);
  for (const int thread_count : {2, 3, 7}) {
    set_thread_count(thread_count);
    EXPECT_TRUE(has_same_bits(expected, run_operator(Kernels(), call))) << thread_count << " threads";
  }
  set_thread_count(0);
}

// As an application that has set these for its own work would leave them. A new thread pool inherits
// them.
void set_float_environment(bool is_nondefault) {
  std::fesetround(is_nondefault ? FE_UPWARD : FE_TONEAREST);
#if defined(__x86_64__)
  constexpr unsigned kFlushAndTreatAsZero = 0x8040;
  _mm_setcsr(is_nondefault ? _mm_getcsr() | kFlushAndTreatAsZero : _mm_getcsr() & ~kFlushAndTreatAsZero);
#endif
  set_thread_count(is_nondefault ? get_thread_count() + 1 : 0);
}

TEST_P(OnEveryPath, IgnoresTheCallersFloatEnvironment) {
  std::vector<std::pair<OperatorCall, Matrix>> cases;
  for (const OperatorSpec& spec : list_operators()) {
    const std::string name(spec.name);
    for (const Pattern pattern : {Pattern::normal, Pattern::extremes}) {
      const OperatorCall call = make_hard_calls(name, Format::bf16, pattern, 3)[2];
      cases.emplace_back(call, run_operator(Reference(), call));
    }
  }
  set_float_environment(true);
  const Case test_case = make_builtin_case(list_builtin_cases().front());
  const Kernels kernels(GetParam());
  const Tensors trace = run_to_tensors(test_case.load_model(), test_case.tokens, kernels);
  std::vector<Matrix> results;
  results.reserve(cases.size());
  for (const auto& [call, expected] : cases) results.push_back(run_operator(kernels, call));
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  set_float_environment(false);

  EXPECT_TRUE(has_same_stages(
      run_to_tensors(make_builtin_case(test_case.name).load_model(), test_case.tokens, Reference()), trace));
  for (std::size_t i = 0; i < cases.size(); ++i)
    EXPECT_TRUE(has_same_bits(cases[i].second, results[i])) << cases[i].first.name;
}

INSTANTIATE_TEST_SUITE_P(Kernels, OnEveryPath, ::testing::ValuesIn(list_available_paths()),
                         [](const auto& path) {
                           std::string name(get_name(path.param));
                           std::replace(name.begin(), name.end(), '-', '_');
                           return name;
                         });

}  // namespace
}  // namespace ulpgate::testing
