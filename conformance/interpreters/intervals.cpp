#include <cmath>
#include <numeric>
#include <ranges>

#include "conformance/interpreters/eigen/product.h"
#include "conformance/interpreters/interval_arithmetic.h"
#include "core/attention.h"
#include "core/parallel.h"

namespace ulpgate {
namespace {

using namespace judge;  // NOLINT(google-build-using-namespace): this file is their one user

using Row = std::vector<Interval>;

Matrix allocate_intervals(Index rows, Index cols) { return Matrix::opaque(sizeof(Interval), rows, cols); }

template <typename Function>
Matrix map_intervals(const Matrix& like, const Function& function) {
  Matrix y = allocate_intervals(like.rows(), like.cols());
  for (Index r = 0; r < y.rows(); ++r) {
    for (Index c = 0; c < y.cols(); ++c) *y.at<Interval>(r, c) = function(r, c);
  }
  return y;
}

Row read(const Matrix& x, Index row, Range cols) {
  Row values(cols.size());
  for (Index c = 0; c < cols.size(); ++c) values[c] = get_interval(x, row, cols.begin + c);
  return values;
}

// For the recurrence and the loss. Their inputs are intervals only under a variant or a fault, and then no
// wider than an fp32 rounding.
Matrix to_midpoints(const Matrix& x) {
  if (x.format() != Format::opaque) return x;
  return Matrix::generate(Format::fp64, x.rows(), x.cols(),
                          [&](Index r, Index c) { return get_midpoint(get_interval(x, r, c)); });
}

template <typename Body>
void for_each(Index count, Index cost, const Body& body) {
  parallel_for_each(count, choose_grain(cost, 1 << 12), body);
}

// Calls `transform(values, row, first column)` on each group of each row; it leaves `outputs` results.
template <typename Transform>
Matrix map_groups(Format format, BoundOptions options, const Matrix& x, Index group, Index outputs,
                  const Transform& transform) {
  const Index groups = x.cols() / group;
  Matrix y = allocate_intervals(x.rows(), groups * outputs);
  for_each(x.rows() * groups, group, [&](Index i) {
    Row values = read(x, i / groups, get_block(i % groups, group));
    transform(values, i / groups, i % groups * group);
    for (Index c = 0; c < outputs; ++c)
      *y.at<Interval>(i / groups, i % groups * outputs + c) = round_interval(values[c], format, options);
  });
  return y;
}

// ρ: the relative error of a result that rests on one fp32 sum of terms of one sign. Typically the roundings
// are independent. But nearly equal terms round alike, and the running sum may drop very small ones whole.
template <typename Terms, typename Size>
double get_reduction_error(const Terms& terms, const Size& get_term_magnitude, BoundOptions options) {
  const auto n = static_cast<double>(terms.size());
  if (!options.typical) return (n + 9) * kUnit;
  auto magnitudes =
      terms | std::views::transform(get_term_magnitude) | std::ranges::to<std::vector<double>>();
  const double total = std::accumulate(magnitudes.begin(), magnitudes.end(), 0.0);
  if (!std::isfinite(total)) return (n + 9) * kUnit;
  std::ranges::sort(magnitudes);
  const auto round_alike = [step = kUnit * total / 4](double a, double b) {
    return a == b || (a != 0 && std::floor(a / step) == std::floor(b / step));
  };
  double squared_counts = 0;
  double dropped = 0;
  for (const auto run : magnitudes | std::views::chunk_by(round_alike)) {
    const auto count = static_cast<double>(run.size());
    squared_counts += run.front() < 16 * kUnit * total ? count : count * count;
    for (const double term : run) dropped += term < 16 * kUnit * total ? std::min(term / total, kUnit) : 0;
  }
  return std::min((n + 9) * kUnit, (std::sqrt(squared_counts) / 2 + 8) * kUnit + dropped);
}

double get_squared_magnitude(Interval x) { return get_magnitude(x) * get_magnitude(x); }

// Rows as their middles and half widths.
struct Operand {
  Operand(const Matrix& x, Range rows, std::optional<Narrowing> tf32)
      : depth(x.cols()),
        middles(rows.size() * depth),
        sizes(middles.size()),
        nonzero(rows.size()),
        totals(rows.size()) {
    if (x.format() == Format::opaque) widths.resize(middles.size());
    // A tensor core aligns a product by its factors' exponent fields, so a subnormal counts as the least
    // normal.
    const double least_size = is_16_bit(x.format()) ? get_min_normal(x.format()) : 0;
    for (Index r = 0; r < rows.size(); ++r) {
      if (widths.empty()) x.read(rows.begin + r, {0, depth}, &middles[r * depth]);
      for (Index k = 0; k < depth && !widths.empty(); ++k) {
        const Interval value = *x.at<Interval>(rows.begin + r, k);
        widths[r * depth + k] = std::isnan(value.low) ? 0 : get_half_width(value);
        middles[r * depth + k] = std::isinf(widths[r * depth + k]) ? 0 : get_midpoint(value);
      }
      double count = 0;
      double total = 0;
      for (Index i = r * depth; i < (r + 1) * depth; ++i) {
        if (tf32) middles[i] = narrow_to_tf32(*tf32, middles[i]);
        const double size = std::abs(middles[i]) + (widths.empty() ? 0 : widths[i]);
        sizes[i] = size != 0 && size < least_size ? least_size : size;
        count += sizes[i] != 0 ? 1 : 0;
        total += sizes[i];
      }
      nonzero[r] = count;
      totals[r] = total;
    }
  }

  Index depth;
  std::vector<double> middles;
  std::vector<double> sizes;
  std::vector<double> widths;  // empty if the numbers are exact
  std::vector<double> nonzero;
  std::vector<double> totals;  // Σ sizes
};

// All zeros if either is empty.
std::vector<double> products(const std::vector<double>& x, const std::vector<double>& weight, Index rows,
                             Index outputs, Index depth) {
  std::vector<double> y(rows * outputs);
  if (!x.empty() && !weight.empty())
    plain::multiply<double>({x.data(), weight.data(), y.data(), rows, outputs, depth, outputs});
  return y;
}

// Each addition errs by up to 2u times a partial sum, and partial sums are about as large as the
// largest prefix sum, or as sqrt(Σ term²) in another order. If the terms share a unit and their total
// fits in 24 bits of it, no order rounds at all.
double get_typical_radius(const double* a, const double* b, Index depth, double partial_sum_bound,
                          const Accumulator& accumulator) {
  double prefix = 0;
  double largest_prefix = 0;
  double squares = 0;
  double total = 0;
  double count = 0;
  const double kept_fraction = power_of_two(-std::min(accumulator.kept_bits, 23) - 1);
  double unit = kInfinity;
  for (Index k = 0; k < depth; ++k) {
    const double term = a[k] * b[k];
    if (term == 0) continue;
    prefix += term;
    largest_prefix = std::max(largest_prefix, std::abs(prefix));
    squares += term * term;
    total += std::abs(term);
    ++count;
    if (total >= unit / kept_fraction) continue;
    const auto bits = std::bit_cast<std::uint64_t>(term);
    unit = std::min(unit, get_ulp(Format::fp64, term) * power_of_two(std::min(52, std::countr_zero(bits))));
  }
  const double from_subnormals =
      partial_sum_bound > total * (1 + kUnit) ? 2 * (partial_sum_bound - total) : 0;
  return accumulator.get_error_bound(count) / 2 *
         ((total < unit / kept_fraction ? 0 : std::min(2 * total, largest_prefix + std::sqrt(squares))) +
          from_subnormals);
}

// Of one group. Unless it is centered, the mean is taken as zero.
struct Moments {
  Moments(const Row& values, bool centered) {
    const auto n = static_cast<double>(values.size());
    for (const Interval x : values) {
      mean += centered ? get_midpoint(x) / n : 0;
      mean_size += centered ? get_magnitude(x) / n : 0;
      squares += get_squared_magnitude(x);
      widest = std::max(widest, get_half_width(x));
    }
    for (const Interval x : values) variance += (get_midpoint(x) - mean) * (get_midpoint(x) - mean) / n;
  }
  double mean = 0;
  double mean_size = 0;
  double squares = 0;
  double variance = 0;
  double widest = 0;
};

// A softmax whose difference, exponential, sum and reciprocal are rounded to `format`.
void apply_softmax_in_steps(std::span<Interval> values, Format format, bool has_narrow_sum) {
  const auto apply_step = [&](Scalar op, Interval a, Interval b) {
    return round_interval(enclose(op, a, b), format, {.wider = !has_narrow_sum});
  };
  const Interval maximum = std::ranges::max(values, {}, &Interval::high);
  Interval total{0, 0};
  for (Interval& x : values) {
    const Interval difference = apply_step(Scalar::subtract, x, maximum);
    x = difference.low < -200 && difference.high < -100 ? Interval{0, kFlushed}
                                                        : apply_step(Scalar::exp, difference, difference);
    total =
        has_narrow_sum ? apply_step(Scalar::add, total, x) : Interval{total.low + x.low, total.high + x.high};
  }
  const double sum_error = has_narrow_sum ? 0 : static_cast<double>(values.size()) * kUnit * total.high;
  const Interval reciprocal =
      apply_step(Scalar::divide, {1, 1}, apply_step(Scalar::cast, widen_interval(total, sum_error), total));
  for (Interval& x : values) x = widen_interval(enclose(Scalar::multiply, x, reciprocal), kFlushed);
}

// What the chunked form of the recurrence adds to the errors of one head.
struct ChunkError {
  ChunkError(const Recurrence& in, Range cols, Allowance allowance) : of_decay(cols.size()) {
    if (allowance != Allowance::chunked_recurrence && allowance != Allowance::chunked_recurrence_in_16_bits)
      return;
    // A product of decays is exp of a difference of two sums of logarithms, each with a relative error of 2u.
    for (Index t = 0; t < in.decay.rows(); ++t) {
      for (Index i = 0; i < cols.size(); ++i) {
        const double logarithm = std::min(200.0, std::abs(std::log(in.decay.get(t, cols.begin + i))));
        of_decay[i] += 4 * kUnit * (1 + kChunkLength * logarithm) / static_cast<double>(in.decay.rows());
      }
    }
    const bool is_narrow =
        allowance == Allowance::chunked_recurrence_in_16_bits && is_16_bit(in.key.format());
    if (is_narrow) of_products = get_ulp(in.key.format(), 1);
    // Products are formed in another order, so they can underflow or overflow where the recurrence's do not,
    // and a masked product spreads a value that is not finite to earlier tokens.
    double product_bound = 1;
    for (const Matrix* factor : {&in.receptance, &in.key, &in.value, &in.bonus}) {
      if (!factor->empty() && factor->format() != Format::opaque)
        product_bound *= 1 + get_max_magnitude(factor->slice_cols(cols));
    }
    const double underflow = is_narrow && in.key.format() == Format::fp16 ? 0x1p-24 : kFlushed * kChunkLength;
    absolute = product_bound < 0x1p110 ? underflow * product_bound : kInfinity;
  }

  std::vector<double> of_decay;  // relative, for each key channel
  double of_products = 0;        // relative
  double absolute = 0;
};

class IntervalLoss final : public LossSum {
 public:
  explicit IntervalLoss(BoundOptions options) : options_(options) {}

  void add(const Matrix& logits, std::span<const Index> targets) override {
    std::vector<std::pair<double, double>> terms(logits.rows());
    for_each(logits.rows(), logits.cols(), [&](Index t) {
      const std::vector<double> row = to_midpoints(logits.slice_rows({t, t + 1})).values(0);
      const double max_value = *std::max_element(row.begin(), row.end());
      double total = 0;
      for (const double x : row) total += std::exp(x - max_value);
      const double rho =
          get_reduction_error(row, [&](double x) { return std::exp(x - max_value); }, options_);
      const double target = row[targets[t]];
      terms[t] = {std::log(total) + max_value - target,
                  2 * rho + 8 * kUnit * (std::log(total) + std::abs(max_value) + std::abs(target))};
    });
    for (const auto& [term, error] : terms) {
      sum_ += term;
      error_ += error;
    }
    rows_ += logits.rows();
  }

  std::optional<Matrix> mean() override {
    const auto rows = static_cast<double>(rows_);
    Matrix result = allocate_intervals(1, 1);
    const Interval mean = make_interval(sum_ / rows, (error_ + (rows + 9) * kUnit * sum_) / rows, sum_);
    *result.at<Interval>(0) = round_interval(mean, Format::fp32, options_);
    return result;
  }

 private:
  BoundOptions options_;
  double sum_ = 0;
  double error_ = 0;
  Index rows_ = 0;
};

}  // namespace

Matrix Intervals::elementwise(std::span<const Step> steps, std::span<const Matrix> inputs) const {
  const Extent extent = broadcast_extent(inputs);
  Matrix y = allocate_intervals(extent.rows, extent.cols);
  for_each(extent.rows, extent.cols, [&](Index r) {
    Row values(inputs.size() + steps.size());
    for (Index c = 0; c < extent.cols; ++c) {
      auto next = values.begin();
      for (const Matrix& x : inputs)
        *next++ = get_interval(x, x.rows() == 1 ? 0 : r, c < x.cols() ? c : c % x.cols());
      for (const Step& step : steps)
        *next++ = round_interval(enclose(step.op, values[step.left], values[step.right], options_.allowance),
                                 step.format, options_);
      *y.at<Interval>(r, c) = values.back();
    }
  });
  return y;
}

// In any order, each of n terms passes through at most n + 1 roundings or truncations, of 2u each.
Matrix Intervals::linear(Format format, const Matrix& x, const Matrix& weight) const {
  Matrix y = allocate_intervals(x.rows(), weight.rows());
  const Index depth = x.cols();
  const Operand a(x, {0, x.rows()}, options_.tf32);
  parallel_for(weight.rows(), options_.typical ? 8 : 192, [&](Range rows) {
    const Operand b(weight, rows, options_.tf32);
    const auto compute_sums = [&](const auto& left, const auto& right) {
      return products(left, right, x.rows(), rows.size(), depth);
    };
    const std::vector<double> centers = compute_sums(a.middles, b.middles);
    const std::vector<double> partial_sum_bounds = compute_sums(a.sizes, b.sizes);
    const std::vector<double> from_x = compute_sums(a.widths, b.sizes);
    const std::vector<double> from_weight = compute_sums(a.sizes, b.widths);
    for (Index i = 0; i < std::ssize(centers); ++i) {
      const Index t = i / rows.size();
      const Index n = i % rows.size();
      const double terms = std::min(a.nonzero[t], b.nonzero[n]);
      const double inherited = from_x[i] + from_weight[i];
      double radius = options_.accumulator.get_error_bound(terms) * partial_sum_bounds[i];
      if (options_.typical && inherited == 0)
        radius =
            options_.typical_factor * get_typical_radius(&a.middles[t * depth], &b.middles[n * depth], depth,
                                                         partial_sum_bounds[i], options_.accumulator);
      const double flushed = kFlushed * (terms + a.totals[t] + b.totals[n]);
      *y.at<Interval>(t, rows.begin + n) = round_interval(
          make_interval(centers[i], radius + inherited + flushed, partial_sum_bounds[i]), format, options_);
    }
  });
  return y;
}

Matrix Intervals::norm(Format format, const Matrix& x, const Norm& norm) const {
  return map_groups(format, options_, x, norm.group, norm.group, [&](Row& values, Index, Index first) {
    const Moments moments(values, norm.centered);
    const double rho = get_reduction_error(values, get_squared_magnitude, options_);
    const double root = 1 / std::sqrt(moments.variance + norm.epsilon);
    const bool fits_fp32 = moments.squares < kMaxFp32 && root < 0x1p50;
    for (Index c = 0; c < norm.group; ++c) {
      const double z = (get_midpoint(values[c]) - moments.mean) * root;
      const double error =
          rho * (std::abs(z) + moments.mean_size * root) + moments.widest * root * (2 + std::abs(z));
      Interval y = fits_fp32 ? Interval{z - error, z + error} : Interval::anything();
      const Interval gain = norm.gain.empty() ? Interval{1, 1} : get_interval(norm.gain, 0, first + c);
      // Some kernels multiply the gain into the scale first.
      const double partial_sum_bound =
          get_magnitude(gain) * root * (1 + get_magnitude(values[c]) + moments.mean_size);
      y = partial_sum_bound < kMaxFp32 / 2 ? enclose(Scalar::multiply, y, gain) : Interval::anything();
      const Interval bias = norm.bias.empty() ? Interval{0, 0} : get_interval(norm.bias, 0, first + c);
      values[c] =
          widen_interval(enclose(Scalar::add, y, bias),
                         2 * kUnit * get_magnitude(bias) + kFlushed * (1 + root) * (1 + get_magnitude(gain)));
    }
  });
}

Matrix Intervals::sum(Format format, const Matrix& x, Index group) const {
  return linear(format, x.reshaped(x.size() / group, group),
                Matrix::of(Format::fp32, std::vector(group, 1.0)))
      .reshaped(x.rows(), x.cols() / group);
}

Matrix Intervals::length(Format format, const Matrix& x, Index group) const {
  return map_groups(format, options_, x, group, 1, [&](Row& values, Index, Index) {
    const Moments moments(values, false);
    const auto n = static_cast<double>(group);
    const double root = std::sqrt(n * moments.variance);
    const double radius = get_reduction_error(values, get_squared_magnitude, options_) * root +
                          std::sqrt(n) * moments.widest + std::sqrt(n * kFlushed);
    values[0] = make_interval(root, radius, moments.squares);
  });
}

Matrix Intervals::query_key(Format format, const Matrix& q, const Matrix& k,
                            const Attention& attention) const {
  return query_key_by_linear(*this, format, q, k, attention);
}

Matrix Intervals::context(Format format, const Matrix& probs, const Matrix& v,
                          const Attention& attention) const {
  return context_by_linear(*this, format, probs, v, attention);
}

// A probability is lowest when its own score is lowest and all the others are highest.
Matrix Intervals::softmax(Format format, const Matrix& scores, const Attention& attention) const {
  const Index keys = attention.keys().size();
  return map_groups(format, options_, scores, keys, keys, [&](Row& values, Index row, Index) {
    const Range visible = attention.visible(row);
    Row powers(values.begin() + visible.begin, values.begin() + visible.end);
    double max_value = -kInfinity;
    for (const Interval x : powers) max_value = std::max(max_value, x.high);
    Interval total{0, 0};
    for (Interval& x : powers) {
      x = {std::exp(x.low - max_value), std::exp(x.high - max_value)};
      total = {total.low + x.low, total.high + x.high};
    }
    const bool has_narrow_sum = options_.allowance == Allowance::softmax_with_narrow_sum;
    if (total.low > 0 && (has_narrow_sum || options_.allowance == Allowance::softmax_in_steps)) {
      apply_softmax_in_steps(std::span(values).subspan(visible.begin, visible.size()), format,
                             has_narrow_sum);
      std::fill_n(values.begin(), visible.begin, Interval{0, 0});
      std::fill(values.begin() + visible.end, values.end(), Interval{0, 0});
      return;
    }
    const double rho = get_reduction_error(powers, get_magnitude, options_);
    for (Index u = 0; u < keys; ++u) {
      if (!(total.low > 0) || !visible.contains(u)) {
        values[u] = total.low > 0 ? Interval{0, 0} : Interval::anything();
        continue;
      }
      const auto [low, high] = powers[u - visible.begin];
      const double error = 2 * rho + 4 * kUnit * std::min(200.0, max_value - values[u].low);
      values[u] = {low / (total.high - high + low) * (1 - error) - kFlushed,
                   high / (total.low - low + high) * (1 + error) + kFlushed};
    }
  });
}

// An element of the state errs by e ← w·e + 4u·(|a| + w·|s|), fused or not, and y by what it reads.
Matrix Intervals::wkv(const Recurrence& inputs, Matrix& state) const {
  Recurrence in = inputs;
  for (Matrix* sequence : {&in.key, &in.value, &in.decay, &in.receptance})
    *sequence = to_midpoints(*sequence);
  const Index size = in.head_size;
  const bool wants_output = !in.receptance.empty();
  const double rho =
      (options_.typical ? std::sqrt(static_cast<double>(size)) / 2 + 8 : static_cast<double>(size) + 9) *
      kUnit;
  Matrix y = wants_output ? allocate_intervals(in.key.rows(), in.key.cols()) : Matrix();
  const Matrix next_state = state.empty() ? allocate_intervals(in.key.cols(), size) : state.clone();
  if (state.empty()) next_state.fill_zero();
  for_each(in.key.cols() / size, size * size * in.key.rows(), [&](Index head) {
    const Range cols = get_block(head, size);
    std::vector<double> s(size * size);
    std::vector<double> e(size * size);
    auto* head_state = next_state.at<Interval>(cols.begin);
    std::transform(head_state, head_state + size * size, s.begin(), get_midpoint);
    std::transform(head_state, head_state + size * size, e.begin(), get_half_width);
    const Row bonus = wants_output ? read(in.bonus, 0, cols) : Row(size);
    const ChunkError chunk(in, cols, options_.allowance);
    for (Index t = 0; t < in.key.rows(); ++t) {
      const std::vector<double> v = in.value.values(t, cols);
      std::vector<double> sums(size), errors(size), partial_sum_bounds(size);
      for (Index i = 0; i < size; ++i) {
        const double k = in.key.get(t, cols.begin + i);
        const double w = in.decay.get(t, cols.begin + i);
        const double r = wants_output ? in.receptance.get(t, cols.begin + i) : 0;
        const double u = get_midpoint(bonus[i]);
        const double u_width = get_half_width(bonus[i]);
        for (Index j = 0, element = i * size; j < size; ++j, ++element) {
          const double a = k * v[j];
          const double read_size = std::abs(u * a) + std::abs(s[element]);
          sums[j] += r * (u * a + s[element]);
          errors[j] +=
              std::abs(r) * (e[element] + (2 * rho + chunk.of_decay[i] + chunk.of_products) * read_size +
                             u_width * std::abs(a) + kFlushed * (1 + std::abs(u))) +
              kFlushed + chunk.absolute;
          partial_sum_bounds[j] += (1 + std::abs(r)) * (read_size + std::abs(a));
          const double written_size = std::abs(a) + std::abs(w * s[element]);
          e[element] = written_size < kMaxFp32
                           ? std::abs(w) * e[element] + (4 * kUnit + chunk.of_decay[i]) * written_size +
                                 chunk.of_products * std::abs(a) + 2 * kFlushed
                           : kInfinity;
          s[element] = a + w * s[element];
        }
      }
      for (Index j = 0; j < size && wants_output; ++j)
        *y.at<Interval>(t, cols.begin + j) = make_interval(sums[j], errors[j], partial_sum_bounds[j]);
    }
    for (Index element = 0; element < size * size; ++element)
      head_state[element] = make_interval(s[element], e[element], 0);
  });
  state = next_state;
  return y;
}

Matrix Intervals::compare(Comparison comparison, const Matrix& a, const Matrix& b) const {
  if (a.format() != Format::opaque && b.format() != Format::opaque)
    return Operators::compare(comparison, a, b);
  return map_intervals(a, [&](Index r, Index c) {
    const Interval x = get_interval(a, r, c);
    const Interval y = get_interval(b, r, c);
    const bool are_points = x.low == x.high && y.low == y.high;
    const bool are_disjoint = x.high < y.low || y.high < x.low;
    const double result = evaluate_comparison(comparison, x.low, y.low) ? 1 : 0;
    return are_points || are_disjoint ? Interval{result, result} : Interval{0, 1};
  });
}

Matrix Intervals::select(const Matrix& condition, const Matrix& if_true, const Matrix& if_false) const {
  if (condition.format() != Format::opaque) return Operators::select(condition, if_true, if_false);
  return map_intervals(condition, [&](Index r, Index c) {
    const Interval choice = get_interval(condition, r, c);
    const Interval a = get_interval(if_true, r, c);
    const Interval b = get_interval(if_false, r, c);
    if (choice.low == choice.high) return choice.low != 0 ? a : b;
    return std::isnan(a.low) || std::isnan(b.low) ? Interval::anything() : hull(a, b);
  });
}

std::unique_ptr<LossSum> Intervals::loss(int /*attempt*/) const {
  return std::make_unique<IntervalLoss>(options_);
}

}  // namespace ulpgate
