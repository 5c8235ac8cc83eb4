// Loading, storing and rounding vectors. Included by simd.cpp, once for each instruction set.

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<double> kDoubles;
constexpr hn::Rebind<float, hn::ScalableTag<double>> kHalfFloats;
constexpr hn::RebindToUnsigned<hn::ScalableTag<float>> kBits32;
constexpr hn::RebindToUnsigned<hn::ScalableTag<double>> kBits64;
constexpr hn::Rebind<std::uint16_t, hn::ScalableTag<float>> kElements;
using RawTensor = hn::Vec<hn::Rebind<std::uint16_t, hn::ScalableTag<float>>>;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Doubles = hn::Vec<hn::ScalableTag<double>>;
constexpr Index kFloatLanes = hn::MaxLanes(kFloats);
constexpr Index kDoubleLanes = hn::MaxLanes(kDoubles);

// Highway's emulation of fp16 has no infinities or NaNs, so only F16C's conversions are taken from it.
constexpr bool kHasF16c = HWY_ARCH_X86 != 0 && HWY_TARGET <= HWY_AVX2;
constexpr bool kIsEmulated = HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128;

// Calls the instance of the template `name` for a format given at run time.
#undef ULPGATE_FOR_FORMAT
#define ULPGATE_FOR_FORMAT(name, format, ...)                   \
  ((format) == Format::bf16   ? name<Format::bf16>(__VA_ARGS__) \
   : (format) == Format::fp16 ? name<Format::fp16>(__VA_ARGS__) \
                              : name<Format::fp32>(__VA_ARGS__))
#undef ULPGATE_FOR_16_BITS
#define ULPGATE_FOR_16_BITS(name, format, ...) \
  ((format) == Format::bf16 ? name<Format::bf16>(__VA_ARGS__) : name<Format::fp16>(__VA_ARGS__))

template <Format kFormat>
constexpr Index kElement = get_storage(kFormat).byte_count;

template <Format kFormat, class D>
HWY_INLINE hn::Vec<D> load_elements(D d, const std::byte* elements) {
  const hn::RebindToUnsigned<D> wide;
  const hn::Rebind<std::uint16_t, D> narrow;
  if constexpr (kFormat == Format::fp32) {
    return hn::LoadU(d, reinterpret_cast<const float*>(elements));
  } else if constexpr (kFormat == Format::fp16 && kHasF16c) {
    return hn::PromoteTo(
        d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(), reinterpret_cast<const hwy::float16_t*>(elements)));
  } else {
    const auto bits =
        hn::PromoteTo(wide, hn::LoadU(narrow, reinterpret_cast<const std::uint16_t*>(elements)));
    const auto top = hn::BitCast(d, hn::ShiftLeft<16>(bits));
    if constexpr (kFormat == Format::bf16) return top;
    // In an fp32's fields, an fp16 is 2^112 too small, subnormal or not.
    const auto fields = hn::BitCast(d, hn::ShiftLeft<13>(hn::And(bits, hn::Set(wide, 0x7fff))));
    const auto magnitude = hn::Mul(fields, hn::Set(d, 0x1p112F));
    const auto special = hn::Or(magnitude, hn::BitCast(d, hn::Set(wide, 0x7f800000)));
    return hn::CopySignToAbs(hn::IfThenElse(hn::Lt(magnitude, hn::Set(d, 0x1p16F)), magnitude, special), top);
  }
}

// The first `count` elements, and +0 in the other lanes.
template <Format kFormat, class D>
HWY_INLINE hn::Vec<D> load_first(D d, const std::byte* elements, Index count) {
  if (HWY_LIKELY(count >= static_cast<Index>(hn::MaxLanes(d)))) return load_elements<kFormat>(d, elements);
  alignas(64) std::array<std::byte, 64> copy{};
  if (count > 0) std::memcpy(copy.data(), elements, count * kElement<kFormat>);
  return load_elements<kFormat>(d, copy.data());
}

// To nearest even; the result is still an fp32.
template <Format kFormat>
HWY_INLINE Floats round_floats(Floats x) {
  if constexpr (kFormat == Format::fp32) {
    return x;
  } else if constexpr (kFormat == Format::bf16) {
    // Adding just under half a step, or half a step if the last kept bit is odd, carries when it should.
    const auto bits = hn::BitCast(kBits32, x);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kBits32, 1));
    const auto sum = hn::Add(hn::Add(bits, hn::Set(kBits32, 0x7fff)), odd);
    const auto rounded = hn::BitCast(kFloats, hn::And(sum, hn::Set(kBits32, 0xffff0000)));
    return hn::IfThenElse(hn::IsNaN(x), hn::BitCast(kFloats, hn::Set(kBits32, 0x7fc00000)), rounded);
  } else if constexpr (kHasF16c) {
    return hn::PromoteTo(kFloats, hn::DemoteTo(hn::Rebind<hwy::float16_t, hn::ScalableTag<float>>(), x));
  } else {
    const auto magnitude = hn::Abs(x);
    const auto binade = hn::And(magnitude, hn::Inf(kFloats));
    const auto shifter = hn::Mul(hn::Max(binade, hn::Set(kFloats, 0x1p-14F)), hn::Set(kFloats, 0x1p13F));
    const auto rounded = hn::Sub(hn::Add(magnitude, shifter), shifter);
    return hn::CopySign(
        hn::IfThenElse(hn::Ge(magnitude, hn::Set(kFloats, 65520.0F)), hn::Inf(kFloats), rounded), x);
  }
}

// The elements of a 16-bit format, rounded to nearest even.
template <Format kFormat>
HWY_INLINE RawTensor to_elements(Floats x) {
  if constexpr (kFormat == Format::fp16 && kHasF16c) {
    return hn::BitCast(kElements, hn::DemoteTo(hn::Rebind<hwy::float16_t, hn::ScalableTag<float>>(), x));
  } else {
    const Floats rounded = round_floats<kFormat>(x);
    auto bits = hn::ShiftRight<16>(hn::BitCast(kBits32, rounded));
    if constexpr (kFormat == Format::fp16) {
      const auto fields =
          hn::ShiftRight<13>(hn::BitCast(kBits32, hn::Mul(hn::Abs(rounded), hn::Set(kFloats, 0x1p-112F))));
      bits = hn::Or(hn::And(bits, hn::Set(kBits32, 0x8000)), hn::And(fields, hn::Set(kBits32, 0x7fff)));
    }
    return hn::TruncateTo(kElements, bits);
  }
}

template <Format kFormat>
HWY_INLINE void store_elements(Floats x, std::byte* elements) {
  if constexpr (kFormat == Format::fp32) {
    hn::StoreU(x, kFloats, reinterpret_cast<float*>(elements));
  } else {
    hn::StoreU(to_elements<kFormat>(x), kElements, reinterpret_cast<std::uint16_t*>(elements));
  }
}

template <Format kFormat>
HWY_INLINE void store_first(Floats x, std::byte* elements, Index count) {
  if (HWY_LIKELY(count >= kFloatLanes)) return store_elements<kFormat>(x, elements);
  alignas(64) std::array<std::byte, 64> copy{};
  store_elements<kFormat>(x, copy.data());
  std::memcpy(elements, copy.data(), count * kElement<kFormat>);
}

// Calls visit(first, lanes) for each step of a row. Inlined, all but the last have a constant `lanes`.
template <Index kStep, typename Visit>
HWY_INLINE void for_each_step(Index count, const Visit& visit) {
  Index first = 0;
  for (; first + kStep <= count; first += kStep) visit(first, kStep);
  if (first < count) visit(first, count - first);
}
#undef ULPGATE_INLINED
#define ULPGATE_INLINED HWY_ATTR __attribute__((always_inline))

constexpr Index kHalves = kFloatLanes / kDoubleLanes;

// Calls visit(h, half) with each half of x in fp64.
template <typename Visit>
HWY_INLINE void for_each_widened(Floats x, const Visit& visit) {
  alignas(64) std::array<float, kFloatLanes> lanes;
  hn::Store(x, kFloats, lanes.data());
  HWY_UNROLL(2)
  for (Index h = 0; h < kHalves; ++h)
    visit(h, hn::PromoteTo(kDoubles, hn::LoadU(kHalfFloats, lanes.data() + h * kDoubleLanes)));
}

HWY_INLINE Doubles add_widened(Doubles total, Floats x) {
  for_each_widened(x, [&](Index, Doubles half) ULPGATE_INLINED { total = hn::Add(total, half); });
  return total;
}

template <Format kFormat>
void to_float_as(const std::byte* elements, Index count, float* out) {
  Index i = 0;
  for (; i + kFloatLanes <= count; i += kFloatLanes)
    hn::StoreU(load_elements<kFormat>(kFloats, elements + i * kElement<kFormat>), kFloats, out + i);
  for (; i < padded(count); i += kFloatLanes) {
    hn::StoreU(load_first<kFormat>(kFloats, elements + i * kElement<kFormat>, count - i), kFloats, out + i);
  }
}

template <Format kFormat>
void to_double_as(const std::byte* elements, Index count, double* out) {
  Index i = 0;
  for (; i + kDoubleLanes <= count; i += kDoubleLanes) {
    hn::StoreU(hn::PromoteTo(kDoubles, load_elements<kFormat>(kHalfFloats, elements + i * kElement<kFormat>)),
               kDoubles, out + i);
  }
  for (; i < padded(count); i += kDoubleLanes) {
    hn::StoreU(hn::PromoteTo(kDoubles,
                             load_first<kFormat>(kHalfFloats, elements + i * kElement<kFormat>, count - i)),
               kDoubles, out + i);
  }
}

template <Format kFormat>
void from_float_as(const float* values, Index count, std::byte* elements) {
  for_each_step<kFloatLanes>(count, [=](Index i, Index lanes) ULPGATE_INLINED {
    store_first<kFormat>(hn::LoadU(kFloats, values + i), elements + i * kElement<kFormat>, lanes);
  });
}

inline void to_float(Format format, const std::byte* elements, Index count, float* out) {
  ULPGATE_FOR_FORMAT(to_float_as, format, elements, count, out);
}

inline void to_double(Format format, const std::byte* elements, Index count, double* out) {
  ULPGATE_FOR_FORMAT(to_double_as, format, elements, count, out);
}

inline void from_float(Format format, const float* values, Index count, std::byte* elements) {
  ULPGATE_FOR_FORMAT(from_float_as, format, values, count, elements);
}
