// Tests a hand-written bf16 matrix product, with no tolerance to choose.

#include <ulpgate/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

namespace {

using ulpgate::Format;
using ulpgate::Index;
using ulpgate::Matrix;

float widen(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

std::uint16_t round_to_nearest(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  return x != x ? 0x7fc0 : static_cast<std::uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

std::uint16_t truncate_to_bf16(float x) {
  return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(x) >> 16);
}

// The kernel under test: y = x · weightᵀ, summed in fp32.
template <std::uint16_t (*kNarrow)(float)>
Matrix my_linear(const ulpgate::OperatorCall& call) {
  const Matrix& x = call.inputs[0];
  const Matrix& weight = call.inputs[1];
  Matrix y(Format::bf16, x.rows(), weight.rows());
  for (Index t = 0; t < x.rows(); ++t) {
    for (Index n = 0; n < weight.rows(); ++n) {
      float sum = 0;
      for (Index k = 0; k < x.cols(); ++k)
        sum += widen(*x.at<std::uint16_t>(t, k)) * widen(*weight.at<std::uint16_t>(n, k));
      *y.at<std::uint16_t>(t, n) = kNarrow(sum);
    }
  }
  return y;
}

TEST(MyLinear, ConformsOnMyOwnData) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test is repeatable
  std::normal_distribution<float> normal;
  std::vector<std::uint16_t> elements(Index{40} * 1280);
  for (std::uint16_t& element : elements) element = round_to_nearest(normal(random));
  const Matrix x = Matrix::view(Format::bf16, 8, 1280, elements.data());
  const Matrix weight = Matrix::view(Format::bf16, 32, 1280, &elements[x.size()]);

  const Matrix y = my_linear<round_to_nearest>({"linear", {x, weight}});
  EXPECT_TRUE(ulpgate::conforms("linear", y, {x, weight}));
}

TEST(MyLinear, ConformsOnHardInputs) {
  EXPECT_TRUE(ulpgate::kernel_conforms("linear", my_linear<round_to_nearest>, Format::bf16));
}

// A fused kernel is held to a formula, in which b rounds to bf16.
TEST(MySwiglu, ConformsToItsFormula) {
  Matrix gate(Format::bf16, 4, 256);
  Matrix up(Format::bf16, 4, 256);
  Matrix y(Format::bf16, 4, 256);
  for (Index i = 0; i < y.size(); ++i) {
    const auto angle = static_cast<float>(i);
    const float g = widen(gate.at<std::uint16_t>(0, 0)[i] = round_to_nearest(4 * std::sin(angle)));
    const float u = widen(up.at<std::uint16_t>(0, 0)[i] = round_to_nearest(std::cos(3 * angle)));
    y.at<std::uint16_t>(0, 0)[i] = round_to_nearest(g / (1 + std::exp(-g)) * u);
  }
  const ulpgate::Rounding b{Format::bf16};
  const ulpgate::Expr formula = b(b(silu(ulpgate::literal("gate", gate))) * ulpgate::literal("up", up));
  EXPECT_TRUE(ulpgate::conforms(formula, y));
}

// It is never a whole ULP off, so a tolerance would pass it.
TEST(MyLinear, IsCaughtIfItTruncates) {
  const ulpgate::KernelReport report =
      ulpgate::check_kernel("linear", my_linear<truncate_to_bf16>, Format::bf16);
  EXPECT_FALSE(report.passed());
  EXPECT_EQ(report.worst().verdict.cause, "truncation");
}

}  // namespace
