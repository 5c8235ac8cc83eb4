#pragma once

#include <cstdint>

#include "ulpgate/format.h"

// Products of 16-bit rows in integer arithmetic, which is exact, and with vpmaddwd faster than fp32.
//
// A row x has a unit, a power of two, and x / unit = h + r = h + l + ρ: h are integers of 16 bits, the
// residual r is at most 1/2, l is r rounded to a multiple of 2^-11, and ρ is the remainder. An element with p
// significant bits has no residual unless it is below 2^(p-1) units, so l is sparse. The sum that is computed
// is Σ h·h' + Σ l·h' + Σ h·l'. By Cauchy-Schwarz, what that leaves out is at most
//
//   ‖ρ‖·‖h'‖ + ‖h‖·‖ρ'‖ + ‖r‖·‖r'‖.
//
// Cauchy-Schwarz also keeps the sums within int32: the unit holds ‖h‖ under 2^15.5 in each run of kRunDepth
// terms. So in a slab of four runs ‖h‖ < 2^16.5, while ‖2^11·l‖ ≤ 2^14.
namespace ulpgate::kernels::digits {

inline constexpr Index kRunDepth = 64;
inline constexpr Index kSlabDepth = 4 * kRunDepth;
inline constexpr Index kSlabPairs = kSlabDepth / 2;
inline constexpr Index kPanelRows = 32;
inline constexpr Index kStripRows = 16;  // whose pairs fill a cache line
inline constexpr float kLowScale = 0x1p11F;

// Two digits of one row. Which two terms form a pair depends on the instruction set alone.
using Pair = std::int32_t;

// The high digits of kPanelRows rows, for one slab.
struct alignas(64) Slab {
  Pair pairs[kPanelRows * kSlabPairs];  // [strip][pair][row of the strip]
};

struct RowExtent {
  float largest;     // magnitude
  float run_square;  // the largest Σ x² of a run
  double square;     // Σ x², which is not finite if an element is not
};

// Two low digits that are not both zero.
struct LowPair {
  Pair digits;
  std::uint32_t offset;  // of their terms in a strip, in elements
};

struct EncodedSlab {
  Index low_count;
  float residual_square;   // Σ r²
  float remainder_square;  // Σ ρ²
};

// For each row of a panel: its unit, and times that, the three factors of the bound above.
struct alignas(64) PanelBounds {
  float unit[kPanelRows];
  float norm[kPanelRows];
  float residual[kPanelRows];
  float remainder[kPanelRows];
};

// The sums of a panel of tokens and one of weight rows.
struct alignas(64) PanelSums {
  double high[kPanelRows][kPanelRows];       // [token][weight row]
  float token_low[kPanelRows][kPanelRows];   // likewise
  float weight_low[kPanelRows][kPanelRows];  // [weight row][token]
};

// One slab of one panel.
struct Operand {
  const Slab* high;
  const LowPair* low;
  const std::int32_t* low_ends;  // row i has the low digits [low_ends[i - 1], low_ends[i])
  Index row_count;
};

struct Routines {
  RowExtent (*measure_row)(Format format, const std::byte* elements, Index count);
  // Up to kSlabDepth elements, times `scale`. It writes kSlabPairs high pairs, and needs room for as many low
  // ones.
  EncodedSlab (*encode_slab)(Format format, const std::byte* elements, Index count, float scale, Pair* high,
                             LowPair* low);
  // From [kPanelRows][kSlabPairs].
  void (*pack_slab)(const Pair* rows, Slab& slab);
  void (*multiply_slabs)(const Operand& tokens, const Operand& weights, Index depth, PanelSums& sums);
  // Writes `weight_count` results for each token. Lists those that it could not decide, as
  // token·kPanelRows + weight row, and returns how many.
  Index (*finish)(Format format, const PanelSums& sums, const PanelBounds& tokens, Index token_count,
                  const PanelBounds& weights, Index weight_count, std::byte* y, Index y_stride,
                  std::int32_t* undecided);
};

}  // namespace ulpgate::kernels::digits
