#include "kernels/cpu/late_tiers.h"
#include "kernels/cpu/linear_tiers.h"
#include "kernels/cpu/streams.h"
#include "kernels/rounding.h"

// Dot products in fp32, which keep up with memory where those in fp64 do not.
//
// A product of 16-bit numbers is exact, and passes through at most kChainLength - 1 roundings to fp32. With
// u = 2^-24, by Cauchy-Schwarz the error is at most (kChainLength - 1)·u·‖x‖·‖w‖. The 1% covers the terms of
// second order, the additions in fp64 and the rounding of ‖w‖. Each norm has 2^-40 added, which covers what
// underflows in its squares, and the 2^-150 that each product may lose. An overflow leaves a sum or a norm
// that is not finite, and so a retry.
namespace ulpgate::kernels {

void linear_fp32(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y) {
  constexpr double kNormFloor = 0x1p-40;
  // Few enough to be in the cache for their retries.
  constexpr Index kStepsAtOnce = 4;
  constexpr Index kRowsAtOnce = kStepsAtOnce * kDotRows;
  const Simd& simd = engine.simd;
  const Format format = y.format();
  const Index depth = x.cols();
  const Index stride = padded(depth);
  const Buffer<float> tokens(x.rows() * stride);
  std::vector<double> scales(x.rows());
  for (Index t = 0; t < x.rows(); ++t) {
    simd.to_float(format, x.at(t), depth, tokens + t * stride);
    scales[t] = 1.01 * (kChainLength - 1) * kUnit32 *
                (std::sqrt(simd.moments(format, x.at(t), depth, false).squares) + kNormFloor);
  }
  engine.count(Tier::linear_fp32, y.size());

  parallel_for(weight.rows(), streaming_grain(weight.rows(), depth * weight.element_bytes()),
               [&](Range task) {
                 LateTiers late_tiers(engine, x, weight, y);
                 std::array<Index, kRowsAtOnce> rows{};
                 std::array<double, kRowsAtOnce> norms{};
                 std::vector<std::array<double, kRowsAtOnce>> sums(x.rows());
                 Index row_count = 0;
                 const auto round_sums = [&] {
                   for (Index t = 0; t < x.rows(); ++t) {
                     std::array<float, kRowsAtOnce> results{};
                     std::array<std::int32_t, kRowsAtOnce> undecided{};
                     std::array<std::uint16_t, kRowsAtOnce> elements{};
                     const Index undecided_count =
                         simd.try_round_interval(format, {sums[t].data(), norms.data(), scales[t], row_count},
                                                 results.data(), undecided.data());
                     simd.from_float(format, results.data(), kRowsAtOnce,
                                     reinterpret_cast<std::byte*>(elements.data()));
                     for (Index i = 0; i < row_count; ++i) {
                       *y.at<std::uint16_t>(t, rows[i]) = elements[i];
                       if (!std::isfinite(sums[t][i])) late_tiers.decide(t, rows[i]);
                     }
                     for (const std::int32_t i : std::span(undecided).first(undecided_count))
                       late_tiers.decide(t, rows[i]);
                   }
                   row_count = 0;
                 };
                 for_each_stream_step(task, [&](const std::array<Index, kDotRows>& step) {
                   std::array<const std::byte*, kDotRows> elements{};
                   std::array<float, kDotRows> squares{};
                   for (Index r = 0; r < kDotRows; ++r)
                     elements[r] = weight.at(rows[row_count + r] = step[r]);
                   for (Index t = 0; t < x.rows(); ++t) {
                     simd.dot_rows_fp32(format, elements.data(), tokens + t * stride, depth,
                                        &sums[t][row_count], t == 0 ? squares.data() : nullptr);
                   }
                   for (const float square : squares) norms[row_count++] = std::sqrt(square) + kNormFloor;
                   if (row_count == kRowsAtOnce) round_sums();
                 });
                 round_sums();
               });
}

}  // namespace ulpgate::kernels
