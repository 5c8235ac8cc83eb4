#pragma once

#include <cmath>
#include <numeric>
#include <type_traits>
#include <vector>

#include "conformance/interpreters/eigen/product.h"
#include "core/attention.h"
#include "core/parallel.h"

namespace ulpgate::plain {

// op(a) or op(a, b) by its textbook formula, in the arithmetic of Number.
template <typename Number>
Number evaluate_naive(Scalar op, const Number& a, const Number& b) {
  using std::acos, std::cos, std::erfc, std::exp, std::isnan, std::pow, std::sin, std::sqrt, std::tanh;
  using std::erf, std::exp2, std::expm1, std::floor, std::log, std::log1p, std::logb, std::nearbyint;
  switch (op) {
    case Scalar::cast: return a;
    case Scalar::negate: return -a;
    case Scalar::square: return a * a;
    case Scalar::exp: return exp(a);
    case Scalar::sigmoid: return 1 / (1 + exp(-a));
    case Scalar::silu: return a / (1 + exp(-a));
    case Scalar::gelu: return a / 2 * erfc(-a / sqrt(Number(2)));
    case Scalar::gelu_tanh:
      return a / (1 + exp(-a * sqrt(8 / acos(Number(-1))) * (1 + a * a * (Number(44715) / 1000000))));
    case Scalar::tanh: return tanh(a);
    case Scalar::cos: return cos(a);
    case Scalar::sin: return sin(a);
    case Scalar::log: return log(a);
    case Scalar::log1p: return log1p(a);
    case Scalar::expm1: return expm1(a);
    case Scalar::sqrt: return sqrt(a);
    case Scalar::erf: return erf(a);
    case Scalar::floor: return floor(a);
    case Scalar::rsqrt: return 1 / sqrt(a);
    case Scalar::rint: return nearbyint(a);
    case Scalar::binade: return exp2(Number(logb(a)));
    case Scalar::add: return a + b;
    case Scalar::subtract: return a - b;
    case Scalar::multiply: return a * b;
    case Scalar::divide: return a / b;
    case Scalar::max: return a > b || isnan(a) ? a : b;
    case Scalar::pow: return pow(a, b);
  }
  return a;
}

// Every operator as anyone would first write it, in the arithmetic of Number. A subclass says how
// results are held and rounded: not at all for the ideal, or as some piece of hardware does.
template <typename Number>
class PlainOperators : public Operators {
 public:
  ULPGATE_OVERRIDE_OPERATORS;

 protected:
  using Row = std::vector<Number>;

  // Uninitialized elements for a result that the contract rounds to `format`.
  [[nodiscard]] virtual Matrix elements(Format format, Index rows, Index cols) const = 0;
  virtual void round(Format format, Row& values) const = 0;
  // `operand` is the step's first.
  virtual void round_step(const Step& step, const Row& /*operand*/, Row& values) const {
    round(step.format, values);
  }
  // The state of the recurrence, after each token.
  virtual void round_state(Row& values) const { round(Format::fp32, values); }
  // Stores values that round() has seen.
  virtual void write(const Matrix& y, Index row, Index first, const Row& values) const = 0;
  [[nodiscard]] virtual Row read(const Matrix& x, Index row, Range cols) const {
    Row values(cols.size());
    x.read(row, cols, values.data());
    return values;
  }
  // Each row of x times each row of weight, where both came in the format `inputs`.
  [[nodiscard]] virtual Row products(const Row& x, const Row& weight, Index depth, Format inputs) const;

  // Boost's multiprecision numbers share one default precision, so they get one thread.
  template <typename Body>
  void for_each(Index count, Index cost, const Body& body) const {
    parallel_for_each(count, std::is_floating_point_v<Number> ? choose_grain(cost, 1 << 13) : count + 1,
                      body);
  }
  // Calls `transform(values, row, first column)` on each group of each row; it leaves `outputs` results.
  template <typename Transform>
  [[nodiscard]] Matrix map_groups(Format format, const Matrix& x, Index group, Index outputs,
                                  const Transform& transform) const {
    const Index groups = x.cols() / group;
    Matrix y = elements(format, x.rows(), groups * outputs);
    for_each(x.rows() * groups, group, [&](Index i) {
      Row values = read(x, i / groups, get_block(i % groups, group));
      transform(values, i / groups, i % groups * group);
      round(format, values);
      write(y, i / groups, i % groups * outputs, values);
    });
    return y;
  }
  [[nodiscard]] Row read_rows(const Matrix& x, Range rows) const {
    if (x.is_contiguous())
      return read(x.slice_rows(rows).reshaped(1, rows.size() * x.cols()), 0, {0, rows.size() * x.cols()});
    Row all;
    all.reserve(rows.size() * x.cols());
    for (Index r = rows.begin; r < rows.end; ++r) all.append_range(read(x, r, {0, x.cols()}));
    return all;
  }
  static Number total(std::span<const Number> values) {
    return std::accumulate(values.begin(), values.end(), Number(0));
  }
  static Number squares(const Row& values) {
    return std::inner_product(values.begin(), values.end(), values.begin(), Number(0));
  }
  // 0 if all are finite, and otherwise NaN.
  static Number get_nan_if_non_finite(std::span<const Number> values) {
    using std::isfinite;
    return std::ranges::all_of(values, [](const Number& x) { return isfinite(x); }) ? Number(0)
                                                                                    : Number(kNaN);
  }

 private:
  class Loss;

  // values ← e^(values - top). Returns top, the largest.
  static Number exponentiate(std::span<Number> values) {
    using std::exp;
    Number max_score = *std::max_element(values.begin(), values.end());
    for (Number& value : values) value = exp(value - max_score);
    return max_score;
  }
};

template <typename Number>
Matrix PlainOperators<Number>::elementwise(std::span<const Step> steps,
                                           std::span<const Matrix> inputs) const {
  const Extent extent = broadcast_extent(inputs);
  Matrix y = elements(steps.back().format, extent.rows, extent.cols);
  for_each(extent.rows, extent.cols, [&](Index r) {
    std::vector<Row> values;
    for (const Matrix& input : inputs) {
      values.push_back(read(input, input.rows() == 1 ? 0 : r, {0, input.cols()}));
      Row& row = values.back();
      row.resize(extent.cols, Number(row[0]));
      for (Index c = input.cols(); c < extent.cols && input.cols() > 1; ++c) row[c] = row[c - input.cols()];
    }
    for (const Step& step : steps) {
      Row result = values[step.left];
      const Row& right = values[step.right];
      // The common cases get loops of their own, which vectorize.
      if (step.op == Scalar::multiply) {
        for (Index c = 0; c < extent.cols; ++c) result[c] *= right[c];
      } else if (step.op == Scalar::add) {
        for (Index c = 0; c < extent.cols; ++c) result[c] += right[c];
      } else if (step.op == Scalar::square) {
        for (Index c = 0; c < extent.cols; ++c) result[c] *= result[c];
      } else if (step.op == Scalar::divide) {
        for (Index c = 0; c < extent.cols; ++c) result[c] /= right[c];
      } else if (step.op != Scalar::cast) {
        for (Index c = 0; c < extent.cols; ++c) result[c] = evaluate_naive(step.op, result[c], right[c]);
      }
      round_step(step, values[step.left], result);
      values.push_back(std::move(result));
    }
    write(y, r, 0, values.back());
  });
  return y;
}

template <typename Number>
auto PlainOperators<Number>::products(const Row& x, const Row& weight, Index depth, Format /*inputs*/) const
    -> Row {
  const Index rows = std::ssize(x) / depth;
  const Index outputs = std::ssize(weight) / depth;
  Row y(rows * outputs);
  if constexpr (std::is_floating_point_v<Number>) {
    multiply<Number>({x.data(), weight.data(), y.data(), rows, outputs, depth, outputs});
  } else {
    for (Index i = 0; i < rows * outputs; ++i) {
      const auto token = x.begin() + i / outputs * depth;
      y[i] = std::inner_product(token, token + depth, weight.begin() + i % outputs * depth, Number(0));
    }
  }
  return y;
}

template <typename Number>
Matrix PlainOperators<Number>::linear(Format format, const Matrix& x, const Matrix& weight) const {
  constexpr Index kBlockRows = 192;
  Matrix y = elements(format, x.rows(), weight.rows());
  const Row tokens = read_rows(x, {0, x.rows()});
  for_each(ceil_div(weight.rows(), kBlockRows), kBlockRows * x.size(), [&](Index block) {
    const Range rows = get_block(block, kBlockRows).within({0, weight.rows()});
    const Row sums = products(tokens, read_rows(weight, rows), x.cols(), x.format());
    Row local_values;
    for (Index t = 0; t < x.rows(); ++t) {
      local_values.assign(sums.begin() + t * rows.size(), sums.begin() + (t + 1) * rows.size());
      round(format, local_values);
      write(y, t, rows.begin, local_values);
    }
  });
  return y;
}

template <typename Number>
Matrix PlainOperators<Number>::norm(Format format, const Matrix& x, const Norm& norm) const {
  return map_groups(format, x, norm.group, norm.group, [&](Row& values, Index, Index first) {
    using std::sqrt;
    const auto count = static_cast<Number>(norm.group);
    const Number mean =
        (norm.centered ? Number(total(values) / count) : Number(0)) + get_nan_if_non_finite(values);
    for (Number& value : values) value -= mean;
    const Number scale = 1 / sqrt(squares(values) / count + static_cast<Number>(norm.epsilon));
    for (Number& value : values) value *= scale;
    const Range cols{first, first + norm.group};
    if (!norm.gain.empty())
      std::transform(values.begin(), values.end(), read(norm.gain, 0, cols).begin(), values.begin(),
                     std::multiplies<Number>());
    if (!norm.bias.empty())
      std::transform(values.begin(), values.end(), read(norm.bias, 0, cols).begin(), values.begin(),
                     std::plus<Number>());
  });
}

template <typename Number>
Matrix PlainOperators<Number>::sum(Format format, const Matrix& x, Index group) const {
  return map_groups(format, x, group, 1, [](Row& values, Index, Index) { values = {total(values)}; });
}

template <typename Number>
Matrix PlainOperators<Number>::length(Format format, const Matrix& x, Index group) const {
  using std::sqrt;
  return map_groups(format, x, group, 1, [](Row& values, Index, Index) {
    values = {Number(sqrt(squares(values)) + get_nan_if_non_finite(values))};
  });
}

template <typename Number>
Matrix PlainOperators<Number>::query_key(Format format, const Matrix& q, const Matrix& k,
                                         const Attention& attention) const {
  const SerialScope serial(!std::is_floating_point_v<Number>);
  return query_key_by_linear(*this, format, q, k, attention);
}

template <typename Number>
Matrix PlainOperators<Number>::context(Format format, const Matrix& probs, const Matrix& v,
                                       const Attention& attention) const {
  const SerialScope serial(!std::is_floating_point_v<Number>);
  return context_by_linear(*this, format, probs, v, attention);
}

template <typename Number>
Matrix PlainOperators<Number>::softmax(Format format, const Matrix& scores,
                                       const Attention& attention) const {
  const Index keys = attention.keys().size();
  return map_groups(format, scores, keys, keys, [&](Row& values, Index row, Index) {
    const Range visible = attention.visible(row);
    const std::span seen(values.data() + visible.begin, visible.size());
    const Number defect = attention.unordered_keys > 0 ? Number(0) : get_nan_if_non_finite(seen);
    exponentiate(seen);
    const Number divisor = total(seen) + defect;
    for (Number& value : seen) value /= divisor;
    std::fill_n(values.begin(), visible.begin, Number(0));
    std::fill(values.begin() + visible.end, values.end(), Number(0));
    round(Format::fp32, values);
  });
}

template <typename Number>
Matrix PlainOperators<Number>::wkv(const Recurrence& in, Matrix& state) const {
  const Index size = in.head_size;
  const bool wants_output = !in.receptance.empty();
  Matrix y = wants_output ? elements(Format::fp32, in.key.rows(), in.key.cols()) : Matrix();
  const Matrix next_state = elements(Format::fp32, in.key.cols() / size, size * size);
  for_each(next_state.rows(), size * size * in.key.rows(), [&](Index head) {
    const Range cols = get_block(head, size);
    Row s = state.empty() ? Row(size * size, Number(0))
                          : read(state.reshaped(next_state.rows(), size * size), head, {0, size * size});
    const Row u = wants_output ? read(in.bonus, 0, cols) : Row(size);
    for (Index t = 0; t < in.key.rows(); ++t) {
      const Row k = read(in.key, t, cols);
      const Row v = read(in.value, t, cols);
      const Row w = read(in.decay, t, cols);
      const Row r = wants_output ? read(in.receptance, t, cols) : Row(size);
      Row out(size, Number(0));
      for (Index i = 0; i < size; ++i) {
        for (Index j = 0; j < size; ++j) {
          const Number a = k[i] * v[j];
          out[j] += r[i] * (u[i] * a + s[i * size + j]);
          s[i * size + j] = a + w[i] * s[i * size + j];
        }
      }
      round_state(s);
      round(Format::fp32, out);
      if (wants_output) write(y, t, cols.begin, out);
    }
    write(next_state, head, 0, s);
  });
  state = next_state.reshaped(in.key.cols(), size);
  return y;
}

template <typename Number>
class PlainOperators<Number>::Loss final : public LossSum {
 public:
  explicit Loss(const PlainOperators& owner) : owner_(owner) {}

  void add(const Matrix& logits, std::span<const Index> targets) override {
    const Index before = std::ssize(terms_);
    terms_.resize(before + logits.rows());
    owner_.for_each(logits.rows(), logits.cols(), [&](Index t) {
      using std::log;
      Row row = owner_.read(logits, t, {0, logits.cols()});
      const Number target = row[targets[t]] + get_nan_if_non_finite(row);
      const Number max_score = exponentiate(row);
      terms_[before + t] = log(total(row)) + (max_score - target);
    });
  }

  std::optional<Matrix> mean() override {
    Row mean = {Number(total(terms_) / static_cast<Number>(terms_.size()))};
    Matrix result = owner_.elements(Format::fp32, 1, 1);
    owner_.round(Format::fp32, mean);
    owner_.write(result, 0, 0, mean);
    return result;
  }

 private:
  const PlainOperators& owner_;
  Row terms_;
};

template <typename Number>
std::unique_ptr<LossSum> PlainOperators<Number>::loss(int /*attempt*/) const {
  return std::make_unique<Loss>(*this);
}

extern template class PlainOperators<float>;
extern template class PlainOperators<double>;

}  // namespace ulpgate::plain
