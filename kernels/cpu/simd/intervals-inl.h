// Rounds both ends of intervals, and lists those that disagree. Included by simd.cpp, once for each
// instruction set.

// Appends `first` plus the index of each true lane, up to `end`.
template <class D>
HWY_INLINE void list_lanes(D d, hn::Mask<D> mask, Index first, Index end, std::int32_t* list, Index& listed) {
  if (HWY_LIKELY(hn::AllFalse(d, mask))) return;
  std::array<std::uint8_t, 8> bytes{};
  hn::StoreMaskBits(d, mask, bytes.data());
  for (auto bits = std::bit_cast<std::uint64_t>(bytes); bits != 0; bits &= bits - 1) {
    const Index lane = first + std::countr_zero(bits);
    if (lane < end) list[listed++] = static_cast<std::int32_t>(lane);
  }
}

// Highway's emulation of this saturates, where IEEE 754 overflows to infinity.
HWY_INLINE void store_as_floats(Doubles x, float* out) {
  if constexpr (kIsEmulated) {
    alignas(64) std::array<double, kDoubleLanes> lanes{};
    hn::Store(x, kDoubles, lanes.data());
    for (Index i = 0; i < kDoubleLanes; ++i) out[i] = static_cast<float>(lanes[i]);
  } else {
    hn::StoreU(hn::DemoteTo(kHalfFloats, x), kHalfFloats, out);
  }
}

// As nearest() in rounding.h.
template <Format kFormat>
HWY_INLINE Doubles round_doubles(Doubles x) {
  const auto magnitude = hn::Abs(x);
  const auto binade = hn::Min(hn::And(x, hn::Inf(kDoubles)),
                              hn::Set(kDoubles, power_of_two(get_value_set(kFormat).max_exponent)));
  const auto shifter = hn::Mul(hn::Max(binade, hn::Set(kDoubles, get_min_normal(kFormat))),
                               hn::Set(kDoubles, power_of_two(53 - get_value_set(kFormat).precision)));
  const auto rounded = hn::Sub(hn::Add(magnitude, shifter), shifter);
  return hn::CopySign(
      hn::IfThenElse(hn::Gt(rounded, hn::Set(kDoubles, get_max_finite(kFormat))), hn::Inf(kDoubles), rounded),
      x);
}

// Stores what the low ends round to, and returns the lanes whose ends round alike.
template <Format kFormat>
HWY_INLINE hn::Mask<hn::ScalableTag<double>> round_ends(Doubles low, Doubles high, float* out) {
  if constexpr (kFormat == Format::fp32 && !kIsEmulated) {
    low = hn::PromoteTo(kDoubles, hn::DemoteTo(kHalfFloats, low));
    high = hn::PromoteTo(kDoubles, hn::DemoteTo(kHalfFloats, high));
  } else {
    low = round_doubles<kFormat>(low);
    high = round_doubles<kFormat>(high);
  }
  store_as_floats(low, out);
  return hn::RebindMask(kDoubles, hn::Eq(hn::BitCast(kBits64, low), hn::BitCast(kBits64, high)));
}

// center + radius, which keeps the sign of an exact zero.
HWY_INLINE Doubles high_end(Doubles center, Doubles radius) {
  return hn::Neg(hn::Sub(hn::Neg(center), radius));
}

template <Format kFormat>
Index round_intervals_as(const Estimates& in, float* out, std::int32_t* undecided) {
  const auto [centers, radii, factor, count, through_fp32] = in;
  Index listed = 0;
  for (Index i = 0; i < count; i += kDoubleLanes) {
    const auto center = hn::LoadU(kDoubles, centers + i);
    const auto size = radii == nullptr ? hn::Abs(center) : hn::LoadU(kDoubles, radii + i);
    const auto radius = hn::IfThenElseZero(hn::IsFinite(center), hn::Mul(size, hn::Set(kDoubles, factor)));
    auto low = hn::Sub(center, radius);
    auto high = high_end(center, radius);
    if (through_fp32) {
      low = round_doubles<Format::fp32>(low);
      high = round_doubles<Format::fp32>(high);
    }
    const auto agree = hn::AndNot(hn::IsNaN(low), round_ends<kFormat>(low, high, out + i));
    list_lanes(kDoubles, hn::AndNot(agree, hn::IsFinite(center)), i, count, undecided, listed);
  }
  return listed;
}

inline Index round_all_intervals(Format format, const Estimates& estimates, float* out,
                                 std::int32_t* undecided) {
  return ULPGATE_FOR_FORMAT(round_intervals_as, format, estimates, out, undecided);
}

// The same in fp32, into the elements of a 16-bit format: `lanes` of them, from `first` on. Each result lies
// strictly between its ends, or both are its own zero; none is NaN. In bf16, where `one` is the end nearer
// to zero, an end on a tie need not be strict: it is rounded away from the other.
template <Format kFormat>
HWY_INLINE void round_interval_ends(Floats one, Floats other, Index first, Index lanes, std::byte* y,
                                    std::int32_t* undecided, Index& listed) {
  RawTensor elements;
  if constexpr (kFormat == Format::bf16) {
    const auto rounded = hn::ShiftRight<16>(hn::Add(hn::BitCast(kBits32, one), hn::Set(kBits32, 0x7fff)));
    const auto beyond = hn::ShiftRight<16>(hn::Add(hn::BitCast(kBits32, other), hn::Set(kBits32, 0x8000)));
    list_lanes(kBits32, hn::Ne(rounded, beyond), first, first + lanes, undecided, listed);
    elements = hn::TruncateTo(kElements, rounded);
  } else {
    elements = to_elements<kFormat>(one);
    list_lanes(kElements, hn::Ne(elements, to_elements<kFormat>(other)), first, first + lanes, undecided,
               listed);
  }
  std::array<std::uint16_t, kFloatLanes> copy;
  auto* own = reinterpret_cast<std::uint16_t*>(y) + first;
  hn::StoreU(elements, kElements, lanes == kFloatLanes ? own : copy.data());
  if (lanes < kFloatLanes) std::copy_n(copy.data(), lanes, own);
}

// The radius must be positive, with 2^-24·|center| to spare for the rounding of the ends.
template <Format kFormat>
HWY_INLINE void round_float_intervals(Floats center, Floats radius, Index first, Index lanes, std::byte* y,
                                      std::int32_t* undecided, Index& listed) {
  round_interval_ends<kFormat>(hn::Sub(center, radius), hn::Add(center, radius), first, lanes, y, undecided,
                               listed);
}
