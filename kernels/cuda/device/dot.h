#pragma once

#include "kernels/bounds.h"
#include "kernels/cuda/device/exact_sum.h"
#include "kernels/cuda/device/operands.h"

// One correctly rounded dot product by one team: in fp64, and exactly if that does not decide it.
namespace ulpgate::cuda {

struct VectorView {
  const std::byte* data;
  Index step;  // in bytes
  Format format;

  static VectorView along_row(const MatrixView& x, Index row, Index col = 0) {
    return {x.at(row, col), x.element_bytes, x.format};
  }
  static VectorView along_column(const MatrixView& x, Index row, Index col) {
    return {x.at(row, col), x.stride * x.element_bytes, x.format};
  }
  [[nodiscard]] double get(Index k) const { return load_number(format, data + k * step); }
};

// What one instruction loads of a 16-bit format.
struct alignas(16) Packet {
  static constexpr int kLength = 8;
  std::uint32_t pairs[kLength / 2];

  static bool can_load(const VectorView& x) {
    return x.step == 2 && reinterpret_cast<std::uint64_t>(x.data) % sizeof(Packet) == 0;
  }
  [[nodiscard]] std::uint16_t get(int index) const {
    return static_cast<std::uint16_t>(pairs[index / 2] >> 16 * (index % 2));
  }
};

template <Format kFormat>
kernels::DotTotals sum_16_bit_products(const Team& team, const VectorView& a, const VectorView& b,
                                       int depth) {
  kernels::DotTotals totals{};
  const auto add = [&](std::uint16_t left, std::uint16_t right) {
    const float product = decode_16_bits<kFormat>(left) * decode_16_bits<kFormat>(right);
    totals.sum += product;
    totals.magnitude += std::abs(product);
  };
  const int packet_count = Packet::can_load(a) && Packet::can_load(b) ? depth / Packet::kLength : 0;
  ULPGATE_UNROLL(4)
  for (int k = team.lane(); k < packet_count; k += team.size()) {
    const auto left = load<Packet>(a.data + k * sizeof(Packet));
    const auto right = load<Packet>(b.data + k * sizeof(Packet));
    for (int i = 0; i < Packet::kLength; ++i) add(left.get(i), right.get(i));
  }
  ULPGATE_UNROLL(8)
  for (int k = packet_count * Packet::kLength + team.lane(); k < depth; k += team.size())
    add(load<std::uint16_t>(a.data + k * a.step), load<std::uint16_t>(b.data + k * b.step));
  return {team.sum(totals.sum), team.sum(totals.magnitude)};
}

// Products of fp32 numbers neither round nor overflow in fp64, so only a factor that is not finite makes a
// sum so.
ULPGATE_NOINLINE inline double sum_exactly(Team team, VectorView a, VectorView b, Index depth) {
  ExactSum sum;
  double non_finite = 0;
  ULPGATE_UNROLL(1)
  for (Index k = team.lane(); k < depth; k += team.size()) {
    const double product = a.get(k) * b.get(k);
    if (std::isfinite(product)) {
      sum.add(product);
    } else {
      non_finite += product;
    }
  }
  non_finite = team.sum(non_finite);
  return non_finite == 0 ? sum.finish(team) : non_finite;
}

// For any formats. Lane i reads the elements i, i + team.size(), and so on.
inline std::optional<double> try_dot_in_fp64(const Team& team, Format format, const VectorView& a,
                                             const VectorView& b, Index depth) {
  double sum = 0;
  double magnitude = 0;
  ULPGATE_UNROLL(1)
  for (Index k = team.lane(); k < depth; k += team.size()) {
    const double product = a.get(k) * b.get(k);
    sum += product;
    magnitude += std::abs(product);
  }
  // The 1 covers the ends of the interval; the 1%, the rounding of the magnitude.
  const auto addition_count = static_cast<double>(count_additions(depth, team.size()) + 1);
  sum = team.sum(sum);
  return kernels::try_round_interval(format, sum,
                                     1.01 * addition_count * kernels::kUnit64 * team.sum(magnitude));
}

inline double compute_dot(const Team& team, Format format, const VectorView& a, const VectorView& b,
                          Index depth) {
  const auto try_first_tier = [&] {
    if (a.format != b.format || a.format == Format::fp32 || depth > kernels::kMax16BitDepth)
      return try_dot_in_fp64(team, format, a, b, depth);
    return kernels::try_round_dot(
        format,
        a.format == Format::bf16 ? sum_16_bit_products<Format::bf16>(team, a, b, static_cast<int>(depth))
                                 : sum_16_bit_products<Format::fp16>(team, a, b, static_cast<int>(depth)),
        depth);
  };
  const std::optional<double> result = try_first_tier();
  return result ? *result : kernels::round_nearest(format, sum_exactly(team, a, b, depth));
}

}  // namespace ulpgate::cuda
