// The first tier of a 16-bit softmax, in fp32. Included by simd.cpp, once for each instruction set.
// Below, u = 2^-24.

// Vectors that are added in fp32, as a tree, before the sum moves to fp64: 2u·Σ|terms| in all.
constexpr Index kTreeLeaves = 4;

HWY_INLINE Floats tree_sum(const Floats (&x)[kTreeLeaves]) {
  return hn::Add(hn::Add(x[0], x[1]), hn::Add(x[2], x[3]));
}

// With every |x| at most 40, no maximum need be taken out: e^x and each probability are normal numbers,
// for up to 2^10 keys, and within the floor beyond. Each e^x is within 4u, and their sum within 6u.
// Its reciprocal as an fp32, the product and the ends add 3u, and the contract's own fp32 rounding u.
template <Format kFormat>
Index softmax_fp32_as(const std::byte* elements, Index count, float* scratch, std::byte* y,
                      std::int32_t* undecided, double& sum_of_powers) {
  auto total = hn::Zero(kDoubles);
  auto in_range = hn::FirstN(kFloats, kFloatLanes);
  for_each_step<kTreeLeaves * kFloatLanes>(count, [&](Index i, Index present) ULPGATE_INLINED {
    Floats powers[kTreeLeaves];
    HWY_UNROLL(4)
    for (Index j = 0; j < kTreeLeaves; ++j) {
      const Index first = i + j * kFloatLanes;
      const Index lanes = present - j * kFloatLanes;
      powers[j] = hn::Zero(kFloats);
      if (lanes <= 0) continue;
      const auto x = load_first<kFormat>(kFloats, elements + first * kElement<kFormat>, lanes);
      in_range = hn::And(in_range, hn::Le(hn::Abs(x), hn::Set(kFloats, 40)));
      powers[j] = exp_in_range(kFloats, x);
      if (lanes < kFloatLanes) powers[j] = hn::IfThenElseZero(hn::FirstN(kFloats, lanes), powers[j]);
      hn::StoreU(powers[j], kFloats, scratch + first);
    }
    total = add_widened(total, tree_sum(powers));
  });
  if (!hn::AllTrue(kFloats, in_range)) return -1;

  sum_of_powers = sum_lanes(kDoubles, total);
  const auto reciprocal = hn::Set(kFloats, static_cast<float>(1 / sum_of_powers));
  Index listed = 0;
  for_each_step<kFloatLanes>(count, [&](Index i, Index lanes) ULPGATE_INLINED {
    const auto p = hn::Mul(hn::LoadU(kFloats, scratch + i), reciprocal);
    const auto radius = hn::MulAdd(p, hn::Set(kFloats, 14.2F * kUnit32), hn::Set(kFloats, 0x1p-126F));
    round_float_intervals<kFormat>(p, radius, i, lanes, y, undecided, listed);
  });
  return listed;
}

inline Index softmax_fp32(Format format, const std::byte* x, Index count, float* scratch, std::byte* y,
                          std::int32_t* undecided, double& sum_of_powers) {
  return ULPGATE_FOR_16_BITS(softmax_fp32_as, format, x, count, scratch, y, undecided, sum_of_powers);
}

inline float exp_from_largest(float* x, Index count, float& largest) {
  auto* elements = reinterpret_cast<std::byte*>(x);
  const auto load = [&](Index i, Index lanes) ULPGATE_INLINED {
    const Floats values = load_first<Format::fp32>(kFloats, elements + i * sizeof(float), lanes);
    return lanes == kFloatLanes
               ? values
               : hn::IfThenElse(hn::FirstN(kFloats, lanes), values, hn::Neg(hn::Inf(kFloats)));
  };
  Floats top = hn::Set(kFloats, largest);
  for_each_step<kFloatLanes>(
      count, [&](Index i, Index lanes) ULPGATE_INLINED { top = hn::Max(top, load(i, lanes)); });
  largest = largest_lane(kFloats, top);
  top = hn::Set(kFloats, largest);
  Floats total = hn::Zero(kFloats);
  for_each_step<kFloatLanes>(count, [&](Index i, Index lanes) ULPGATE_INLINED {
    const Floats argument = hn::Sub(load(i, lanes), top);
    const Floats power =
        hn::IfThenElseZero(hn::Gt(argument, hn::Set(kFloats, -40)), exp_in_range(kFloats, argument));
    store_first<Format::fp32>(power, elements + i * sizeof(float), lanes);
    total = hn::Add(total, power);
  });
  return sum_lanes(kFloats, total);
}
