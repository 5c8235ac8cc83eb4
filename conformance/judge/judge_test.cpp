
#include "conformance/faults/fault.h"
#include "conformance/interpreters/ideal.h"
#include "core/operators/hard_calls.h"
#include "tools/testing/testing.h"
#include "ulpgate/gtest.h"

namespace ulpgate::testing {
namespace {

constexpr std::array<Arithmetic, 6> kConformingSums = {{{Summation::blocked},
                                                        {Summation::sequential},
                                                        {Summation::pairwise},
                                                        {Summation::split_k},
                                                        on_tensor_cores(kA100Accumulator),
                                                        on_tensor_cores(kH100Accumulator)}};

TEST(NoFalseAlarm, OnConformingSumsAtRealWidths) {
  for (std::uint64_t seed = 100; seed < 108; ++seed) {
    Random random(seed);
    const Format format = seed % 2 == 0 ? Format::bf16 : Format::fp16;
    for (const Index depth : {64, 1280, 5120, 17920}) {
      for (const Pattern pattern : {Pattern::normal, Pattern::positive, Pattern::outliers}) {
        const OperatorCall call =
            make_hard_linear(pattern, format, seed % 4 == 3 ? Format::fp32 : format, 8, 48, depth, random);
        for (const Arithmetic& sum : kConformingSums) {
          ASSERT_TRUE(conforms("linear", run_operator(*emulate_in_fp32(sum), call), call.inputs, call.options,
                               Verdict::conforming))
              << "seed " << seed << ", K " << depth << ", " << get_name(pattern) << ", sum "
              << &sum - kConformingSums.data();
        }
      }
    }
  }
}

TEST(NoFalseAlarm, OnHardInputs) {
  for (const Format format : {Format::bf16, Format::fp16}) {
    for (const OperatorSpec& spec : list_operators()) {
      const std::string name(spec.name);
      for (const Arithmetic& sum : {Arithmetic{Summation::sequential}, on_tensor_cores(kA100Accumulator)}) {
        if (sum.summation == Summation::tensor_core && name != "linear" && name != "attention") continue;
        const auto conforming = emulate_in_fp32(sum);
        EXPECT_TRUE(kernel_conforms(name,
                                    [&](const OperatorCall& call) { return run_operator(*conforming, call); },
                                    format, {.groups = 2}));
      }
    }
  }
}

// An accurate fp32 sum lands on the tie that an `absorbed` result barely misses, as a 16-bit accumulator
// does.
TEST(NoFalseAlarm, OnSumsInSimdLanes) {
  for (const Index lane_count : {4, 8, 32}) {
    const auto multiply = [&](const OperatorCall& call) {
      const Matrix &x = call.inputs[0], &weight = call.inputs[1];
      return Kernels().cast(Format::bf16,
                            Matrix::generate(Format::fp32, x.rows(), weight.rows(), [&](Index t, Index n) {
                              std::vector<float> lanes(lane_count);
                              for (Index k = 0; k < x.cols(); ++k)
                                lanes[k % lane_count] += static_cast<float>(x.get(t, k) * weight.get(n, k));
                              for (Index half = lane_count / 2; half > 0; half /= 2) {
                                for (Index i = 0; i < half; ++i) lanes[i] += lanes[i + half];
                              }
                              return lanes[0];
                            }));
    };
    EXPECT_TRUE(kernel_conforms("linear", multiply, Format::bf16)) << lane_count;
  }
}

TEST(NoFalseAlarm, OnEqualTermsThatRoundAlike) {
  Random random(3);
  const auto sequential = emulate_in_fp32({Summation::sequential});
  for (const auto& [name, pattern] :
       {std::pair("softmax", Pattern::sparse), {"rms_norm", Pattern::cancellation}}) {
    const Matrix x = generate_matrix(pattern, Format::fp16, 8, 16390, random);
    EXPECT_TRUE(conforms(name, run_operator(*sequential, {name, {x}}), {x}, {}, Verdict::conforming));
  }
}

TEST(NoMiss, OneKeyShortUnderFusedAttentionAtTheRealWindow) {
  Random random(5);
  const auto elements = [&](Index heads) {
    return generate_matrix(Pattern::normal, Format::bf16, 1030, heads * 128, random);
  };
  const OperatorCall call{"attention",
                          {elements(10), elements(2), elements(2)},
                          {.head_size = 128, .scale = 0.1, .window = 1024}};
  const auto fused = [&](Index window) {
    OperatorCall variant = call;
    variant.options.window = window;
    return Kernels().cast(Format::bf16, run_operator(Ideal().operators(), variant));
  };
  EXPECT_EQ(judge_call(call, fused(1024)).verdict, Verdict::wider);
  EXPECT_EQ(judge_call(call, fused(1023)).cause, "window-one-short");
  EXPECT_EQ(judge_call(call, fused(1025)).cause, "window-one-long");
}

TEST(NoMiss, WithinTheWideBoundsOfALongSum) {
  Random random(7);
  const OperatorCall call =
      make_hard_linear(Pattern::normal, Format::fp16, Format::fp16, 8, 48, 17928, random);
  for (const std::string_view name : {"truncation", "16-bit-split-k"}) {
    EXPECT_EQ(judge_call(call, run_operator(*emulate_in_fp32(get_fault("", name).arithmetic), call)).cause,
              name);
  }
}

TEST(NoMiss, DistinguishesAMissingBiasFromAMissingTerm) {
  Random random(8);
  const auto generate = [&](Index rows, Index cols) {
    return generate_matrix(Pattern::normal, Format::bf16, rows, cols, random);
  };
  const Matrix x = generate(8, 64), weight = generate(48, 64), bias = generate(1, 48);
  const auto find_cause = [&](const std::vector<Matrix>& used_inputs) {
    return judge_call({"linear", {x, weight, bias}},
                      run_operator(*emulate_in_fp32(), {"linear", used_inputs}))
        .cause;
  };
  EXPECT_EQ(find_cause({x, weight}), "bias-missing");
  EXPECT_EQ(find_cause({x.slice_cols({0, 63}), weight.slice_cols({0, 63}), bias}), "dropped-last-term");
}

TEST(NoMiss, HardInputsExposeTiesAway) {
  const auto away = emulate_in_fp32({.narrowing = Narrowing::ties_away});
  const KernelReport report = check_kernel(
      "linear", [&](const OperatorCall& call) { return run_operator(*away, call); }, Format::bf16);
  EXPECT_EQ(report.worst().verdict.cause, "ties-away");
}

TEST(Judge, FitsParametersOrReportsUnknownCause) {
  Random random(6);
  const Kernels kernels;
  const Matrix x = kernels.apply(Scalar::multiply, Format::bf16,
                                 generate_matrix(Pattern::normal, Format::bf16, 8, 256, random),
                                 Matrix::scalar(Format::fp32, 0.03125));
  const OperatorCall norm{"rms_norm", {x}, {.epsilon = 1e-6}};
  const Matrix expected = run_operator(kernels, norm);
  const auto times = [&](double factor) {
    return kernels.apply(Scalar::multiply, Format::bf16, expected, Matrix::scalar(Format::fp32, factor));
  };
  EXPECT_THAT(judge_call(norm, run_operator(kernels, {"rms_norm", {x}, {.epsilon = 1e-5}})).detail,
              HasSubstr("epsilon is near 1e-05"));
  EXPECT_THAT(judge_call(norm, times(0.125)).detail, HasSubstr("2^-3 times"));
  EXPECT_THAT(judge_call(norm, times(1.75)).detail, HasSubstr("1.75 times"));

  const Matrix one_off = expected.clone();
  one_off.set(3, 77, expected.get(3, 77) + get_ulp(Format::bf16, expected.get(3, 77)));
  const StageVerdict verdict = judge_call(norm, one_off);
  EXPECT_EQ(std::pair(verdict.verdict, verdict.cause), std::pair(Verdict::wrong, std::string()));
  EXPECT_EQ(verdict.evidence.value_or(ElementDiagnostic{}).index, (Shape{3, 77}));
  one_off.set(3, 77, kNaN);
  EXPECT_EQ(judge_call(norm, one_off).verdict, Verdict::wrong);
}

}  // namespace
}  // namespace ulpgate::testing
