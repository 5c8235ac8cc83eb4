// Elementwise steps and the exponential. Included by simd.cpp, once for each instruction set.

template <Scalar kOp>
HWY_INLINE Floats in_fp32(Floats a, Floats b) {
  if constexpr (kOp == Scalar::negate) return hn::Neg(a);
  if constexpr (kOp == Scalar::add) return hn::Add(a, b);
  if constexpr (kOp == Scalar::subtract) return hn::Sub(a, b);
  if constexpr (kOp == Scalar::multiply) return hn::Mul(a, b);
  if constexpr (kOp == Scalar::divide) return hn::Div(a, b);
  if constexpr (kOp == Scalar::max) {
    // Of two equal numbers, the sign bit survives only if both have it.
    const auto larger = hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
    return hn::IfThenElse(hn::Eq(a, b), hn::And(a, b), larger);
  }
  return a;
}

// A tie is not a number of the format, and has no bit below the one after the format's last.
template <Format kFormat>
HWY_INLINE hn::Mask<hn::ScalableTag<float>> may_be_tie(Floats x, Floats rounded) {
  const auto low_bits =
      hn::And(hn::BitCast(kBits32, x),
              hn::Set(kBits32, (1U << (23 - std::min(23, get_value_set(kFormat).precision))) - 1));
  return hn::AndNot(hn::Eq(x, rounded), hn::RebindMask(kFloats, hn::Eq(low_bits, hn::Zero(kBits32))));
}

template <Scalar kOp, Format kFormat>
bool arithmetic_loop(const float* a, const float* b, Index count, float* out, bool watch_ties) {
  auto ties = hn::FirstN(kFloats, 0);
  for (Index i = 0; i < count; i += kFloatLanes) {
    const Floats result = in_fp32<kOp>(hn::LoadU(kFloats, a + i), hn::LoadU(kFloats, b + i));
    const Floats rounded = round_floats<kFormat>(result);
    if (watch_ties) ties = hn::Or(ties, may_be_tie<kFormat>(result, rounded));
    hn::StoreU(rounded, kFloats, out + i);
  }
  return !hn::AllFalse(kFloats, ties);
}

template <Format kFormat>
bool arithmetic_as(Scalar op, const float* a, const float* b, Index count, float* out, bool watch_ties) {
  switch (op) {
    case Scalar::negate: return arithmetic_loop<Scalar::negate, kFormat>(a, b, count, out, false);
    case Scalar::add: return arithmetic_loop<Scalar::add, kFormat>(a, b, count, out, watch_ties);
    case Scalar::subtract: return arithmetic_loop<Scalar::subtract, kFormat>(a, b, count, out, watch_ties);
    case Scalar::square:
    case Scalar::multiply: return arithmetic_loop<Scalar::multiply, kFormat>(a, b, count, out, watch_ties);
    case Scalar::divide: return arithmetic_loop<Scalar::divide, kFormat>(a, b, count, out, watch_ties);
    case Scalar::max: return arithmetic_loop<Scalar::max, kFormat>(a, b, count, out, false);
    case Scalar::cast: return arithmetic_loop<Scalar::cast, kFormat>(a, b, count, out, false);
    case Scalar::exp:
    case Scalar::sigmoid:
    case Scalar::silu:
    case Scalar::gelu:
    case Scalar::gelu_tanh:
    case Scalar::tanh:
    case Scalar::cos:
    case Scalar::sin:
    case Scalar::log:
    case Scalar::log1p:
    case Scalar::expm1:
    case Scalar::sqrt:
    case Scalar::rsqrt:
    case Scalar::erf:
    case Scalar::floor:
    case Scalar::rint:
    case Scalar::binade:
    case Scalar::pow: break;
  }
  std::unreachable();
}

inline bool arithmetic(Scalar op, Format format, const float* a, const float* b, Index count, float* out,
                       bool watch_ties) {
  return ULPGATE_FOR_FORMAT(arithmetic_as, format, op, a, b, count, out, watch_ties);
}

// 1/k! for k up to kDegree.
template <typename T, int kDegree>
constexpr std::array<T, kDegree + 1> kTaylor = [] {
  std::array<T, kDegree + 1> coefficients{};
  double factorial = 1;
  for (int k = 0; k <= kDegree; factorial *= ++k) coefficients[k] = static_cast<T>(1 / factorial);
  return coefficients;
}();

// e^x = 2^k · e^r, with k the integer nearest x / ln 2, so |r| < 0.3467 and e^r > 0.707.
// In units of u, the rounding error of T, relative to the result, with or without fused operations:
//   k·ln2_high is exact, and so is taking it from x (Cody and Waite); taking k·ln2_low rounds r: 0.4
//   the series stops at r^14/14! in fp64, and at r^8/8! in fp32: under 0.1, and 0.2
//   Horner's last sum: 1; its last product: 0.5; all earlier steps, damped by powers of r: 1.2
// That is under 4u. x must be such that 2^k is a normal number.
template <class D>
HWY_INLINE hn::Vec<D> exp_in_range(D d, hn::Vec<D> x) {
  using T = hn::TFromD<D>;
  constexpr bool kIsDouble = std::is_same_v<T, double>;
  constexpr int kDegree = kIsDouble ? 13 : 7;
  constexpr int kFractionBits = kIsDouble ? 52 : 23;
  constexpr auto kLn2High = static_cast<T>(kIsDouble ? 0x1.62e42feep-1 : 0x1.62e4p-1);
  constexpr auto kLn2Low = static_cast<T>(kIsDouble ? 0x1.a39ef35793c76p-33 : 0x1.7f7d1cp-20);
  // Adding 1.5·2^52 (or 2^23) leaves k in the low bits.
  const auto shifter = hn::Set(d, static_cast<T>(1.5 * power_of_two(kFractionBits)));
  const auto shifted = hn::MulAdd(x, hn::Set(d, static_cast<T>(0x1.71547652b82fep0)), shifter);
  const auto k = hn::Sub(shifted, shifter);
  const auto r = hn::NegMulAdd(k, hn::Set(d, kLn2Low), hn::NegMulAdd(k, hn::Set(d, kLn2High), x));
  auto series = hn::Set(d, kTaylor<T, kDegree>[kDegree]);
  HWY_UNROLL(13)
  for (int i = kDegree - 1; i >= 0; --i) series = hn::MulAdd(series, r, hn::Set(d, kTaylor<T, kDegree>[i]));
  const hn::RebindToUnsigned<D> bits;
  return hn::BitCast(
      d, hn::Add(hn::BitCast(bits, series), hn::ShiftLeft<kFractionBits>(hn::BitCast(bits, shifted))));
}

inline void exp_all(double* x, Index count, double shift) {
  for (Index i = 0; i < count; i += kDoubleLanes) {
    const auto argument = hn::Sub(hn::LoadU(kDoubles, x + i), hn::Set(kDoubles, shift));
    const auto clamped = hn::Min(hn::Max(argument, hn::Set(kDoubles, -700)), hn::Set(kDoubles, 700));
    hn::StoreU(hn::IfThenElse(hn::IsNaN(argument), argument, exp_in_range(kDoubles, clamped)), kDoubles,
               x + i);
  }
}
