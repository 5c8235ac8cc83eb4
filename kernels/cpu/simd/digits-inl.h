// The loops of digits.h. Included by simd.cpp, once for each instruction set.

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

using digits::kPanelRows;
using digits::kSlabPairs;
using digits::kStripRows;
using digits::Pair;

constexpr hn::RebindToSigned<hn::ScalableTag<float>> kPairs;
constexpr hn::Repartition<std::int16_t, hn::ScalableTag<float>> kDigits;
using Pairs = hn::Vec<hn::RebindToSigned<hn::ScalableTag<float>>>;
// Highway's integer vectors have 64-bit lanes underneath, and GCC spills a sum that is kept in one.
using IntegerSums [[gnu::vector_size(sizeof(Pairs))]] = std::int32_t;

HWY_INLINE IntegerSums multiply_pairs(Pairs a, Pairs b) {
  Pairs unused = hn::Zero(kPairs);
  return reinterpret_cast<IntegerSums>(
      hn::ReorderWidenMulAccumulate(kPairs, hn::BitCast(kDigits, a), hn::BitCast(kDigits, b), unused, unused)
          .raw);
}

HWY_INLINE Pairs to_pairs(IntegerSums sums) { return {reinterpret_cast<decltype(Pairs::raw)>(sums)}; }

// From the first row of a strip to a later one, in a slab.
constexpr Index get_row_offset(Index row) {
  return row / kStripRows * kSlabPairs * kStripRows + row % kStripRows;
}

template <Format kFormat>
digits::RowExtent measure_row_as(const std::byte* elements, Index count) {
  digits::RowExtent extent{};
  Floats largest = hn::Zero(kFloats);
  for (Index first = 0; first < count; first += digits::kRunDepth) {
    Floats even = hn::Zero(kFloats);
    Floats odd = hn::Zero(kFloats);
    for_each_step<2 * kFloatLanes>(
        std::min(count - first, digits::kRunDepth), [&](Index i, Index lanes) ULPGATE_INLINED {
          const std::byte* from = elements + (first + i) * kElement<kFormat>;
          __builtin_prefetch(from + 1024);
          const Floats a = load_first<kFormat>(kFloats, from, lanes);
          const Floats b =
              load_first<kFormat>(kFloats, from + kFloatLanes * kElement<kFormat>, lanes - kFloatLanes);
          even = hn::MulAdd(a, a, even);
          odd = hn::MulAdd(b, b, odd);
          largest = hn::Max(largest, hn::Max(hn::Abs(a), hn::Abs(b)));
        });
    const float square = sum_lanes(kFloats, hn::Add(even, odd));
    extent.run_square = std::max(extent.run_square, square);
    extent.square += square;
  }
  extent.largest = largest_lane(kFloats, largest);
  return extent;
}

template <Format kFormat>
digits::EncodedSlab encode_slab_as(const std::byte* elements, Index count, float scale, Pair* high,
                                   digits::LowPair* low) {
  // Adding 1.5·2^23 rounds to an integer, and leaves it in the low bits.
  const Floats high_shifter = hn::Set(kFloats, 0x1.8p23F);
  const Floats low_shifter = hn::Set(kFloats, 0x1.8p23F / digits::kLowScale);
  const Floats factor = hn::Set(kFloats, scale);
  Floats residuals = hn::Zero(kFloats);
  Floats remainders = hn::Zero(kFloats);
  const auto split = [&](Floats x) ULPGATE_INLINED {
    const Floats shifted = hn::MulAdd(x, factor, high_shifter);
    const Floats residual = hn::MulAdd(x, factor, hn::Sub(high_shifter, shifted));
    const Floats shifted_residual = hn::Add(residual, low_shifter);
    const Floats remainder = hn::Sub(residual, hn::Sub(shifted_residual, low_shifter));
    residuals = hn::MulAdd(residual, residual, residuals);
    remainders = hn::MulAdd(remainder, remainder, remainders);
    return std::array{hn::BitCast(kPairs, shifted), hn::BitCast(kPairs, shifted_residual)};
  };
  const auto join = [](Pairs a, Pairs b) ULPGATE_INLINED {
    return hn::BitCast(kPairs,
                       hn::OddEven(hn::BitCast(kDigits, hn::ShiftLeft<16>(b)), hn::BitCast(kDigits, a)));
  };
  alignas(64) std::array<Pair, kSlabPairs> low_pairs;
  std::array<std::uint8_t, kSlabPairs / 8> is_nonzero{};  // a bit for each
  for_each_step<2 * kFloatLanes>(count, [&](Index i, Index lanes) ULPGATE_INLINED {
    const std::byte* from = elements + i * kElement<kFormat>;
    const auto a = split(load_first<kFormat>(kFloats, from, lanes));
    const auto b =
        split(load_first<kFormat>(kFloats, from + kFloatLanes * kElement<kFormat>, lanes - kFloatLanes));
    hn::StoreU(join(a[0], b[0]), kPairs, high + i / 2);
    const Pairs lows = join(a[1], b[1]);
    hn::Store(lows, kPairs, &low_pairs[i / 2]);
    hn::StoreMaskBits(kPairs, hn::Ne(lows, hn::Zero(kPairs)), &is_nonzero[i / 16]);
  });
  Index low_count = 0;
  const auto words = std::bit_cast<std::array<std::uint64_t, kSlabPairs / 64>>(is_nonzero);
  for (Index word = 0; word < std::ssize(words); ++word) {
    for (std::uint64_t bits = words[word]; bits != 0; bits &= bits - 1) {
      const Index pair = 64 * word + std::countr_zero(bits);
      low[low_count++] = {low_pairs[pair], static_cast<std::uint32_t>(pair * kStripRows)};
    }
  }
  std::fill(high + ceil_div(count, 2 * kFloatLanes) * kFloatLanes, high + kSlabPairs, 0);
  return {low_count, sum_lanes(kFloats, residuals), sum_lanes(kFloats, remainders)};
}

// Transposes 4 x 4 elements of four bytes. The strides are in elements.
template <typename T>
HWY_INLINE void transpose_square(const T* from, Index from_stride, T* to, Index to_stride) {
  using Row [[gnu::vector_size(16)]] = float;
  Row rows[4];
  HWY_UNROLL(4)
  for (Index i = 0; i < 4; ++i) std::memcpy(&rows[i], from + i * from_stride, sizeof(Row));
  HWY_UNROLL(2)
  for (Index half = 0; half < 2; ++half) {
    const auto zip = [half](Row a, Row b) ULPGATE_INLINED {
      return half == 0 ? __builtin_shufflevector(a, b, 0, 4, 1, 5)
                       : __builtin_shufflevector(a, b, 2, 6, 3, 7);
    };
    const Row even = zip(rows[0], rows[2]);
    const Row odd = zip(rows[1], rows[3]);
    const Row first = __builtin_shufflevector(even, odd, 0, 4, 1, 5);
    const Row second = __builtin_shufflevector(even, odd, 2, 6, 3, 7);
    std::memcpy(to + 2 * half * to_stride, &first, sizeof(Row));
    std::memcpy(to + (2 * half + 1) * to_stride, &second, sizeof(Row));
  }
}

inline void pack_slab(const Pair* rows, digits::Slab& slab) {
  for (Index pair = 0; pair < kSlabPairs; pair += 4) {
    HWY_UNROLL(8)
    for (Index row = 0; row < kPanelRows; row += 4) {
      transpose_square(rows + row * kSlabPairs + pair, kSlabPairs,
                       slab.pairs + pair * kStripRows + get_row_offset(row), kStripRows);
    }
  }
}

constexpr Index kDigitTileTokens = kFloatLanes / 2;

// kDigitTileTokens tokens by two vectors of weight rows, for the pairs of one run.
HWY_INLINE void multiply_high_tile(const digits::Slab& tokens, Index token, const digits::Slab& weights,
                                   Index row, Range pairs, digits::PanelSums& sums) {
  IntegerSums totals[kDigitTileTokens][2] = {};
  const Pair* token_pairs = tokens.pairs + pairs.begin * kStripRows + get_row_offset(token);
  const Pair* weight_pairs = weights.pairs + pairs.begin * kStripRows + get_row_offset(row);
  HWY_UNROLL(2)
  for (const Pair* end = weight_pairs + pairs.size() * kStripRows; weight_pairs != end;
       weight_pairs += kStripRows, token_pairs += kStripRows) {
    const Pairs left = hn::Load(kPairs, weight_pairs);
    const Pairs right = hn::Load(kPairs, weight_pairs + get_row_offset(kFloatLanes));
    HWY_UNROLL(8)
    for (Index t = 0; t < kDigitTileTokens; ++t) {
      const Pairs x = hn::Set(kPairs, token_pairs[t]);
      totals[t][0] += multiply_pairs(x, left);
      totals[t][1] += multiply_pairs(x, right);
    }
  }
  constexpr hn::Half<hn::RebindToSigned<hn::ScalableTag<float>>> kHalfPairs;
  HWY_UNROLL(16)
  for (Index i = 0; i < 2 * kDigitTileTokens; ++i) {
    double* first = &sums.high[token + i / 2][row + i % 2 * kFloatLanes];
    double* second = first + kDoubleLanes;
    const Pairs total = to_pairs(totals[i / 2][i % 2]);
    hn::Store(hn::Add(hn::Load(kDoubles, first), hn::PromoteTo(kDoubles, hn::LowerHalf(kHalfPairs, total))),
              kDoubles, first);
    hn::Store(hn::Add(hn::Load(kDoubles, second), hn::PromoteTo(kDoubles, hn::UpperHalf(kHalfPairs, total))),
              kDoubles, second);
  }
}

// sums[i][j] += Σ (the low digits of row i)·(the high digits of the other's row j)
inline void multiply_low_digits(const digits::Operand& operand, const digits::Slab& other,
                                float (&sums)[kPanelRows][kPanelRows]) {
  constexpr Index kVectors = kPanelRows / kFloatLanes;
  const digits::LowPair* next = operand.low + operand.low_ends[-1];
  for (Index row = 0, row_count = operand.row_count; row < row_count; ++row) {
    IntegerSums totals[kVectors] = {};
    for (const digits::LowPair* end = operand.low + operand.low_ends[row]; next != end; ++next) {
      const Pairs low = hn::Set(kPairs, next->digits);
      const Pair* high = other.pairs + next->offset;
      HWY_UNROLL(4)
      for (Index v = 0; v < kVectors; ++v)
        totals[v] += multiply_pairs(low, hn::Load(kPairs, high + get_row_offset(v * kFloatLanes)));
    }
    HWY_UNROLL(4)
    for (Index v = 0; v < kVectors; ++v) {
      float* sum = &sums[row][v * kFloatLanes];
      hn::Store(hn::Add(hn::Load(kFloats, sum), hn::ConvertTo(kFloats, to_pairs(totals[v]))), kFloats, sum);
    }
  }
}

inline void multiply_slabs(const digits::Operand& tokens, const digits::Operand& weights, Index depth,
                           digits::PanelSums& sums) {
  const Index pair_count = ceil_div(depth, 2 * kFloatLanes) * kFloatLanes;
  multiply_low_digits(tokens, *weights.high, sums.token_low);
  for (Index row = 0; row < weights.row_count; row += 2 * kFloatLanes) {
    for (Index token = 0; token < tokens.row_count; token += kDigitTileTokens) {
      for (Index pair = 0; pair < pair_count; pair += digits::kRunDepth / 2) {
        multiply_high_tile(*tokens.high, token, *weights.high, row,
                           {pair, std::min(pair_count, pair + digits::kRunDepth / 2)}, sums);
      }
    }
  }
  multiply_low_digits(weights, *tokens.high, sums.weight_low);
}

// The center is rounded twice, and its ends once more; the remainders cover the rounding of the low sums.
template <Format kFormat>
Index finish_as(const digits::PanelSums& sums, const digits::PanelBounds& tokens, Index token_count,
                const digits::PanelBounds& weights, Index weight_count, std::byte* y, Index y_stride,
                std::int32_t* undecided) {
  alignas(64) float weight_low[kPanelRows][kPanelRows];
  for (Index n = 0; n < kPanelRows; n += 4) {
    for (Index t = 0; t < token_count; t += 4)
      transpose_square(&sums.weight_low[n][t], kPanelRows, &weight_low[t][n], kPanelRows);
  }
  Index listed = 0;
  for (Index t = 0; t < token_count; ++t) {
    const Index previous_count = listed;
    for_each_step<kFloatLanes>(weight_count, [&](Index n, Index lanes) ULPGATE_INLINED {
      const Floats high =
          hn::Combine(kFloats, hn::DemoteTo(kHalfFloats, hn::Load(kDoubles, &sums.high[t][n + kDoubleLanes])),
                      hn::DemoteTo(kHalfFloats, hn::Load(kDoubles, &sums.high[t][n])));
      const Floats low =
          hn::Add(hn::Load(kFloats, &sums.token_low[t][n]), hn::Load(kFloats, &weight_low[t][n]));
      const Floats center =
          hn::Mul(hn::MulAdd(low, hn::Set(kFloats, 1 / digits::kLowScale), high),
                  hn::Mul(hn::Set(kFloats, tokens.unit[t]), hn::Load(kFloats, weights.unit + n)));
      Floats radius = hn::Mul(hn::Abs(center), hn::Set(kFloats, 4 * kUnit32));
      radius = hn::MulAdd(hn::Set(kFloats, tokens.remainder[t]), hn::Load(kFloats, weights.norm + n), radius);
      radius = hn::MulAdd(hn::Set(kFloats, tokens.norm[t]), hn::Load(kFloats, weights.remainder + n), radius);
      radius =
          hn::MulAdd(hn::Set(kFloats, tokens.residual[t]), hn::Load(kFloats, weights.residual + n), radius);
      round_float_intervals<kFormat>(center, radius, n, lanes, y + t * y_stride * kElement<kFormat>,
                                     undecided, listed);
    });
    for (Index i = previous_count; i < listed; ++i) undecided[i] += static_cast<std::int32_t>(t * kPanelRows);
  }
  return listed;
}

inline digits::RowExtent measure_row(Format format, const std::byte* elements, Index count) {
  return ULPGATE_FOR_16_BITS(measure_row_as, format, elements, count);
}

inline digits::EncodedSlab encode_slab(Format format, const std::byte* elements, Index count, float scale,
                                       Pair* high, digits::LowPair* low) {
  return ULPGATE_FOR_16_BITS(encode_slab_as, format, elements, count, scale, high, low);
}

inline Index finish_panels(Format format, const digits::PanelSums& sums, const digits::PanelBounds& tokens,
                           Index token_count, const digits::PanelBounds& weights, Index weight_count,
                           std::byte* y, Index y_stride, std::int32_t* undecided) {
  return ULPGATE_FOR_16_BITS(finish_as, format, sums, tokens, token_count, weights, weight_count, y, y_stride,
                             undecided);
}

constexpr digits::Routines kDigitRoutineTable = {measure_row, encode_slab, pack_slab, multiply_slabs,
                                                 finish_panels};
constexpr const digits::Routines* kDigitRoutines = &kDigitRoutineTable;

#else

constexpr const digits::Routines* kDigitRoutines = nullptr;

#endif
