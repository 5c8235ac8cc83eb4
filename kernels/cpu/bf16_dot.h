#pragma once

#include <array>
#include <cstdint>

#include "kernels/cpu/simd.h"

// Dot products on AVX-512's vdpbf16ps, which adds two exact bf16 products to each fp32 lane, rounding
// to nearest after each. With u = 2^-24, a rounding errs by at most u times the sum of the magnitudes of
// the terms that it covers. So if term k passes through d(k) roundings, by Cauchy-Schwarz
//
//   error ≤ u · Σ d(k)·|x_k·w_k| ≤ u · sqrt(Σ d(k)·x_k²) · sqrt(Σ d(k)·w_k²),
//
// to first order. Short chains keep d small: at K = 1280, 4% of results need a retry.
//
// The instruction takes subnormal inputs and results as zero. Every norm here has 2^-40 added, which
// covers both: a lost input costs under 2^-126·Σ|other factor| ≤ 2^-118·norm, and lost results under
// 2^-109 in all, against u·2^-40·norm and u·2^-80. An overflow leaves an infinity or a NaN, never a
// finite sum, and those are always retried. bounds_test.cpp attacks each of these bounds.
namespace ulpgate::kernels::bf16 {

using Element = std::uint16_t;

inline constexpr Index kPanelTokens = 32;
inline constexpr Index kTileRows = 8;

// Upper bounds, 0.2% above the true values, which also covers the errors of second order.
struct Norms {
  float plain;     // sqrt(Σ x²)
  float weighted;  // sqrt(Σ d(k)·x²), for the d(k) of multiply_tile
};
Norms compute_norms(const Element* x, Index depth);

// A panel holds kPanelTokens tokens as [pair of terms][token][2], padded with zeros.
constexpr Index unpack_quarter(Index depth) { return ceil_div(depth, 32) * 32 * kPanelTokens; }
void pack_panel(const Element* x, Index stride, Index tokens, Index depth, Element* panel);

struct Tile {
  const Element* weights;
  Index weight_stride;
  Index rows;                 // up to kTileRows
  const float* weight_norms;  // weighted
  const Element* panel;
  Index tokens;
  const float* token_norms;  // weighted, for the whole panel
  Index depth;
  Element* y;  // the first token's result for the first row
  Index y_stride;
  std::uint32_t* undecided;  // out: for each row, a bit for each token
};
void multiply_tile(const Tile& tile);

// Bit `bit` of each of 64 words.
std::uint64_t column_of_bits(const std::uint32_t* words, Index bit);

using Rows = std::array<const Element*, kDotRows>;

// One token against kDotRows rows; returns a bit for each undecided result. The first call on these
// rows, which finds them in memory, writes their plain norms, and later calls read them.
unsigned dot_rows(const Element* x, float x_norm, const Rows& rows, Index depth, bool is_first,
                  std::array<float, kDotRows>& norms, std::array<Element, kDotRows>& results);

// A retry of four pairs of rows at once. A bound is the product of the plain norms. It
// returns a bit for each undecided result.
unsigned compensated_dots(const Rows& x, const Rows& w, const std::array<float, kDotRows>& bounds,
                          Index depth, std::array<Element, kDotRows>& results);

}  // namespace ulpgate::kernels::bf16
