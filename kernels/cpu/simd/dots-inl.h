// Dot products of 16-bit rows, with products in fp32. Included by simd.cpp, once for each instruction set.

template <Format kFormat, bool kWithSquares>
HWY_INLINE void add_row_chains(const std::byte* const* rows, const float* x, Index count, double* sums,
                               float* squares) {
  constexpr Index kPrefetchedBytes = 1024;  // the hardware's prefetcher stops at each page
  Doubles totals[kDotRows];
  Floats norms[kDotRows];
  HWY_UNROLL(4)
  for (Index r = 0; r < kDotRows; ++r) {
    totals[r] = hn::Zero(kDoubles);
    norms[r] = hn::Zero(kFloats);
  }
  for_each_step<kChainLength * kFloatLanes>(count, [&](Index first, Index length) ULPGATE_INLINED {
    Floats chains[kDotRows];
    HWY_UNROLL(4)
    for (Floats& chain : chains) chain = hn::Zero(kFloats);
    HWY_UNROLL(8)
    for (Index i = 0; i < length; i += kFloatLanes) {
      const Floats token = hn::LoadU(kFloats, x + first + i);
      HWY_UNROLL(4)
      for (Index r = 0; r < kDotRows; ++r) {
        const std::byte* elements = rows[r] + (first + i) * kElement<kFormat>;
        const Floats w = load_first<kFormat>(kFloats, elements, length - i);
        chains[r] = hn::MulAdd(w, token, chains[r]);
        if constexpr (kWithSquares) {
          if (i % 32 == 0) __builtin_prefetch(elements + kPrefetchedBytes);
          norms[r] = hn::MulAdd(w, w, norms[r]);
        }
      }
    }
    HWY_UNROLL(4)
    for (Index r = 0; r < kDotRows; ++r) totals[r] = add_widened(totals[r], chains[r]);
  });
  HWY_UNROLL(4)
  for (Index r = 0; r < kDotRows; ++r) {
    sums[r] = sum_lanes(kDoubles, totals[r]);
    if constexpr (kWithSquares) squares[r] = sum_lanes(kFloats, norms[r]);
  }
}

template <Format kFormat>
void dot_rows_fp32_as(const std::byte* const* rows, const float* x, Index count, double* sums,
                      float* squares) {
  squares != nullptr ? add_row_chains<kFormat, true>(rows, x, count, sums, squares)
                     : add_row_chains<kFormat, false>(rows, x, count, sums, squares);
}

inline void dot_rows_fp32(Format format, const std::byte* const* rows, const float* x, Index count,
                          double* sums, float* squares) {
  ULPGATE_FOR_16_BITS(dot_rows_fp32_as, format, rows, x, count, sums, squares);
}

template <Format kFormat>
DotTotals dot_fp64_as(const std::byte* a, const std::byte* b, Index count) {
  Doubles sums[2] = {hn::Zero(kDoubles), hn::Zero(kDoubles)};
  Floats magnitudes = hn::Zero(kFloats);
  for_each_step<2 * kFloatLanes>(count, [&](Index first, Index length) ULPGATE_INLINED {
    Floats sizes[2];
    HWY_UNROLL(2)
    for (Index i = 0; i < 2; ++i) {
      const Index offset = (first + i * kFloatLanes) * kElement<kFormat>;
      const Floats products = hn::Mul(load_first<kFormat>(kFloats, a + offset, length - i * kFloatLanes),
                                      load_first<kFormat>(kFloats, b + offset, length - i * kFloatLanes));
      sums[i] = add_widened(sums[i], products);
      sizes[i] = hn::Abs(products);
    }
    magnitudes = hn::Add(magnitudes, hn::Add(sizes[0], sizes[1]));
  });
  return {sum_lanes(kDoubles, hn::Add(sums[0], sums[1])), sum_lanes(kFloats, magnitudes)};
}

inline DotTotals dot_fp64(Format format, const std::byte* a, const std::byte* b, Index count) {
  return ULPGATE_FOR_16_BITS(dot_fp64_as, format, a, b, count);
}
