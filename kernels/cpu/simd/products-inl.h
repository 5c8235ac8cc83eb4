// Sums of products in fp64, where the product of two fp32 numbers is exact. Included by simd.cpp, once
// for each instruction set.

template <Format kFormat>
void dot_rows_as(const std::byte* const* rows, const double* x, Index count, Totals* totals) {
  constexpr Index kStep = 2 * kDoubleLanes;

  constexpr Index kPrefetchedBytes = 1024;  // the hardware's prefetcher stops at each page
  Doubles even[kDotRows];
  Doubles odd[kDotRows];
  hn::Vec<decltype(kHalfFloats)> top[kDotRows];
  for (Index r = 0; r < kDotRows; ++r) {
    even[r] = odd[r] = hn::Zero(kDoubles);
    top[r] = hn::Zero(kHalfFloats);
  }
  Index k = 0;
  for (; k + kStep <= count; k += kStep) {
    HWY_UNROLL(4)
    for (Index r = 0; r < kDotRows; ++r) {
      const std::byte* elements = rows[r] + k * kElement<kFormat>;
      __builtin_prefetch(elements + kPrefetchedBytes);
      const auto first = load_elements<kFormat>(kHalfFloats, elements);
      const auto second = load_elements<kFormat>(kHalfFloats, elements + kDoubleLanes * kElement<kFormat>);
      even[r] = hn::MulAdd(hn::PromoteTo(kDoubles, first), hn::LoadU(kDoubles, x + k), even[r]);
      odd[r] = hn::MulAdd(hn::PromoteTo(kDoubles, second), hn::LoadU(kDoubles, x + k + kDoubleLanes), odd[r]);
      top[r] = hn::Max(top[r], hn::Max(hn::Abs(first), hn::Abs(second)));
    }
  }
  HWY_UNROLL(4)
  for (Index r = 0; r < kDotRows; ++r) {
    for (Index i = k; i < count; i += kDoubleLanes) {
      const auto last = load_first<kFormat>(kHalfFloats, rows[r] + i * kElement<kFormat>, count - i);
      even[r] = hn::MulAdd(hn::PromoteTo(kDoubles, last), hn::LoadU(kDoubles, x + i), even[r]);
      top[r] = hn::Max(top[r], hn::Abs(last));
    }
    totals[r] = {sum_lanes(kDoubles, hn::Add(even[r], odd[r])), largest_lane(kHalfFloats, top[r])};
  }
}

inline void dot_rows(Format format, const std::byte* const* rows, const double* x, Index count,
                     Totals* totals) {
  ULPGATE_FOR_FORMAT(dot_rows_as, format, rows, x, count, totals);
}

// Three quarters of the vector registers hold sums.
constexpr Index kTileRows = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 12 : 6;
constexpr Index kTileTokens = 2 * kDoubleLanes;

inline void gemm_tile(const double* weights, const double* x, Index depth, double* sums, Index stride) {
  Doubles left[kTileRows];
  Doubles right[kTileRows];
  HWY_UNROLL(12)
  for (Index r = 0; r < kTileRows; ++r) left[r] = right[r] = hn::Zero(kDoubles);
  for (Index k = 0; k < depth; ++k) {
    // The next panel follows this one, and is still far from the core.
    __builtin_prefetch(x + (k + kTileDepth) * kTileTokens, 0, 2);
    const auto x_left = hn::LoadU(kDoubles, x + k * kTileTokens);
    const auto x_right = hn::LoadU(kDoubles, x + k * kTileTokens + kDoubleLanes);
    HWY_UNROLL(12)
    for (Index r = 0; r < kTileRows; ++r) {
      const auto weight = hn::Set(kDoubles, weights[r * kTileDepth + k]);
      left[r] = hn::MulAdd(weight, x_left, left[r]);
      right[r] = hn::MulAdd(weight, x_right, right[r]);
    }
  }
  HWY_UNROLL(12)
  for (Index r = 0; r < kTileRows; ++r) {
    double* row = sums + r * stride;
    hn::StoreU(hn::Add(hn::LoadU(kDoubles, row), left[r]), kDoubles, row);
    hn::StoreU(hn::Add(hn::LoadU(kDoubles, row + kDoubleLanes), right[r]), kDoubles, row + kDoubleLanes);
  }
}

// k·v as a sum of one term: an exact zero is +0, while one that underflows keeps its sign.
HWY_INLINE Floats lone_product(Floats k, Floats v) {
  const auto zero = hn::Zero(kFloats);
  if constexpr (HWY_NATIVE_FMA != 0) return hn::MulAdd(k, v, zero);
  const auto product = hn::Mul(k, v);
  return hn::IfThenElse(hn::Or(hn::Eq(k, zero), hn::Eq(v, zero)), hn::Add(product, zero), product);
}

inline void recurrence_step(const RecurrenceStep& step) {
  const auto [size, key, value, decay, bonus, receptance, state, read, sums, largest] = step;
  const Index stride = padded(size);
  for (Index j = 0; j < size; j += kFloatLanes) {
    const auto v = hn::LoadU(kFloats, value + j);
    Doubles sum[kHalves];
    for (Doubles& half : sum) half = hn::Zero(kDoubles);
    auto top = hn::Zero(kFloats);
    for (Index i = 0, element = j; i < size; ++i, element += stride) {
      const auto a = lone_product(hn::Set(kFloats, key[i]), v);
      const auto s = hn::LoadU(kFloats, state + element);
      hn::StoreU(hn::Add(a, hn::Mul(hn::Set(kFloats, decay[i]), s)), kFloats, state + element);
      if (bonus == nullptr) continue;
      const auto seen = hn::Add(hn::Mul(hn::Set(kFloats, bonus[i]), a), s);
      hn::StoreU(seen, kFloats, read + element);
      top = hn::Max(top, hn::Abs(seen));
      const auto r = hn::Set(kDoubles, receptance[i]);
      for_each_widened(seen,
                       [&](Index h, Doubles half) ULPGATE_INLINED { sum[h] = hn::MulAdd(r, half, sum[h]); });
    }
    double* const own_sums = sums + j;
    double* const own_largest = largest + j;
    for_each_widened(top, [&](Index h, Doubles half) ULPGATE_INLINED {
      hn::StoreU(sum[h], kDoubles, own_sums + h * kDoubleLanes);
      hn::StoreU(half, kDoubles, own_largest + h * kDoubleLanes);
    });
  }
}
