#include <cmath>
#include <numbers>

#include "core/operators/hard_calls.h"
#include "kernels/rounding.h"
#include "reference/exact_dot.h"
#include "reference/scalar.h"
#include "tools/testing/testing.h"
#include "ulpgate/backends.h"

namespace ulpgate::testing {
namespace {

using reference::evaluate;

TEST(Reference, RoundsTiesSubnormalsAndOverflow) {
  for (const auto& [x, rounded] : {std::pair(1 + 0x1p-11, 1.0),
                                   {1 + 0x3p-11, 1 + 0x1p-9},
                                   {1 + 0x1p-11 + 0x1p-50, 1 + 0x1p-10},
                                   {65519.99, 65504},
                                   {65520, kInfinity},
                                   {0x1p-25, 0},
                                   {-0x1p-25, -0.0},
                                   {0x3p-25, 0x1p-23},
                                   {0x1.0001p-25, 0x1p-24},
                                   {-1e-300, -0.0}}) {
    EXPECT_TRUE(is_same_value(evaluate(Scalar::cast, Format::fp16, x), rounded)) << x;
  }
}

TEST(Reference, DecidesSpecialValues) {
  EXPECT_TRUE(std::isnan(evaluate(Scalar::silu, Format::bf16, -kInfinity)));
  EXPECT_TRUE(std::isnan(evaluate(Scalar::max, Format::bf16, kNaN, 0)));
  EXPECT_TRUE(is_same_value(evaluate(Scalar::gelu, Format::bf16, -0x1p127), -0.0));
  EXPECT_TRUE(is_same_value(evaluate(Scalar::subtract, Format::fp32, 3, 3), 0.0));
  EXPECT_EQ(evaluate(Scalar::pow, Format::fp32, 0x1p-10, 0.5), 0x1p-5);
  // Half of the smallest number is a tie, which the next term of the series breaks upward.
  EXPECT_EQ(evaluate(Scalar::silu, Format::bf16, 0x1p-133), 0x1p-133);
}

TEST(Reference, SumsAsPlainMultiprecisionDoes) {
  Random random(7);
  for (const Format format : {Format::bf16, Format::fp16, Format::fp32}) {
    for (const Pattern pattern : {Pattern::normal, Pattern::positive, Pattern::extremes}) {
      const Matrix x = generate_matrix(pattern, format, 10, 17920, random);
      for (Index r = 0; r < 5; ++r) {
        reference::Exact sum = 0;
        for (Index k = 0; k < x.cols(); ++k) sum += x.get(r, k) * x.get(r + 5, k);
        EXPECT_TRUE(exact_dot(reference::Factors(x, r), reference::Factors(x, r + 5)) == sum)
            << get_name(format) << " " << get_name(pattern);
      }
    }
  }
}

TEST(Reference, DecidesNormsThatTieOrCancelExactly) {
  const Matrix x = make_row(Format::bf16, {3, -3, 3, -3});
  const Norm norm{4, 0, true, make_row(Format::bf16, {1, 1, 1 + 0x1p-7, 1}),
                  make_row(Format::bf16, {0x1p-8, 1, 0x1p-8, 0x1p-9})};
  EXPECT_TRUE(
      has_same_bits(make_row(Format::bf16, {1, 0, 1 + 0x1p-6, -1}), Reference().norm(Format::bf16, x, norm)));
}

TEST(Reference, KeepsMaskedKeysOutEvenIfTheyAreNan) {
  const Attention attention{1, 1, {0, 3}, 0};
  const Matrix probs = Reference().softmax(
      Format::bf16,
      Matrix::of(Format::bf16, std::array{1.0, kNaN, kNaN, kNaN, kNaN, 2.0, kNaN, kNaN, 5.0}, 3), attention);
  EXPECT_TRUE(has_same_bits(
      Matrix::of(Format::bf16, std::array{1.0, 0.0, 0.0, 0.0, kNaN, 0.0, 0.0, 0.0, 1.0}, 3), probs));
  const Matrix v = Matrix::of(Format::bf16, std::array{2.0, kNaN, 4.0}, 3);
  EXPECT_TRUE(has_same_bits(v, Reference().context(Format::bf16, probs, v, attention)));
  EXPECT_TRUE(
      has_same_bits(make_row(Format::fp16, {0.5, 0, 0.5}),
                    run_operator(Reference(), {"softmax", {make_row(Format::fp16, {7, -kInfinity, 7})}})));
}

// OCP's e4m3fn has no infinity, so a cast gives NaN or saturates. Neither rounding needs code for it.
TEST(ValueSet, DescribesFp8ForTheReferenceAndTheKernels) {
  for (const double overflow : {kNaN, 448.0}) {
    const ValueSet e4m3{4, -6, 8, 448, overflow};
    for (const auto& [x, expected] : {std::pair(1.0625, 1.0),
                                      {1.1875, 1.25},
                                      {464, 448},
                                      {464.5, overflow},
                                      {-1e9, -overflow},
                                      {0x1p-10, 0},
                                      {0x3p-10, 0x1p-8},
                                      {-0x1p-11, -0.0}}) {
      EXPECT_TRUE(is_same_value(reference::round_to(e4m3, reference::Exact(x).backend().data()), expected))
          << x;
      EXPECT_TRUE(is_same_value(kernels::round_nearest(e4m3, x), expected)) << x;
    }
  }
}

TEST(Reference, ComputesGeluByTanh) {
  for (const double x : {-6.0, -1.5, -0.25, 0.125, 1.0, 3.5}) {
    const double expected =
        x / (1 + std::exp(-2 * std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    EXPECT_EQ(evaluate(Scalar::gelu_tanh, Format::fp32, x), static_cast<float>(expected)) << x;
  }
  for (const Format format : {Format::bf16, Format::fp16}) {
    const Matrix x = enumerate_values(format);
    EXPECT_TRUE(has_same_bits(Reference().apply(Scalar::gelu_tanh, format, x),
                              Kernels().apply(Scalar::gelu_tanh, format, x)));
  }
}

// No operator of the table has these functions, so the gate does not reach them.
TEST(Reference, AgreesWithTheKernelsOnTheFunctionsOfFormulas) {
  using enum Scalar;
  for (const Format format : {Format::bf16, Format::fp16}) {
    const Matrix x = enumerate_values(format);
    for (const Scalar scalar : {log, log1p, expm1, sqrt, rsqrt, erf, floor, rint, binade}) {
      for (const Format result : {format, Format::fp32})
        EXPECT_TRUE(has_same_bits(Reference().apply(scalar, result, x), Kernels().apply(scalar, result, x)))
            << get_name(scalar);
    }
  }
}

}  // namespace
}  // namespace ulpgate::testing
