#include "conformance/interpreters/emulation.h"

#include <cmath>

#include "conformance/interpreters/plain_operators.h"
#include "kernels/rounding.h"

namespace ulpgate {
namespace {

using kernels::round_nearest;

template <typename Number>
class Emulation final : public plain::PlainOperators<Number> {
 public:
  explicit Emulation(Arithmetic arithmetic) : arithmetic_(arithmetic) {}

 private:
  using Row = std::vector<Number>;

  [[nodiscard]] Matrix elements(Format format, Index rows, Index cols) const override {
    return {format, rows, cols};
  }
  void round(Format format, Row& values) const override {
    for (Number& value : values) value = static_cast<Number>(narrow(arithmetic_.narrowing, format, value));
  }
  void round_state(Row& values) const override {
    round(arithmetic_.narrow_state ? Format::bf16 : Format::fp32, values);
  }
  void write(const Matrix& y, Index row, Index first, const Row& values) const override {
    for (Index c = 0; c < std::ssize(values); ++c) y.set(row, first + c, values[c]);
  }

  [[nodiscard]] Row products(const Row& x, const Row& weight, Index depth, Format inputs) const override {
    if (!arithmetic_.tf32) return add_products(x, weight, depth, inputs);
    const auto to_tf32 = [narrowing = *arithmetic_.tf32](Row values) {
      for (Number& value : values) value = static_cast<Number>(narrow_to_tf32(narrowing, value));
      return values;
    };
    return add_products(to_tf32(x), to_tf32(weight), depth, inputs);
  }

  [[nodiscard]] Row add_products(const Row& x, const Row& weight, Index depth, Format inputs) const {
    if (arithmetic_.summation == Summation::blocked)
      return plain::PlainOperators<Number>::products(x, weight, depth, inputs);
    const Index output_count = std::ssize(weight) / depth;
    Row y(std::ssize(x) / depth * output_count);
    parallel_for_each(std::ssize(y), choose_grain(depth, 1 << 16), [&](Index i) {
      y[i] = dot(&x[i / output_count * depth], &weight[i % output_count * depth], depth, inputs);
    });
    return y;
  }

  static Number sum_sequentially(const Number* a, const Number* b, Range terms) {
    return std::inner_product(a + terms.begin, a + terms.end, b + terms.begin, Number(0));
  }
  static Number sum_pairwise(const Number* a, const Number* b, Index count) {
    if (count == 1) return *a * *b;
    return sum_pairwise(a, b, count / 2) + sum_pairwise(a + count / 2, b + count / 2, count - count / 2);
  }

  static Number sum_in_lanes(const Number* a, const Number* b, Index depth, Index lane_count) {
    Row lanes(lane_count);
    for_each_block({0, depth}, lane_count, [&](Range terms) {
      for (Index i = 0; i < terms.size(); ++i) lanes[i] += a[terms.begin + i] * b[terms.begin + i];
    });
    for (Index count = lane_count; count > 1; count = ceil_div(count, 2)) {
      for (Index i = 0; i < count / 2; ++i) lanes[i] += lanes[i + ceil_div(count, 2)];
    }
    return lanes[0];
  }

  Number dot(const Number* a, const Number* b, Index depth, Format inputs) const {
    const auto narrow_to_input_format = [&](Number x) {
      return static_cast<Number>(round_nearest(inputs, x));
    };
    const auto sum_blocks = [&](Index size, const auto& add) {
      Number sum = 0;
      for_each_block({0, depth}, size, [&](Range terms) { sum = add(sum, terms); });
      return sum;
    };
    const auto add_and_narrow = [&](Number sum, Range terms) {
      return narrow_to_input_format(sum + sum_sequentially(a, b, terms));
    };
    switch (arithmetic_.summation) {
      case Summation::pairwise: return sum_pairwise(a, b, depth);
      case Summation::lanes: return sum_in_lanes(a, b, depth, arithmetic_.lane_count);
      case Summation::split_k:
        return sum_blocks(ceil_div(depth, 4),
                          [&](Number sum, Range terms) { return sum + sum_sequentially(a, b, terms); });
      case Summation::tensor_core:
        return arithmetic_.accumulator.add_products(std::vector<float>(a, a + depth),
                                                    std::vector<float>(b, b + depth),
                                                    get_value_set(inputs).min_exponent, 0);
      case Summation::narrow_accumulator: return sum_blocks(1, add_and_narrow);
      case Summation::narrow_block_accumulator: return sum_blocks(16, add_and_narrow);
      case Summation::narrow_split_k:
        return sum_blocks(ceil_div(depth, 4), [&](Number sum, Range terms) {
          return sum + narrow_to_input_format(sum_sequentially(a, b, terms));
        });
      case Summation::dropped_tail: return sum_sequentially(a, b, {0, depth / 32 * 32});
      case Summation::dropped_last_term: return sum_sequentially(a, b, {0, depth - 1});
      case Summation::blocked:
      case Summation::sequential: break;
    }
    return sum_sequentially(a, b, {0, depth});
  }

  Arithmetic arithmetic_;
};

}  // namespace

double narrow(Narrowing narrowing, Format format, double x) {
  const double rounded = round_nearest(format, x);
  if (!is_16_bit(format) || !std::isfinite(x)) return rounded;
  switch (narrowing) {
    case Narrowing::nearest: return rounded;
    case Narrowing::through_fp32: return round_nearest(format, round_nearest(Format::fp32, x));
    case Narrowing::unsigned_zero: return rounded + 0.0;
    case Narrowing::truncate: return truncate_to(format, x);
    case Narrowing::ties_away: return round_nearest(format, x * (1 + 0x1p-52));
    case Narrowing::flush_subnormals:
      return std::abs(rounded) < get_min_normal(format) ? std::copysign(0.0, x) : rounded;
  }
  return rounded;
}

double narrow_to_tf32(Narrowing narrowing, double x) {
  constexpr ValueSet kTf32{11, -126, 127, 0x1.ffcp127};
  if (narrowing != Narrowing::truncate)
    return round_nearest(kTf32, narrowing == Narrowing::ties_away ? x * (1 + 0x1p-52) : x);
  const double step = get_ulp(Format::fp32, x) * 0x1p13;
  return std::trunc(x / step) * step;
}

std::unique_ptr<Operators> emulate_in_fp32(Arithmetic arithmetic) {
  return std::make_unique<Emulation<float>>(arithmetic);
}

std::unique_ptr<Operators> emulate_in_fp64(Arithmetic arithmetic) {
  return std::make_unique<Emulation<double>>(arithmetic);
}

}  // namespace ulpgate
