#pragma once

#include <span>

#include "core/range.h"
#include "ulpgate/format.h"

namespace ulpgate {

// How hardware adds products. Products are exact, and a product's exponent is the sum of its factors'. Each
// block of products, and the sum so far, are truncated to `kept_bits` below the largest exponent and added
// exactly. The result is truncated to that many fraction bits, or to fp32's 23.
struct Accumulator {
  Index block_size = 1;
  int kept_bits = 23;
  // If positive, after this many products the sum is added to an fp32 total and starts again from zero.
  Index promotion_interval = 0;

  // The largest error of a sum of `term_count` products, as a fraction of Σ|product|.
  [[nodiscard]] double get_error_bound(double term_count) const;
  // c + Σ a·b. The factors' format has this least normal exponent.
  [[nodiscard]] float add_products(std::span<const float> a, std::span<const float> b, int min_exponent,
                                   float c) const;

  friend bool operator==(const Accumulator&, const Accumulator&) = default;
};

// Its bound covers fp32 additions in any order, rounded or truncated, and the two tensor cores below.
inline constexpr Accumulator kAnyFp32Accumulator{};
// For 16-bit operands.
inline constexpr Accumulator kA100Accumulator{8, 24};
inline constexpr Accumulator kH100Accumulator{16, 25};

}  // namespace ulpgate
