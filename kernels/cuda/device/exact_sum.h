#pragma once

#include "kernels/cuda/device/team.h"

namespace ulpgate::cuda {

// A fixed-point sum of fewer than 2^31 products of finite fp32 numbers. Bin i counts units of 2^(32·i - 350),
// and each term adds less than 2^32 to a bin, so no carry is needed before the end.
class ExactSum {
 public:
  static constexpr Index kMaxTermCount = (Index{1} << 31) - 1;

  void add(double product) {
    if (product == 0) return;
    const auto bits = std::bit_cast<std::uint64_t>(product);
    const std::uint64_t significand = (bits & ((1ULL << 52) - 1)) | 1ULL << 52;
    const int position = static_cast<int>(bits >> 52 & 2047) - 1075 - kUnitExponent;
    const std::uint64_t upper = significand >> (32 - position % 32);
    const std::int64_t sign = product < 0 ? -1 : 1;
    bins_[position / 32] += sign * static_cast<std::int64_t>(significand << position % 32 & kDigitMask);
    bins_[position / 32 + 1] += sign * static_cast<std::int64_t>(upper & kDigitMask);
    bins_[position / 32 + 2] += sign * static_cast<std::int64_t>(upper >> 32);
  }

  // The team's sum, rounded to odd at 33 bits or more, so that rounding it to a format is correct. Zero is
  // +0.
  double finish(const Team& team) {
    std::int64_t carry = 0;
    ULPGATE_UNROLL(1)
    for (std::int64_t& bin : bins_) {
      bin = team.sum(bin);
      carry = (carry + bin) >> 32;
    }
    const std::int64_t sign = carry < 0 ? -1 : 1;

    // The magnitude's leading digit with the one below it, and whether any lower digit is set.
    std::uint64_t leading = 0;
    int exponent = 0;
    bool is_inexact = false;
    std::uint64_t previous_digit = 0;
    bool has_lower_digit = false;
    carry = 0;
    ULPGATE_UNROLL(1)
    for (int i = 0; i < kBinCount; ++i) {
      carry += sign * bins_[i];
      const std::uint64_t digit = carry & kDigitMask;
      carry >>= 32;
      if (digit != 0) {
        leading = digit << 32 | previous_digit;
        exponent = 32 * (i - 1) + kUnitExponent;
        is_inexact = has_lower_digit;
      }
      has_lower_digit = has_lower_digit || previous_digit != 0;
      previous_digit = digit;
    }
    const int excess = leading >> 53 != 0 ? 11 : 0;  // bits that a double lacks
    is_inexact = is_inexact || leading >> excess << excess != leading;
    return static_cast<double>(sign) * static_cast<double>(leading >> excess | (is_inexact ? 1 : 0)) *
           power_of_two(exponent + excess);
  }

 private:
  static constexpr int kUnitExponent = -350;  // of the last bit of a double at 2^-298, the smallest product
  static constexpr int kBinCount = 21;        // up to 2^256, the largest, times the number of terms
  static constexpr std::uint64_t kDigitMask = 0xffffffff;

  std::int64_t bins_[kBinCount] = {};
};

}  // namespace ulpgate::cuda
