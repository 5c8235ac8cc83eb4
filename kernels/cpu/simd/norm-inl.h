// The passes of a norm. Included by simd.cpp, once for each instruction set.

template <Format kFormat, bool kWithSum>
Moments get_moments(const std::byte* elements, Index count) {
  constexpr Index kVectors = kWithSum ? 2 : 4;  // enough to hide the latency
  constexpr Index kChains = kVectors * kHalves;
  Doubles sums[kChains];
  Doubles squares[kChains];
  HWY_UNROLL(8)
  for (Index j = 0; j < kChains; ++j) sums[j] = squares[j] = hn::Zero(kDoubles);
  for_each_step<kVectors * kFloatLanes>(count, [&](Index i, Index present) ULPGATE_INLINED {
    HWY_UNROLL(4)
    for (Index v = 0; v < kVectors; ++v) {
      const Index first = v * kFloatLanes;
      if (first >= present) break;
      const auto x =
          load_first<kFormat>(kFloats, elements + (i + first) * kElement<kFormat>, present - first);
      for_each_widened(x, [&](Index h, Doubles half) ULPGATE_INLINED {
        const Index j = v * kHalves + h;
        if constexpr (kWithSum) sums[j] = hn::Add(sums[j], half);
        squares[j] = hn::MulAdd(half, half, squares[j]);
      });
    }
  });
  HWY_UNROLL(8)
  for (Index j = kChains - 1; j > 0; --j) {
    sums[(j - 1) / 2] = hn::Add(sums[(j - 1) / 2], sums[j]);
    squares[(j - 1) / 2] = hn::Add(squares[(j - 1) / 2], squares[j]);
  }
  return {kWithSum ? sum_lanes(kDoubles, sums[0]) : 0, sum_lanes(kDoubles, squares[0])};
}

template <Format kFormat>
Moments moments_as(const std::byte* elements, Index count, bool with_sum) {
  return with_sum ? get_moments<kFormat, true>(elements, count)
                  : get_moments<kFormat, false>(elements, count);
}

inline Moments moments(Format format, const std::byte* elements, Index count, bool with_sum) {
  return ULPGATE_FOR_FORMAT(moments_as, format, elements, count, with_sum);
}

// With u = 2^-24, the mean m and the reciprocal root r are within u/16, and u more once they are fp32.
// z = (x - m)·r and y = z·g + b take three roundings before the last, so y lies within
//   |g|·(4.1u·|z| + 1.1u·|m|·r + the mean's own error) + u·|y|,
// and the radius adds u·|y| for its ends. A product that underflows loses at most 2^-150, times |g|; the
// floor covers that, and keeps an exact zero, whose sign matters, out of this tier.
template <Format kFormat>
Index norm_fp32_as(const NormGroup& group, const std::byte* x, std::byte* y, std::int32_t* undecided) {
  const Scaling& scaling = group.scaling;
  const float* gain = group.gain;
  const float* bias = group.bias;
  Index listed = 0;
  if (gain == nullptr) {
    // x·r alone, with r moved out by 1.1u for its own error and u for the product's. A product that
    // underflows may be rounded onto a tie, but not across one.
    const auto less = hn::Set(kFloats, static_cast<float>(scaling.root * (1 - 2.2 * kUnit32)));
    const auto more = hn::Set(kFloats, static_cast<float>(scaling.root * (1 + 2.2 * kUnit32)));
    for_each_step<kFloatLanes>(group.count, [&](Index i, Index lanes) ULPGATE_INLINED {
      const auto value = load_first<kFormat>(kFloats, x + i * kElement<kFormat>, lanes);
      round_interval_ends<kFormat>(hn::Mul(value, less), hn::Mul(value, more), i, lanes, y, undecided,
                                   listed);
    });
    return listed;
  }
  const auto m = hn::Set(kFloats, static_cast<float>(scaling.mean));
  const auto r = hn::Set(kFloats, static_cast<float>(scaling.root));
  const auto floor = hn::Set(kFloats, 0x1p-120F);
  const auto relative = hn::Set(kFloats, 4.2F * kUnit32);
  const auto absolute = hn::Set(
      kFloats, static_cast<float>(1.1 * (kUnit32 * std::abs(scaling.mean) * scaling.root + scaling.absolute) +
                                  0x1p-100));
  for_each_step<kFloatLanes>(group.count, [&](Index i, Index lanes) ULPGATE_INLINED {
    const auto z = hn::Mul(hn::Sub(load_first<kFormat>(kFloats, x + i * kElement<kFormat>, lanes), m), r);
    const auto g = hn::LoadU(kFloats, gain + i);
    const auto result = hn::MulAdd(z, g, hn::LoadU(kFloats, bias + i));
    const auto own = hn::MulAdd(hn::Abs(result), hn::Set(kFloats, 2.1F * kUnit32), floor);
    const auto radius = hn::MulAdd(hn::Abs(g), hn::MulAdd(hn::Abs(z), relative, absolute), own);
    round_float_intervals<kFormat>(result, radius, i, lanes, y, undecided, listed);
  });
  return listed;
}

inline Index norm_fp32(Format format, const NormGroup& group, const std::byte* x, std::byte* y,
                       std::int32_t* undecided) {
  return ULPGATE_FOR_16_BITS(norm_fp32_as, format, group, x, y, undecided);
}

// The scaling's errors have room for the product and the ends; the bias adds the sum's and the ends'.
template <Format kFormat>
Index norm_fp64_as(const NormGroup& group, const double* x, float* y, std::int32_t* undecided) {
  const auto [count, scaling, gain, bias] = group;
  Index listed = 0;
  for (Index i = 0; i < count; i += kDoubleLanes) {
    const auto z = hn::Mul(hn::Sub(hn::LoadU(kDoubles, x + i), hn::Set(kDoubles, scaling.mean)),
                           hn::Set(kDoubles, scaling.root));
    auto center = z;
    auto radius =
        hn::MulAdd(hn::Abs(z), hn::Set(kDoubles, scaling.relative), hn::Set(kDoubles, scaling.absolute));
    if (gain != nullptr) {
      const auto g = hn::PromoteTo(kDoubles, hn::LoadU(kHalfFloats, gain + i));
      const auto b = hn::PromoteTo(kDoubles, hn::LoadU(kHalfFloats, bias + i));
      center = hn::MulAdd(z, g, b);
      radius = hn::MulAdd(hn::Abs(g), radius, hn::Mul(hn::Abs(b), hn::Set(kDoubles, 4 * kUnit64)));
    }
    const auto agree = round_ends<kFormat>(hn::Sub(center, radius), high_end(center, radius), y + i);
    list_lanes(kDoubles, hn::Not(agree), i, count, undecided, listed);
  }
  return listed;
}

inline Index norm_fp64(Format format, const NormGroup& group, const double* x, float* y,
                       std::int32_t* undecided) {
  return ULPGATE_FOR_FORMAT(norm_fp64_as, format, group, x, y, undecided);
}
