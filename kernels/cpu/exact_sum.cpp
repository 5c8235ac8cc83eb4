#include "kernels/cpu/exact_sum.h"

#include <array>
#include <cmath>

#include "kernels/rounding.h"

namespace ulpgate::kernels {
namespace {

// A sum of doubles whose bits do not overlap, smallest first (Shewchuk, 1997).
class Expansion {
 public:
  void add(double x) {
    int kept = 0;
    for (int i = 0; i < size_; ++i) {
      const TwoSum step(x, parts_[i]);
      if (step.error != 0) parts_[kept++] = step.error;
      x = step.sum;
    }
    parts_[kept] = x;
    size_ = kept + 1;
  }

  // The first inexact addition from the top tells on which side of its sum the whole lies.
  [[nodiscard]] double to_odd() const {
    double top = 0;
    for (int i = size_ - 1; i >= 0; --i) {
      const TwoSum step(top, parts_[i]);
      if (step.error != 0) return step.to_odd();
      top = step.sum;
    }
    return top;
  }

 private:
  std::array<double, 64> parts_;  // each pass below adds one, and takes at least 20 of 554 binades
  int size_ = 0;
};

// Error-free extraction (Rump, Ogita and Oishi, 2008). With σ a power of two at least 2n·max|x|,
// (σ + x) - σ is exact, and a multiple of ulp(σ)/2; any sum of n of those is below σ, so exact too.
// What is left of each x is at most ulp(σ)/2, and goes round again.
double sum_below(const Simd& simd, double* terms, Index count, double largest) {
  Totals left{0, largest};
  const int headroom = std::bit_width(static_cast<std::uint64_t>(count)) + 2;
  Expansion sum;
  while (left.largest > 0) {
    left = simd.extract(terms, count, power_of_two(std::ilogb(left.largest) + headroom));
    sum.add(left.sum);
  }
  return sum.to_odd();
}

}  // namespace

double exact_sum(const Simd& simd, double* terms, Index count) {
  const Totals totals = simd.totals(terms, count);
  return std::isfinite(totals.sum) ? sum_below(simd, terms, count, totals.largest) : totals.sum;
}

const ExactDots::WideRow& ExactDots::widened(Factor& factor, Index row) const {
  const Matrix& elements = factor.elements;
  factor.slots.resize(factor.most);
  WideRow& slot = factor.slots[row % factor.most];
  if (slot.row != row) {
    slot.row = row;
    slot.values.resize(padded(elements.cols()));
    simd_.to_double(elements.format(), elements.at(row), elements.cols(), slot.values.data());
    slot.largest = get_max_magnitude(elements.slice_rows({row, row + 1}));
  }
  return slot;
}

double ExactDots::of(Index t, Index n) {
  const WideRow& x = widened(x_, t);
  const WideRow& w = widened(weight_, n);
  products_.resize(x.values.size());
  const Index count =
      simd_.nonzero_products(x.values.data(), w.values.data(), x_.elements.cols(), products_.data());
  const double largest = x.largest * w.largest;
  return std::isfinite(largest) ? sum_below(simd_, products_.data(), count, largest)
                                : exact_sum(simd_, products_.data(), count);
}

}  // namespace ulpgate::kernels
