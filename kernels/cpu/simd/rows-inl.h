// Passes over a row of doubles. Included by simd.cpp, once for each instruction set.

template <class D>
HWY_INLINE hn::TFromD<D> sum_lanes(D d, hn::Vec<D> x) {
  return hn::GetLane(hn::SumOfLanes(d, x));
}

template <class D>
HWY_INLINE hn::TFromD<D> largest_lane(D d, hn::Vec<D> x) {
  return hn::GetLane(hn::MaxOfLanes(d, x));
}

// The lanes from i on that are part of the row.
HWY_INLINE hn::Mask<hn::ScalableTag<double>> in_row(Index i, Index count) {
  return hn::FirstN(kDoubles, std::min(count - i, kDoubleLanes));
}

inline Totals totals(const double* x, Index count) {
  auto sum = hn::Zero(kDoubles);
  auto largest = hn::Zero(kDoubles);
  for (Index i = 0; i < count; i += kDoubleLanes) {
    const auto value = hn::IfThenElseZero(in_row(i, count), hn::LoadU(kDoubles, x + i));
    sum = hn::Add(sum, value);
    largest = hn::Max(largest, hn::Abs(value));
  }
  return {sum_lanes(kDoubles, sum), largest_lane(kDoubles, largest)};
}

inline double maximum(const double* x, Index count) {
  auto largest = hn::Set(kDoubles, x[0]);
  for (Index i = 0; i < count; i += kDoubleLanes) {
    largest = hn::Max(largest,
                      hn::IfThenElse(in_row(i, count), hn::LoadU(kDoubles, x + i), hn::Set(kDoubles, x[0])));
  }
  return largest_lane(kDoubles, largest);
}

inline double sum_of_magnitudes(const double* x, Index count) {
  auto sum = hn::Zero(kDoubles);
  for (Index i = 0; i < count; i += kDoubleLanes) {
    sum = hn::Add(sum, hn::IfThenElseZero(in_row(i, count), hn::Abs(hn::LoadU(kDoubles, x + i))));
  }
  return sum_lanes(kDoubles, sum);
}

inline double sum_of_squares(const double* x, Index count) {
  auto squares = hn::Zero(kDoubles);
  for (Index i = 0; i < count; i += kDoubleLanes) {
    const auto value = hn::IfThenElseZero(in_row(i, count), hn::LoadU(kDoubles, x + i));
    squares = hn::MulAdd(value, value, squares);
  }
  return sum_lanes(kDoubles, squares);
}

inline void scale(double* x, Index count, double factor) {
  for (Index i = 0; i < count; i += kDoubleLanes) {
    hn::StoreU(hn::Mul(hn::LoadU(kDoubles, x + i), hn::Set(kDoubles, factor)), kDoubles, x + i);
  }
}

// Returns how far to move on: a vector of zeros is to be written over.
HWY_INLINE Index store_nonzero(Doubles x, double* out) {
  hn::StoreU(x, kDoubles, out);
  return kDoubleLanes * (hn::AllTrue(kDoubles, hn::Eq(x, hn::Zero(kDoubles))) ? 0 : 1);
}

inline Index nonzero_products(const double* x, const double* y, Index count, double* out) {
  Index kept = 0;
  for (Index i = 0; i < count; i += kDoubleLanes)
    kept += store_nonzero(hn::Mul(hn::LoadU(kDoubles, x + i), hn::LoadU(kDoubles, y + i)), out + kept);
  return kept;
}

inline Totals extract(double* x, Index& count, double shifter) {
  auto sum = hn::Zero(kDoubles);
  auto largest = hn::Zero(kDoubles);
  Index kept = 0;
  for (Index i = 0, end = count; i < end; i += kDoubleLanes) {
    const auto value = hn::IfThenElseZero(in_row(i, end), hn::LoadU(kDoubles, x + i));
    const auto high = hn::Sub(hn::Add(value, hn::Set(kDoubles, shifter)), hn::Set(kDoubles, shifter));
    const auto rest = hn::Sub(value, high);
    kept += store_nonzero(rest, x + kept);
    sum = hn::Add(sum, high);
    largest = hn::Max(largest, hn::Abs(rest));
  }
  count = kept;
  return {sum_lanes(kDoubles, sum), largest_lane(kDoubles, largest)};
}
