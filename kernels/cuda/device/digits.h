#pragma once

#include "kernels/cuda/device/operands.h"
#include "kernels/rounding.h"

// The first tier of a linear map of many rows. Each row is unit · (2^16·high + 2^8·middle + low + residual),
// with int8 digits and a power of two as its unit. Level n sums the products of the digits i and j with i + j
// = n, as one exact integer GEMM, so nothing depends on how a tensor core rounds.
namespace ulpgate::cuda {

inline constexpr int kDigitCount = 3;
inline constexpr int kLevelCount = 4;            // all but low · low
inline constexpr Index kMaxDigitDepth = 43'680;  // int32 holds 3 · depth · 128²
inline constexpr Index kDigitAlignment = 16;

// The columns of a row's summary, in fp64. The norms are upper bounds, in units; NaN if the row is not
// finite.
enum SummaryColumn : std::uint8_t { kUnit, kNorm, kLowNorm, kResidualNorm, kSummaryWidth };

// An item is a row. Those past the matrix, and the columns past it, are padding with zero digits.
struct EncodeDigits {
  static constexpr int kRunLength = 8;  // digits in one store
  MatrixView x;
  MatrixView summaries;
  std::byte* digits;  // a row is [high | middle | low], or for a weight the reverse
  Index padded_depth;
  bool is_weight;

  void run(const Team& team, Index row) const {
    const Index depth = row < x.rows ? x.cols : 0;
    double largest = 0;
    ULPGATE_UNROLL(8)
    for (Index k = team.lane(); k < depth; k += team.size()) {
      const double value = x.get(row, k);
      largest = std::max(largest, std::isnan(value) ? kInfinity : std::abs(value));
    }
    largest = team.max(largest);
    const bool is_finite = std::isfinite(largest);
    // The margin keeps the high digit within int8 after the carries from the others.
    const int exponent = is_finite && largest > 0 ? std::ilogb(largest * (1 + 0x1p-7)) - 22 : 0;

    double squares = 0;
    double low_squares = 0;
    double residual_squares = 0;
    for (Index first = Index{team.lane()} * kRunLength; first < padded_depth;
         first += Index{team.size()} * kRunLength) {
      std::uint64_t runs[kDigitCount] = {};
      ULPGATE_UNROLL(8)
      for (int i = 0; i < kRunLength; ++i) {
        const double value =
            is_finite && first + i < depth ? x.get(row, first + i) * power_of_two(-exponent) : 0;
        const double nearest = std::nearbyint(value);
        auto rest = static_cast<int>(nearest);
        const int low = to_digit(rest);
        for (int digit = kDigitCount - 1; digit >= 0; --digit) {
          runs[digit] |= static_cast<std::uint64_t>(rest & 255) << 8 * i;
          rest = (rest - to_digit(rest)) >> 8;
        }
        squares += value * value;
        low_squares += low * low;
        residual_squares += (value - nearest) * (value - nearest);
      }
      for (int digit = 0; digit < kDigitCount; ++digit)
        store(digits + (row * kDigitCount + (is_weight ? kDigitCount - 1 - digit : digit)) * padded_depth +
                  first,
              runs[digit]);
    }

    // The factor covers the roundings of these sums, and of the radius that they enter.
    const auto set_norm = [&](SummaryColumn column, double sum) {
      const double norm = std::sqrt(team.sum(sum)) * (1 + 0x1p-30);
      if (team.is_leader()) summaries.set(row, column, is_finite ? norm : kNaN);
    };
    set_norm(kNorm, squares);
    set_norm(kLowNorm, low_squares);
    set_norm(kResidualNorm, residual_squares);
    if (team.is_leader()) summaries.set(row, kUnit, power_of_two(exponent));
  }

  // The residue modulo 256, from -128 to 127.
  static int to_digit(int value) { return ((value + 128) & 255) - 128; }
};

// An item is a result. With x = X + r and w = W + s for integers X and W, x·w - X·W = r·(w - s) + x·s, and
// the levels lack only low·low of X·W. Cauchy-Schwarz bounds each of the three.
struct RoundLevels {
  const std::byte* levels;  // int32 [level, y.rows, padded_cols]
  Index padded_cols;
  MatrixView x_summaries;
  MatrixView weight_summaries;
  MatrixView y;
  UndecidedList undecided;

  void run(const Team& /*team*/, Index item) const {
    const Index row = item / y.cols;
    const Index col = item % y.cols;
    std::int64_t total = 0;  // in units of 2^8; below 2^56
    for (int level = 0; level < kLevelCount; ++level)
      total = total * 256 + load<std::int32_t>(levels + ((level * y.rows + row) * padded_cols + col) *
                                                            sizeof(std::int32_t));
    const auto x = [&](SummaryColumn column) { return load<double>(x_summaries.at(row, column)); };
    const auto w = [&](SummaryColumn column) { return load<double>(weight_summaries.at(col, column)); };
    const double center = 256 * static_cast<double>(total);
    // The last term covers the conversion of the total, and the ends.
    const double radius = x(kResidualNorm) * (w(kNorm) + w(kResidualNorm)) + x(kNorm) * w(kResidualNorm) +
                          x(kLowNorm) * w(kLowNorm) + 4 * kernels::kUnit64 * std::abs(center);
    const double unit = x(kUnit) * w(kUnit);
    undecided.set_or_list(y, row, col, kernels::try_round_interval(y.format, center * unit, radius * unit));
  }
};

}  // namespace ulpgate::cuda
