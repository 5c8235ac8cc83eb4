#include "kernels/cpu/bf16_dot.h"

#if defined(__x86_64__)

#include <cstring>

#include "kernels/cpu/bf16_vectors.h"

namespace ulpgate::kernels::bf16 {
namespace {

constexpr Index kPrefetchedElements = 512;  // the hardware's prefetcher stops at each page

constexpr float kNormMargin = 1.002F;
constexpr float kNormFloor = 0x1p-40F;

// multiply_tile adds in three levels: chains of 8 pairs, blocks of 8 chains, and the total.
constexpr Index kChainPairs = 8;
constexpr Index kChainElements = 2 * kChainPairs;
constexpr Index kBlockChains = 8;
constexpr Index kBlockElements = kChainElements * kBlockChains;

// d(k) for each pair of a block: two roundings for itself and each later pair of its chain, then one
// for its chain and each later one. The total's roundings are bounded as they happen.
alignas(64) constexpr auto kRoundings = [] {
  std::array<float, kBlockElements / 2> roundings{};
  for (Index pair = 0; pair < kBlockElements / 2; ++pair) {
    const Index in_chain = 2 * (kChainPairs - pair % kChainPairs) - (pair % kChainPairs == 0 ? 1 : 0);
    roundings[pair] =
        static_cast<float>(in_chain + std::min(kBlockChains - 1, kBlockChains - pair / kChainPairs));
  }
  return roundings;
}();

// The sums of the lanes of four vectors, with four additions on each path.
ULPGATE_AVX512_INLINE __m128 sum_lanes(__m512 a, __m512 b, __m512 c, __m512 d) {
  const __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

// A sum of squares errs by under (2^16 / 16 + 16)·u = 0.03%, and what underflows is under the floor.
ULPGATE_AVX512_INLINE __m128 norms_from(__m128 squares) {
  return _mm_fmadd_ps(_mm_sqrt_ps(squares), _mm_set1_ps(kNormMargin), _mm_set1_ps(kNormFloor));
}

// kVectors vectors of tokens, by kTileRows rows.
template <Index kVectors>
struct Sums {
  __m512 lanes[kTileRows][kVectors];
};

template <Index kVectors>
ULPGATE_AVX512_INLINE Sums<kVectors> chain(const std::array<const Element*, kTileRows>& rows, Index first,
                                           const Element* panel) {
  Sums<kVectors> sums{};
#pragma GCC unroll 8
  for (Index pair = 0; pair < kChainPairs; ++pair) {
#pragma GCC unroll 8
    for (Index r = 0; r < kTileRows; ++r) {
      std::int32_t both = 0;
      std::memcpy(&both, rows[r] + first + 2 * pair, sizeof both);
#pragma GCC unroll 2
      for (Index v = 0; v < kVectors; ++v) {
        sums.lanes[r][v] =
            dot(sums.lanes[r][v], load(panel + (2 * pair + v) * kVectorElements), _mm512_set1_epi32(both));
      }
    }
  }
  return sums;
}

template <Index kVectors>
struct Totals {
  Sums<kVectors> sum{};
  Sums<kVectors> history{};  // Σ|sum| over its additions, which times u bounds their roundings

  ULPGATE_AVX512_INLINE void add(Index r, Index v, __m512 part) {
    const __m512 total = sum.lanes[r][v] + part;
    sum.lanes[r][v] = total;
    history.lanes[r][v] += _mm512_abs_ps(total);
  }
  ULPGATE_AVX512_INLINE void add(const Sums<kVectors>& parts) {
#pragma GCC unroll 16
    for (Index i = 0; i < kTileRows * kVectors; ++i)
      add(i / kVectors, i % kVectors, parts.lanes[i / kVectors][i % kVectors]);
  }
};

template <Index kVectors>
ULPGATE_AVX512_INLINE void add_block(const std::array<const Element*, kTileRows>& rows, Index first,
                                     const Element* panel, Totals<kVectors>& totals) {
  Sums<kVectors> block;
#pragma GCC unroll 8
  for (Index c = 0; c < kBlockChains; ++c) {
    const Index k = first + c * kChainElements;
    const Sums<kVectors> part = chain<kVectors>(rows, k, panel + k * kPanelTokens);
#pragma GCC unroll 16
    for (Index i = 0; i < kTileRows * kVectors; ++i) {
      __m512& element = block.lanes[i / kVectors][i % kVectors];
      const __m512 sum =
          c == 0 ? part.lanes[i / kVectors][i % kVectors] : element + part.lanes[i / kVectors][i % kVectors];
      if (c + 1 < kBlockChains) {
        element = sum;
      } else {
        totals.add(i / kVectors, i % kVectors, sum);
      }
    }
    // The chains need the registers, so the block and the totals stay in memory.
    asm volatile("" : : "r"(&block), "r"(&totals) : "memory");
  }
}

// From one vector of 32 tokens for each row, to a run of 8 rows for each token.
ULPGATE_AVX512_INLINE void store_transposed(__m512i (&results)[kTileRows], const Tile& tile) {
  // Three perfect shuffles transpose the 8 x 8 elements of each 128-bit lane.
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    __m512i shuffled[kTileRows];
#pragma GCC unroll 4
    for (Index i = 0; i < kTileRows / 2; ++i) {
      shuffled[2 * i] = _mm512_unpacklo_epi16(results[i], results[i + kTileRows / 2]);
      shuffled[2 * i + 1] = _mm512_unpackhi_epi16(results[i], results[i + kTileRows / 2]);
    }
    std::memcpy(results, shuffled, sizeof shuffled);
  }
  const auto rows = static_cast<__mmask8>((1U << tile.rows) - 1);
  const auto* lanes = reinterpret_cast<const __m128i*>(results);
  Element* const y = tile.y;
  const Index stride = tile.y_stride;
  if (tile.rows == kTileRows && tile.tokens == kPanelTokens) {
#pragma GCC unroll 32
    for (Index t = 0; t < kPanelTokens; ++t)
      _mm_storeu_si128(reinterpret_cast<__m128i*>(y + t * stride), lanes[t % 8 * 4 + t / 8]);
    return;
  }
  for (Index t = 0; t < tile.tokens; ++t)
    _mm_mask_storeu_epi16(y + t * stride, rows, lanes[t % 8 * 4 + t / 8]);
}

template <Index kVectors>
ULPGATE_AVX512 void multiply_tile_with(const Tile& tile) {
  std::array<const Element*, kTileRows> rows{};
  for (Index r = 0; r < kTileRows; ++r)
    rows[r] = tile.weights + std::min(r, tile.rows - 1) * tile.weight_stride;
  Totals<kVectors> totals;
  Index k = 0;
  for (; k + kBlockElements <= tile.depth; k += kBlockElements) add_block(rows, k, tile.panel, totals);
  for (; k < tile.depth; k += kChainElements) {
    Element tails[kTileRows][kVectorElements];
    std::array<const Element*, kTileRows> padded_rows{};
    for (Index r = 0; r < kTileRows; ++r) {
      _mm512_storeu_si512(tails[r], load_first(rows[r] + k, tile.depth - k));
      padded_rows[r] = tails[r];
    }
    totals.add(chain<kVectors>(padded_rows, 0, tile.panel + k * kPanelTokens));
  }

  __m512i results[kTileRows];
  for (Index r = 0; r < kTileRows; ++r) {
    __m512 low[2] = {};
    __m512 high[2] = {};
    for (Index v = 0; v < kVectors; ++v) {
      // |sum| once more, for the rounding of the ends.
      const __m512 sum = totals.sum.lanes[r][v];
      const __m512 late = _mm512_set1_ps(kNormMargin) * (totals.history.lanes[r][v] + _mm512_abs_ps(sum));
      const __m512 radius = _mm512_fmadd_ps(_mm512_loadu_ps(tile.token_norms + 16 * v),
                                            _mm512_set1_ps(tile.weight_norms[r]), late);
      low[v] = _mm512_fnmadd_ps(radius, _mm512_set1_ps(kUnit), sum);
      high[v] = _mm512_fmadd_ps(radius, _mm512_set1_ps(kUnit), sum);
    }
    const RoundingResult decided = try_round_interval(low, high);
    results[r] = decided.elements;
    tile.undecided[r] = r < tile.rows ? decided.undecided : 0;
  }
  store_transposed(results, tile);
}

template <bool kIsFirst, bool kIsWhole>
ULPGATE_AVX512_INLINE void add_chains(const Element* x, const Rows& rows, Index first, Index depth,
                                      __m512 (&totals)[kDotRows], __m512 (&squares)[kDotRows]) {
  __m512 chains[kDotRows] = {};
#pragma GCC unroll 4
  for (Index i = first; i < first + kBlockElements; i += kVectorElements) {
    const __m512i token = kIsWhole ? load(x + i) : load_first(x + i, depth - i);
#pragma GCC unroll 4
    for (Index r = 0; r < kDotRows; ++r) {
      const __m512i w = kIsWhole ? load(rows[r] + i) : load_first(rows[r] + i, depth - i);
      chains[r] = dot(chains[r], token, w);
      if constexpr (kIsFirst) {
        __builtin_prefetch(rows[r] + i + kPrefetchedElements);
        squares[r] = dot(squares[r], w, w);
      }
    }
  }
#pragma GCC unroll 4
  for (Index r = 0; r < kDotRows; ++r) totals[r] += chains[r];
}

template <bool kIsFirst>
ULPGATE_AVX512_INLINE __m128 sum_rows(const Element* x, const Rows& rows, Index depth, float* norms) {
  __m512 totals[kDotRows] = {};
  __m512 squares[kDotRows] = {};
  Index k = 0;
  for (; k + kBlockElements <= depth; k += kBlockElements)
    add_chains<kIsFirst, true>(x, rows, k, depth, totals, squares);
  if (k < depth) add_chains<kIsFirst, false>(x, rows, k, depth, totals, squares);
  if constexpr (kIsFirst)
    _mm_storeu_ps(norms, norms_from(sum_lanes(squares[0], squares[1], squares[2], squares[3])));
  return sum_lanes(totals[0], totals[1], totals[2], totals[3]);
}

// Stores what the low ends round to. Returns a bit for each of the four that is undecided or not finite.
ULPGATE_AVX512_INLINE unsigned round_four_intervals(__m128 low, __m128 high,
                                                    std::array<Element, kDotRows>& results) {
  const auto low_elements = reinterpret_cast<__m128i>(_mm_cvtneps_pbh(low));
  const auto high_elements = reinterpret_cast<__m128i>(_mm_cvtneps_pbh(high));
  _mm_storeu_si64(results.data(), low_elements);
  const __mmask8 finite =
      _mm_cmplt_epu16_mask(_mm_slli_epi16(high_elements, 1), _mm_set1_epi16(static_cast<short>(0xff00)));
  return ~_mm_mask_cmpeq_epi16_mask(finite, low_elements, high_elements) & 15U;
}

// Adds each lane's pair of products to `high`, and what that addition drops to `low`. `high` is far
// larger, so the part dropped is exact (Dekker's Fast2Sum). One sum is written as a fused operation, to
// use the multipliers' ports too.
ULPGATE_AVX512_INLINE void add_compensated(__m512i x, __m512i w, __m512& high, __m512& low) {
  const __m512 pair = dot(_mm512_setzero_ps(), x, w);
  const __m512 sum = high + pair;
  low += _mm512_fmadd_ps(high - sum, _mm512_set1_ps(1), pair);
  high = sum;
}

}  // namespace

ULPGATE_AVX512 Norms compute_norms(const Element* x, Index depth) {
  constexpr Index kParts = kBlockElements / kVectorElements;
  __m512 squares[kParts] = {};
  for (Index k = 0; k < depth; k += kBlockElements) {
#pragma GCC unroll 4
    for (Index part = 0; part < kParts; ++part) {
      const Index i = k + part * kVectorElements;
      const __m512i elements = k + kBlockElements <= depth ? load(x + i) : load_first(x + i, depth - i);
      squares[part] = dot(squares[part], elements, elements);
    }
  }
  __m512 plain = _mm512_setzero_ps();
  __m512 weighted = _mm512_setzero_ps();
  for (Index part = 0; part < kParts; ++part) {
    plain += squares[part];
    weighted = _mm512_fmadd_ps(squares[part], _mm512_load_ps(&kRoundings[16 * part]), weighted);
  }
  const __m128 norms = norms_from(sum_lanes(plain, weighted, plain, weighted));
  return {norms[0], norms[1]};
}

ULPGATE_AVX512 void pack_panel(const Element* x, Index stride, Index tokens, Index depth, Element* panel) {
  const __m512i first_halves = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i second_halves = _mm512_add_epi32(first_halves, _mm512_set1_epi32(8));
  for (Index k = 0; k < depth; k += kVectorElements) {
    for (Index first = 0; first < tokens; first += 16) {
      __m512i pairs[16];
#pragma GCC unroll 16
      for (Index i = 0; i < 16; ++i)
        pairs[i] = load_first(x + std::min(first + i, tokens - 1) * stride + k, depth - k);
      // Four perfect shuffles transpose 16 x 16 pairs.
#pragma GCC unroll 4
      for (int round = 0; round < 4; ++round) {
        __m512i shuffled[16];
#pragma GCC unroll 8
        for (Index i = 0; i < 8; ++i) {
          shuffled[2 * i] = _mm512_permutex2var_epi32(pairs[i], first_halves, pairs[i + 8]);
          shuffled[2 * i + 1] = _mm512_permutex2var_epi32(pairs[i], second_halves, pairs[i + 8]);
        }
#pragma GCC unroll 16
        for (Index i = 0; i < 16; ++i) pairs[i] = shuffled[i];
      }
#pragma GCC unroll 16
      for (Index i = 0; i < 16; ++i)
        _mm512_storeu_si512(panel + (k + 2 * i) * kPanelTokens + 2 * first, pairs[i]);
    }
  }
}

void multiply_tile(const Tile& tile) {
  tile.tokens <= 16 ? multiply_tile_with<1>(tile) : multiply_tile_with<2>(tile);
}

ULPGATE_AVX512 std::uint64_t column_of_bits(const std::uint32_t* words, Index bit) {
  std::uint64_t column = 0;
  for (int i = 0; i < 64; i += 16) {
    column |=
        std::uint64_t{_mm512_test_epi32_mask(_mm512_loadu_si512(words + i), _mm512_set1_epi32(1 << bit))}
        << i;
  }
  return column;
}

// A term passes through at most 7 roundings in its chain, one for each later chain and 4 across the
// lanes; one more covers the ends.
ULPGATE_AVX512 unsigned dot_rows(const Element* x, float x_norm, const Rows& rows, Index depth, bool is_first,
                                 std::array<float, kDotRows>& norms, std::array<Element, kDotRows>& results) {
  const __m128 sums =
      is_first ? sum_rows<true>(x, rows, depth, norms.data()) : sum_rows<false>(x, rows, depth, nullptr);
  const Index roundings = 7 + (depth - 1) / kBlockElements + 4 + 1;
  const __m128 radius =
      _mm_loadu_ps(norms.data()) * _mm_set1_ps(static_cast<float>(roundings) * kUnit * x_norm);
  return round_four_intervals(sums - radius, sums + radius, results);
}

// Each pair of products is rounded once: u·bound in all. A high part starts at 2.5·bound and stays within
// 1.1·bound of that, so it is above any pair, and drops at most 3.6u·bound at each of its m steps. Taking
// the start away again is exact (Sterbenz), and so is the sum of the lanes, which share one grid. The low
// parts' own additions err by under 16 lanes · (m²/2 + 5m) · 3.6u²·bound. A bound near fp32's limit makes
// the sums infinite, and the result undecided.
ULPGATE_AVX512 unsigned compensated_dots(const Rows& x, const Rows& w,
                                         const std::array<float, kDotRows>& bounds, Index depth,
                                         std::array<Element, kDotRows>& results) {
  __m512 high[kDotRows];
  __m512 low[kDotRows] = {};
  for (Index i = 0; i < kDotRows; ++i) high[i] = _mm512_set1_ps(2.5F * bounds[i]);
  Index k = 0;
  for (; k + kVectorElements <= depth; k += kVectorElements) {
#pragma GCC unroll 4
    for (Index i = 0; i < kDotRows; ++i) add_compensated(load(x[i] + k), load(w[i] + k), high[i], low[i]);
  }
#pragma GCC unroll 4
  for (Index i = 0; i < kDotRows; ++i) {
    if (k < depth)
      add_compensated(load_first(x[i] + k, depth - k), load_first(w[i] + k, depth - k), high[i], low[i]);
    high[i] -= _mm512_set1_ps(2.5F * bounds[i]);
  }
  const __m128 coarse = sum_lanes(high[0], high[1], high[2], high[3]);
  const __m128 fine = sum_lanes(low[0], low[1], low[2], low[3]);
  const auto steps = static_cast<float>(ceil_div(depth, kVectorElements));
  const __m128 sum = coarse + fine;
  // |sum| twice, for that addition and for the ends.
  const __m128 size = _mm_andnot_ps(_mm_set1_ps(-0.0F), sum);
  const __m128 radius =
      _mm_set1_ps(kUnit) *
      (_mm_loadu_ps(bounds.data()) * _mm_set1_ps(1 + 29 * steps * (steps + 10) * kUnit) + size + size);
  return round_four_intervals(sum - radius, sum + radius, results);
}

}  // namespace ulpgate::kernels::bf16

#endif
