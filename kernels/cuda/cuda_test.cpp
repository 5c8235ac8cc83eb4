// These run on a GPU, or on the emulator that ctest puts in the library path. The gate has the other hard
// inputs.

#include <ranges>

#include "core/forward.h"
#include "core/layout.h"
#include "core/operators/hard_calls.h"
#include "core/parallel.h"
#include "kernels/cuda/compiler.h"
#include "kernels/cuda/stream.h"
#include "tools/testing/testing.h"
#include "ulpgate/backends.h"

namespace ulpgate::testing {
namespace {

class OnCuda : public ::testing::Test {
 protected:
  void SetUp() override {
    try {
      cuda::abi::get_driver();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    cuda_ = std::make_unique<Cuda>();
  }

  // Returns how many results the CPU computed.
  Index expect_same_bits(const std::function<Matrix(const Operators&)>& compute,
                         const Operators& expected = Reference()) {
    const Index before = cuda_->get_cpu_result_count();
    EXPECT_TRUE(has_same_bits(compute(expected), compute(*cuda_)));
    return cuda_->get_cpu_result_count() - before;
  }
  Index expect_same_bits(const OperatorCall& call, const Operators& expected = Reference()) {
    SCOPED_TRACE(call.name + " on " + describe_inputs(call));
    return expect_same_bits([&](const Operators& operators) { return run_operator(operators, call); },
                            expected);
  }
  Index expect_same_bits(const Expr& formula) {
    return expect_same_bits([&](const Operators& operators) { return evaluate_fixed(operators, formula); });
  }
  Matrix generate(Format format, Index rows, Index cols, Pattern pattern = Pattern::normal) {
    return generate_matrix(pattern, format, rows, cols, random_);
  }

  std::unique_ptr<Cuda> cuda_;
  Random random_{19};
};

TEST_F(OnCuda, CompilesEveryKernel) {
  if (cuda::compile_kernel("CopyListed", 90).empty()) GTEST_SKIP() << "the emulator compiles nothing";
#define ULPGATE_LIST_NAME(Kernel) #Kernel,
  const std::array names = {ULPGATE_CUDA_KERNELS(ULPGATE_LIST_NAME)};
  parallel_for_each(names.size(), 1, [&](Index i) {
    EXPECT_THAT(cuda::compile_kernel(names[i], 90),
                AllOf(::testing::StartsWith("\177ELF"), HasSubstr(names[i])));
  });
}

TEST_F(OnCuda, MovesElementsAsTheHostDoes) {
  using Move = std::function<Matrix(const Matrix&)>;
  const std::vector<Move> moves = {
      transpose_matrix,
      [](const Matrix& x) { return x.reshaped(3, 40); },
      [](const Matrix& x) { return repeat_blocks(x, 4, 3); },
      [](const Matrix& x) { return swap_column_pairs(x, 6); },
      [](const Matrix& x) { return remap_key_range(x, {2, 10}, {0, 7}); },
      [](const Matrix& x) { return concat_cols(std::array{x, x.to_host(), x.slice_cols({1, 2})}); },
      [](const Matrix& x) { return stack_rows(std::array{x.to_host(), x}); },
      [](const Matrix& x) {
        return TensorView::from_matrix(x, {5, 1, 4, 6})
            .permute(Shape{2, 1, 3, 0})
            .broadcast_to({2, 4, 3, 6, 5})
            .to_matrix(8);
      }};
  for (const Format format : {Format::bf16, Format::fp32}) {
    const Matrix x = generate(format, 5, 30).clone();
    for (const auto& [index, move] : std::views::enumerate(moves))
      EXPECT_TRUE(has_same_bits(move(x.slice_cols({3, 27})),
                                move(x.to(cuda_->get_device()).slice_cols({3, 27})).to_host()))
          << index;
  }
}

TEST_F(OnCuda, AResultIsWhereItsInputsAre) {
  const Matrix x = generate(Format::bf16, 2, 8);
  const Matrix on_device = x.to(cuda_->get_device());
  EXPECT_EQ(cuda_->linear(Format::bf16, x, x).device(), nullptr);
  EXPECT_EQ(cuda_->linear(Format::bf16, x, on_device).device(), cuda_->get_device());
  EXPECT_EQ(run_operator(*cuda_, {"silu", {on_device}}).device(), cuda_->get_device());
  EXPECT_TRUE(has_same_bits(run_operator(Kernels(), {"silu", {x}}),
                            run_operator(Kernels(), {"silu", {on_device}}).to_host()));
}

// With the unit 1, the first columns have all of one kind of error in one direction, where Cauchy-Schwarz is
// nearly tight. The rows of the weight move the center across a tie in steps of under 2% of that error.
TEST_F(OnCuda, DigitBoundHoldsForSameSignErrors) {
  for (const auto& [left, right, count] : {std::tuple(127.0, 127.0, 1024), {0x1.fp-2, 0x1p22, 24}}) {
    const auto make_rows = [&](Index row_count, const auto& get_tail, double value) {
      return Matrix::generate(Format::bf16, row_count, count + 3, [&](Index row, Index k) {
        return k < count ? value : get_tail(row)[k - count];
      });
    };
    const Matrix x = make_rows(12, [](Index) { return std::array{0x1p22, 0.0, 1024.0}; }, left);
    const Matrix weight = make_rows(
        256, [](Index row) { return std::array{0x1p12, 0x1p22, 256 * static_cast<double>(row)}; }, right);
    expect_same_bits({"linear", {x, weight}});
    expect_same_bits({"linear", {weight, x}});
  }
}

// Each lane starts at 1, and absorbs terms of almost half its ULP. Together they lift the sum over a tie.
TEST_F(OnCuda, DotBoundHoldsForAbsorbedTerms) {
  const Matrix x = Matrix::generate(Format::fp32, 1, Index{1024} * cuda::kMaxBlockSize,
                                    [](Index, Index k) { return k < cuda::kMaxBlockSize ? 1 : 0x1.fp-54; });
  x.set(0, 0, 1 + 0x1p-16);
  x.set(0, cuda::kMaxBlockSize, -0x1.dp-36);
  expect_same_bits(to_fp32(sum(literal("x", x))));
}

// The second probability is 256·2^-53 above a tie, until the terms that its lane absorbs are counted.
TEST_F(OnCuda, SoftmaxBoundHoldsForAbsorbedTerms) {
  const Matrix x = Matrix::generate(Format::fp32, 1, Index{1000} * cuda::kMaxBlockSize, [](Index, Index k) {
    return k == 0 ? 0 : k == 1 ? 0x1p-23 + 0x1p-44 : k % cuda::kMaxBlockSize == 1 ? -36.75 : -kInfinity;
  });
  expect_same_bits({"softmax", {x}});
}

TEST_F(OnCuda, DigitsDoNotOverflow) {
  // The largest digits at the largest depth, and the rows whose high digit is nearest to a carry.
  for (const auto& [depth, value] : {std::pair(cuda::kMaxDigitDepth, -0x7e8080.0p0),
                                     {Index{16}, 0x7fffff.0p0},
                                     {Index{16}, 0x7f01fb.0p0},
                                     {Index{16}, 0x7f8000.0p0}}) {
    const Matrix x = Matrix::generate(Format::fp32, 12, depth, [&](Index, Index) { return value; });
    expect_same_bits({"linear", {x, x}, {.format = Format::bf16}}, Kernels());
  }
}

TEST_F(OnCuda, ExactSumsSpanEveryExponent) {
  for (const Format format : {Format::bf16, Format::fp32}) {
    for (const double scale : {0x1p-149, 0x1p-100, 0x1p-75, 0x1p-31, 1.0, 0x1p60}) {
      // The extreme products cancel, and leave a tie plus or minus the smallest product.
      const double big = get_max_finite(Format::fp32);
      const double tie = power_of_two(-get_value_set(format).precision);
      const Matrix x = make_row(Format::fp32, {big, big, scale, scale, 0x1p-149});
      const Matrix weight = Matrix::generate(Format::fp32, 6, 5, [&](Index row, Index k) {
        return std::array{big, -big, 1.0, tie, static_cast<double>(row % 3 - 1) * 0x1p-149}[k] *
               (row < 3 ? 1 : -1);
      });
      expect_same_bits({"linear", {x, weight}, {.format = format}});
    }
  }
}

TEST_F(OnCuda, EveryTeamSizeGivesTheSameBits) {
  const Kernels cpu;
  for (const Index length : {3, 9, 17, 40, 65, 130, 260, 520, 1030, 2050, 4104, 8200}) {
    for (const Pattern pattern : {Pattern::normal, Pattern::ties, Pattern::non_finite}) {
      expect_same_bits(make_hard_linear(pattern, Format::bf16, Format::bf16, 2, 3, length, random_), cpu);
      const Matrix x = generate(Format::fp16, 2, length, pattern);
      // The CPU would also repair a wrong sum, if that made a result undecided.
      for (const char* name : {"layer_norm", "softmax"})
        EXPECT_TRUE(expect_same_bits({name, {x}}, cpu) == 0 || pattern == Pattern::ties) << name << length;
    }
    const Matrix keys = generate(Format::bf16, length, 8);
    expect_same_bits({"attention", {generate(Format::bf16, 1, 8), keys, keys}}, cpu);
    const Expr mean = loss(token_rows("logits", generate(Format::fp32, 3, length)));
    expect_same_bits(
        [&](const Operators& operators) {
          return Evaluator(operators, std::vector<Index>{0, 2, 1}).evaluate(mean, {0, 3});
        },
        cpu);
  }
}

TEST_F(OnCuda, CountsTheResultsThatTheCpuDecides) {
  constexpr Rounding f = to_fp32;
  EXPECT_EQ(expect_same_bits({"softmax", {generate(Format::bf16, 3, 50)}}), 0);
  EXPECT_EQ(expect_same_bits({"softmax", {Matrix::of(Format::fp32, std::array{0.0, 1.0, 0.0, 0x1p-23}, 2)}}),
            1);
  const Matrix gain = make_row(Format::bf16, {2, 3, 1, 1});
  EXPECT_EQ(
      expect_same_bits({"group_norm",
                        {Matrix::of(Format::bf16, std::array{1.0, 2.0, 3.0, -3.0, 5.0, 1.0, 2.0, 7.0}, 2),
                         gain, make_row(Format::bf16, {0, 0, 0x1p-8, 5})},
                        {.epsilon = 0, .groups = 2}}),
      1);
  EXPECT_EQ(expect_same_bits(f(length(literal(
                "x", Matrix::of(Format::fp32, std::array{1.0, 1.0, 3.0 * 3355445, 4.0 * 3355445}, 2))))),
            1);
  // More than the usual list holds, among decided ones, and with an input that repeats.
  const Matrix x =
      Matrix::generate(Format::fp32, 30, 100, [](Index, Index k) { return k % 2 == 0 ? 0x1p-23 : 0.3F; });
  EXPECT_EQ(
      expect_same_bits(f(f(sigmoid(literal("x", x))) * literal("scale", generate(Format::fp32, 1, 100)))),
      1500);
}

TEST_F(OnCuda, SplitsAFormulaThatIsTooLongForOneLaunch) {
  Expr total = literal("x", generate(Format::bf16, 3, 8));
  for (int i = 0; i < 10; ++i)
    total = to_fp32(to_fp32(tanh(total)) + literal("term", generate(Format::bf16, i % 2 == 0 ? 1 : 3, 8)));
  expect_same_bits(total);
}

TEST_F(OnCuda, KeepsWeightsAndStagesOnTheDevice) {
  for (const std::string& name : list_builtin_cases()) {
    if (!name.ends_with("-small")) continue;
    const Case test_case = make_builtin_case(name);
    const Model model = test_case.load_model();
    for (Forward pass(model, std::span(test_case.tokens).first(2), *cuda_,
                      {.chunk = 1, .yields_device_values = true});
         const auto rows = pass.next();)
      EXPECT_EQ(rows->value.device(), rows->value.size() > 1 ? cuda_->get_device() : nullptr)
          << rows->stage->name;
  }
}

TEST_F(OnCuda, ServesSeveralThreads) {
  const OperatorCall call{"layer_norm", {generate(Format::bf16, 4, 64, Pattern::ties)}};
  const Matrix expected = run_operator(Reference(), call);
  parallel_for_each(32, 1, [&](Index) { EXPECT_TRUE(has_same_bits(expected, run_operator(*cuda_, call))); });
}

TEST_F(OnCuda, ReportsAMissingGpuAndFullMemory) {
  EXPECT_THAT(get_error_message([] { Cuda(1000); }),
              HasSubstr("opening GPU 1000 failed: invalid device ordinal"));
  EXPECT_THAT(get_error_message([&] { Matrix(Format::fp32, 1 << 20, 1 << 17, cuda_->get_device()); }),
              HasSubstr("is out of memory: 549,755,813,888 bytes are needed"));
  expect_same_bits({"silu", {generate(Format::bf16, 2, 8)}});
}

}  // namespace
}  // namespace ulpgate::testing
