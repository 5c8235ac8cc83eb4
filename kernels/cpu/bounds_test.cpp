// Inputs built to break the error bounds. A bound that is too small gives a wrong bit only if a result
// lies between it and the true error, so each test sweeps results across a tie, or takes millions.

#include <cmath>

#include "core/operators/hard_calls.h"
#include "kernels/cpu/bf16_dot.h"
#include "kernels/cpu/linear_bf16.h"
#include "reference/exact_dot.h"
#include "tools/testing/testing.h"
#include "ulpgate/backends.h"

namespace ulpgate::testing {
namespace {

void expect_on_every_path(const OperatorCall& call) {
  const Matrix expected = run_operator(Reference(), call);
  for (const Path path : list_available_paths()) {
    const Kernels kernels(path);
    EXPECT_TRUE(has_same_bits(expected, run_operator(kernels, call))) << get_name(path);
    const PackedGemv map =
        call.name == "linear" ? kernels.prepare_weight(expected.format(), call.inputs[1]) : nullptr;
    for (Index t = 0; map && t < expected.rows(); ++t)
      EXPECT_TRUE(has_same_bits(expected.slice_rows({t, t + 1}), map(call.inputs[0].slice_rows({t, t + 1}))))
          << "packed";
  }
}

// x and the weights are nearly parallel, so Cauchy-Schwarz is tight, and every small term is dropped whole.
TEST(Bounds, LinearBoundHoldsForSameSignErrors) {
  Random random(1);
  for (const Format format : {Format::bf16, Format::fp16}) {
    for (const Format result : {format, Format::fp32}) {
      for (const Index rows : {4, 40}) {
        for (const Index depth : {16, 128, 1280})
          expect_on_every_path(make_hard_linear(Pattern::absorbed, format, result, rows, 80, depth, random));
      }
    }
  }
}

// The total reaches 1 in the first block, and each later block adds just under half of its last bit.
TEST(Bounds, LinearBoundHoldsWhenEveryBlockIsAbsorbed) {
  for (const Index rows : {1, 16}) {
    const Matrix x = Matrix::generate(Format::bf16, rows, 17920, [](Index, Index k) {
      return k == 0 ? 1 : k == 1 ? 0x1p-4 : k == 2 || k % 128 == 0 ? 0x1p-12 : 0;
    });
    const Matrix weight = Matrix::generate(Format::bf16, 80, 17920, [&](Index n, Index k) {
      return k == 2 ? -0x1p-11 * static_cast<double>(n) : k > 2 ? x.get(0, k) * (1 - 0x1p-8) : x.get(0, k);
    });
    expect_on_every_path({"linear", {x, weight}});
  }
}

// Rows whose terms include 1, half a ULP of 1, and -n·step for weight row n. `fill` gives the others,
// whose sum a tier drops, and which the sweep cancels near its end.
void sweep_across_tie(Index token_count, Index depth, double step,
                      const std::function<std::pair<double, double>(Index)>& fill) {
  for (const Format format : {Format::bf16, Format::fp16}) {
    // Scaled into the range of fp16.
    const auto get_factors = [&](Index n, Index k) {
      const auto [x, weight] = k == 0           ? std::pair(1.0, 1.0)
                               : k == depth - 1 ? std::pair(0x1p-4, 8 * get_ulp(format, 1))
                               : k == depth - 2 ? std::pair(0x1p-12, -0x1p12 * step * static_cast<double>(n))
                                                : fill(k);
      return std::pair(0x1p12 * x, 0x1p3 * weight);
    };
    const auto generate = [&](Index rows, bool is_weight) {
      return Matrix::generate(format, rows, depth, [&](Index n, Index k) {
        return is_weight ? get_factors(n, k).second : get_factors(n, k).first;
      });
    };
    expect_on_every_path({"linear", {generate(token_count, false), generate(80, true)}});
    if (token_count > 1) expect_on_every_path({"linear", {generate(80, true), generate(token_count, false)}});
  }
}

TEST(Bounds, Fp32BoundHoldsWhenAWholeChainIsAbsorbed) {
  for (const Index lane_count : {1, 4, 8, 16}) {
    sweep_across_tie(1, 256, 0x1p-27, [&](Index k) {
      const double x = k % lane_count == 0 && k < kernels::kChainLength * lane_count ? 0x1p-12 : 0;
      return std::pair(x, x * (1 - 0x1p-8));
    });
  }
}

// The unit is 2^-14, so each of 1,024 terms is a product of residuals of almost 1/2.
TEST(Bounds, IntegerBoundHoldsForParallelResiduals) {
  sweep_across_tie(16, 4096, 0x1p-26, [](Index k) {
    const double x = k >= 1024 && k < 2048 ? 0x1p-15 * (1 - 0x1p-8) : 0;
    return std::pair(x, x);
  });
}

// Each of 1,024 elements is just too small for a low digit, and meets a weight of 1.
TEST(Bounds, IntegerBoundHoldsForParallelRemainders) {
  sweep_across_tie(16, 4096, 0x1p-22, [](Index k) {
    return k >= 1024 && k < 2048 ? std::pair(0x1p-26 * (1 - 0x1p-8), 1.0) : std::pair(0.0, 0.0);
  });
}

// Equal elements bring a run's sum nearest to 2^31. With one large element, the others are all low digits.
TEST(Bounds, IntegerSumsDoNotOverflow) {
  for (const Format format : {Format::bf16, Format::fp16}) {
    const Matrix equal = Matrix::generate(format, 128, 520, [](Index r, Index) {
      return (r % 2 == 0 ? 1 : -1) * (1 + static_cast<double>(r) / 128);
    });
    const Matrix low =
        Matrix::generate(format, 16, 520, [](Index, Index k) { return k == 519 ? 1 : 0x1p-15; });
    expect_on_every_path({"linear", {equal, equal}});
    expect_on_every_path({"linear", {low, equal}});
  }
}

TEST(Bounds, LinearBoundHoldsForSubnormalsAndOverflow) {
  for (const Index rows : {1, 16}) {
    const auto repeated = [](Index count, const std::vector<double>& row) {
      return Matrix::generate(Format::bf16, count, 128,
                              [&](Index, Index k) { return k < std::ssize(row) ? row[k] : 0; });
    };
    expect_on_every_path(
        {"linear", {repeated(rows, {0x1p-130, 0x1p-30}), repeated(1, {0x1p100, 1})}});  // a subnormal input
    expect_on_every_path(
        {"linear",
         {repeated(rows, {0x1p-65, 0x1p-65}), repeated(1, {0x1p-65, 0x1p-65})}});  // subnormal products
    expect_on_every_path({"linear",
                          {repeated(rows, {0x1p100, -0x1p100, 1}),
                           repeated(1, {0x1p100, 0x1p100, 1})}});  // products that overflow
  }
}

#if defined(__x86_64__)
// With a nudge of under u times the large terms, and only a pair's own rounding in the way.
TEST(Bounds, CompensatedBoundHoldsWhenEveryPairRoundsDown) {
  if (!kernels::has_bf16_dot()) GTEST_SKIP() << "this CPU has no bf16 dot product";
  for (const Index depth : {6, 64, 1280}) {
    const Matrix x = Matrix::generate(Format::bf16, 1, depth, [](Index, Index k) {
      return k == 0 ? 1 : k == 2 ? 0x1p-4 : k == 1 || k == 4 ? 0x1p-12 : 0;
    });
    const Matrix weight = Matrix::generate(Format::bf16, 64, depth, [&](Index n, Index k) {
      return k == 1 ? 0x1p-12 * (1 - 0x1p-8) : k == 4 ? -0x1p-16 * static_cast<double>(n) : x.get(0, k);
    });
    expect_on_every_path({"linear", {x, weight}});
  }
}

// Lane 0 holds 1, and drops just under u in its own pair and at both levels of the tree. Lane 1 holds
// half a step, and lane 2 sweeps the true sum across the tie.
TEST(Bounds, PackedBoundHoldsWhenEveryLevelRoundsDown) {
  if (!kernels::has_bf16_dot()) GTEST_SKIP() << "this CPU has no bf16 dot product";
  const auto is_dropped = [](Index k) { return k == 1 || k == 32 || k == 64; };
  const Matrix x = Matrix::generate(Format::bf16, 1, 128, [&](Index, Index k) {
    return k == 0 ? 1 : k == 2 ? 0x1p-4 : k == 4 ? 0x1p-16 : is_dropped(k) ? 0x1p-12 : 0;
  });
  const Matrix weight = Matrix::generate(Format::bf16, 64, 128, [&](Index n, Index k) {
    return k == 4 ? -0x1p-12 * static_cast<double>(n) : x.get(0, k) * (is_dropped(k) ? 1 - 0x1p-8 : 1);
  });
  expect_on_every_path({"linear", {x, weight}});
}

TEST(Bounds, NormsEncloseTheExactSum) {
  if (!kernels::has_bf16_dot()) GTEST_SKIP() << "this CPU has no bf16 dot product";
  namespace bf16 = kernels::bf16;
  Random random(2);
  for (const Pattern pattern :
       {Pattern::normal, Pattern::positive, Pattern::outliers, Pattern::absorbed, Pattern::ties}) {
    for (const Index depth : {2, 33, 1280, 17920, 65536}) {
      const Matrix x = generate_matrix(pattern, Format::bf16, 8, depth, random);
      for (Index r = 0; r < x.rows(); ++r) {
        const auto* row = x.at<bf16::Element>(r);
        const reference::Exact exact = exact_dot(reference::Factors(x, r), reference::Factors(x, r));
        const float bound = bf16::compute_norms(row, depth).plain * bf16::compute_norms(row, depth).plain;
        EXPECT_TRUE(exact <= bound) << get_name(pattern) << " " << depth;
      }
    }
  }
}
#endif

TEST(Bounds, Fp64ExponentialMeetsItsBound) {
  Random random(3);
  std::vector<double> x(1 << 14);
  for (double& value : x) value = random.normal() * 100;
  for (const kernels::Simd* simd : {kernels::avx512_simd(), kernels::avx2_simd(), kernels::portable_simd()}) {
    if (simd == nullptr) continue;
    std::vector<double> y = x;
    simd->exp(y.data(), std::ssize(y), 0);
    for (std::size_t i = 0; i < x.size(); ++i) {
      ASSERT_LT(static_cast<double>(abs(y[i] / exp(reference::Fixed<30>(x[i])) - 1)), kernels::kExpError / 2)
          << x[i];
    }
  }
}

// With |x| <= 40, the fp32 softmax leaves each e^x in its scratch buffer. These are all its possible inputs.
TEST(Bounds, Fp32ExponentialIsWithinFourUnitRoundoffs) {
  for (const Format format : {Format::bf16, Format::fp16}) {
    std::vector<double> values = enumerate_values(format).reshaped(1, 1 << 16).values(0);
    std::erase_if(values, [](double value) { return !(std::abs(value) <= 40); });
    const Matrix x = Matrix::of(format, values);
    for (const kernels::Simd* simd :
         {kernels::avx512_simd(), kernels::avx2_simd(), kernels::portable_simd()}) {
      if (simd == nullptr) continue;
      std::vector<float> powers(1 << 16);
      std::vector<std::int32_t> undecided(1 << 16);
      double sum = 0;
      ASSERT_GE(simd->softmax_fp32(format, x.at(0), x.cols(), powers.data(), x.like(1, x.cols()).at(0),
                                   undecided.data(), sum),
                0);
      for (std::size_t i = 0; i < values.size(); ++i)
        ASSERT_LE(std::abs(powers[i] / std::exp(values[i]) - 1), 4 * 0x1p-24) << values[i];
    }
  }
}

// The root is just under 1/2 in the first row and just over in the second, and the products, which
// underflow, are rounded onto ties.
TEST(Bounds, RmsNormBoundHoldsForSubnormalTies) {
  const Matrix x = Matrix::generate(Format::bf16, 2, 1024, [](Index r, Index c) {
    if (c < 256) return c < r ? 4 - 0x1p-6 : 4.0;
    return static_cast<double>(c % 256 - 128) * 0x1p-133;
  });
  expect_on_every_path({"rms_norm", {x}});
}

// One result in a few thousand lies within an fp32 tier's radius of a tie. The fp64 tier, which the
// gate holds to the reference, gives the expected bits quickly: fp32 inputs start there.
TEST(Bounds, Fp32TiersAgreeWithFp64OnMillionsOfResults) {
  Random random(4);
  for (const Format format : {Format::bf16, Format::fp16}) {
    for (const Index width : {3, 64, 1280}) {
      const Matrix offset = Matrix::generate(format, 200'000 / width, width, [&](Index r, Index) {
        return random.normal() * static_cast<double>(1 + r % 8) + static_cast<double>(r % 13);
      });
      const Matrix gain = generate_matrix(Pattern::normal, format, 2, width, random);
      for (const OperatorCall& call :
           {OperatorCall{"rms_norm", {offset}},
            {"softmax", {offset}},
            {"layer_norm", {offset, gain.slice_rows({0, 1}), gain.slice_rows({1, 2})}}}) {
        OperatorCall fp32_call = call;
        fp32_call.inputs[0] = Kernels().cast(Format::fp32, offset);
        fp32_call.options.format = format;
        const Matrix expected = run_operator(Kernels(), fp32_call);
        for (const Path path : list_available_paths())
          EXPECT_TRUE(has_same_bits(expected, run_operator(Kernels(path), call)))
              << call.name << " " << get_name(path);
      }
    }
  }
}

}  // namespace
}  // namespace ulpgate::testing
