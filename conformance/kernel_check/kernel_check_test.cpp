#include "core/operators/patterns.h"
#include "core/operators/table.h"
#include "tools/testing/testing.h"
#include "ulpgate/gtest.h"

namespace ulpgate::testing {
namespace {

OperatorCall make_linear_example(bool has_bias) {
  Random random(1);
  OperatorCall call{"linear", {}};
  for (const auto& [rows, cols] : {std::pair(4, 40), {12, 40}, {1, 12}})
    call.inputs.push_back(generate_matrix(Pattern::normal, Format::bf16, rows, cols, random));
  call.inputs.resize(has_bias ? 3 : 2);
  return call;
}

Matrix run_exactly(const OperatorCall& call) { return run_operator(Kernels(), call); }

TEST(CheckKernel, TriesTheExamplesOptionalInputs) {
  const TemporaryDirectory directory;
  const auto ignore_bias = [](const OperatorCall& call) {
    return run_exactly({"linear", {call.inputs[0], call.inputs[1]}});
  };
  EXPECT_THAT(check_kernel(make_linear_example(false), ignore_bias).untried,
              ::testing::ElementsAre("a bias"));
  EXPECT_TRUE(kernel_conforms(make_linear_example(true), run_exactly));
  const KernelReport report = check_kernel(make_linear_example(true), ignore_bias,
                                           {.failure_directory = (directory / "failures").string()});
  EXPECT_EQ(report.worst().verdict.cause, "bias-missing");
}

TEST(CheckKernel, FindsAnIgnoredRowStrideAndReplaysIt) {
  const TemporaryDirectory directory;
  const auto ignore_stride = [](OperatorCall call) {
    const Matrix x = call.inputs[0];
    call.inputs[0] = Matrix::view(x.format(), x.rows(), x.cols(), x.at(0));
    return run_exactly(call);
  };
  EXPECT_TRUE(kernel_conforms(make_linear_example(false), ignore_stride, {.is_contiguous = true}));
  const KernelReport report = check_kernel(make_linear_example(false), ignore_stride,
                                           {.failure_directory = (directory / "failures").string()});
  EXPECT_EQ(report.worst().verdict.cause, "memory-layout");
  EXPECT_THAT(report.smallest_inputs, HasSubstr("[2, 40]"));
  EXPECT_EQ(replay_kernel(report.saved_inputs, ignore_stride).verdict, Verdict::wrong);
  EXPECT_EQ(replay_kernel(report.saved_inputs, run_exactly).verdict, Verdict::exact);
}

TEST(CheckKernel, MaskedAttentionAndAnInitialStateHaveTheReferencesBits) {
  Random random(2);
  const auto generate = [&](Format format, Index rows, Index cols) {
    return generate_matrix(Pattern::normal, format, rows, cols, random);
  };
  for (const Format format : {Format::bf16, Format::fp16}) {
    const Matrix mask =
        Matrix::generate(Format::boolean, 5, 74, [&](Index, Index) { return random.below(3) > 0 ? 1 : 0; });
    const Matrix x = generate(format, 5, 32);
    for (const OperatorCall& call :
         std::vector<OperatorCall>{{"attention",
                                    {x, generate(format, 37, 16), generate(format, 37, 6), mask},
                                    {.head_size = 8, .softcap = 2}},
                                   {"attention",
                                    {x, generate(format, 3, 16), generate(format, 3, 16)},
                                    {.head_size = 8, .causal = false}},
                                   {"wkv6",
                                    {x, x, x, generate(Format::fp32, 5, 32), generate(format, 1, 32),
                                     generate(Format::fp32, 1, 256)},
                                    {.head_size = 8}}}) {
      EXPECT_EQ(judge_call(call, run_operator(Reference(), call)).verdict, Verdict::exact) << call.name;
    }
  }
}

}  // namespace
}  // namespace ulpgate::testing
