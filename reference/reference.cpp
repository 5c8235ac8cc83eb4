#include <cmath>

#include "core/float_environment.h"
#include "core/layout.h"
#include "core/operators.h"
#include "core/parallel.h"
#include "reference/enclosure.h"
#include "reference/exact_dot.h"
#include "reference/scalar.h"
#include "ulpgate/backends.h"

namespace ulpgate {
namespace {

using reference::decide;
using reference::Enclosure;
using reference::evaluate;
using reference::Exact;
using reference::Factors;
using reference::kFirstPrecision;
using reference::round_to;

// Calls visit(row, part) for `parts` parts of each row, in parallel.
template <typename Visit>
void for_each_part(Index rows, Index parts, const Visit& visit) {
  parallel_for_each(rows * parts, std::clamp<Index>(rows * parts / 64, 1, 256),
                    [&](Index i) { visit(i / parts, i % parts); });
}

template <typename Value>
Matrix compute_elements(Format format, Index rows, Index cols, const Value& value) {
  Matrix result(format, rows, cols);
  for_each_part(rows, cols, [&](Index r, Index c) { result.set(r, c, value(r, c)); });
  return result;
}

bool is_finite(double x) { return std::isfinite(x); }

// Σ e^(x - top). Taking out the largest changes no result, and keeps the terms in MPFR's range.
Enclosure sum_of_exponentials(std::span<const double> row, double top, long precision) {
  Enclosure total(0.0, precision);
  for (const double x : row) total = total + exp(Enclosure(x, precision) - Enclosure(top, precision));
  return total;
}

class EnclosedLoss final : public LossSum {
 public:
  explicit EnclosedLoss(long precision) : precision_(precision), total_(0.0, precision) {}

  void add(const Matrix& logits, std::span<const Index> targets) override {
    std::vector terms(logits.rows(), Enclosure(kNaN, precision_));
    parallel_for_each(logits.rows(), 1, [&](Index t) {
      const std::vector<double> row = logits.values(t);
      if (!std::all_of(row.begin(), row.end(), is_finite)) return;
      const double top = *std::max_element(row.begin(), row.end());
      terms[t] = log(sum_of_exponentials(row, top, precision_)) +
                 Enclosure(Exact(top) - Exact(row[targets[t]]), precision_);
    });
    for (const Enclosure& term : terms) total_ = total_ + term;
    count_ += static_cast<double>(logits.rows());
  }

  std::optional<Matrix> mean() override {
    const DefaultFloatEnvironment environment;
    const std::optional<double> mean = (total_ / Enclosure(count_, precision_)).rounded(Format::fp32);
    return mean ? std::optional(Matrix::scalar(Format::fp32, *mean)) : std::nullopt;
  }

 private:
  long precision_;
  Enclosure total_;
  double count_ = 0;
};

}  // namespace

Matrix Reference::elementwise(std::span<const Step> steps, std::span<const Matrix> inputs) const {
  std::vector<Matrix> values(inputs.begin(), inputs.end());
  const Extent extent = broadcast_extent(inputs);
  for (const Step& step : steps) {
    const Matrix& a = values[step.left];
    const Matrix& b = values[step.right];
    values.push_back(compute_elements(step.format, extent.rows, extent.cols, [&](Index r, Index c) {
      return evaluate(step.op, step.format, get_broadcast(a, r, c), get_broadcast(b, r, c));
    }));
  }
  return values.back();
}

Matrix Reference::linear(Format format, const Matrix& x, const Matrix& weight) const {
  std::vector<Factors> tokens;
  tokens.reserve(x.rows());
  for (Index t = 0; t < x.rows(); ++t) tokens.emplace_back(x, t);
  Matrix y(format, x.rows(), weight.rows());
  for_each_part(weight.rows(), 1, [&](Index n, Index) {
    const Factors weights(weight, n);
    for (Index t = 0; t < x.rows(); ++t) y.set(t, n, round_to(format, exact_dot(tokens[t], weights)));
  });
  return y;
}

// Multiplied through by n, so that all but the root is exact:
//   (x - mean) / sqrt(variance + ε) = (n·x - Σx) / sqrt(n·Σx² - (Σx)² + n²·ε).
Matrix Reference::norm(Format format, const Matrix& x, const Norm& norm) const {
  Matrix y(format, x.rows(), x.cols());
  const Factors ones = Factors::ones(norm.group);
  for_each_part(x.rows(), x.cols() / norm.group, [&](Index t, Index g) {
    const Range cols = get_block(g, norm.group);
    const Factors group(x, t, cols);
    const Exact n = norm.group;
    const Exact total = norm.centered ? exact_dot(group, ones) : Exact(0);
    const Exact radicand = group.all_finite()
                               ? n * exact_dot(group, group) - total * total + n * n * Exact(norm.epsilon)
                               : Exact(kNaN);
    for (Index c = cols.begin; c < cols.end; ++c) {
      const Exact gain = norm.gain.empty() ? 1 : norm.gain.get(0, c);
      const Exact numerator = (n * Exact(x.get(t, c)) - total) * gain;
      // Adding +0 turns an exact -0 into +0, and adding -0 changes nothing.
      const double bias = !norm.centered ? -0.0 : norm.bias.empty() ? 0.0 : norm.bias.get(0, c) + 0.0;
      y.set(t, c, decide(format, [&](long precision) {
              return Enclosure(numerator, precision) / sqrt(Enclosure(radicand, precision)) +
                     Enclosure(bias, precision);
            }));
    }
  });
  return y;
}

Matrix Reference::sum(Format format, const Matrix& x, Index group) const {
  const Factors ones = Factors::ones(group);
  return compute_elements(format, x.rows(), x.cols() / group, [&](Index t, Index g) {
    return round_to(format, exact_dot(Factors(x, t, get_block(g, group)), ones));
  });
}

Matrix Reference::length(Format format, const Matrix& x, Index group) const {
  return compute_elements(format, x.rows(), x.cols() / group, [&](Index t, Index g) {
    const Factors vector(x, t, get_block(g, group));
    if (!vector.all_finite()) return kNaN;
    const Exact squares = exact_dot(vector, vector);
    return decide(format, [&](long precision) { return sqrt(Enclosure(squares, precision)); });
  });
}

Matrix Reference::query_key(Format format, const Matrix& q, const Matrix& k,
                            const Attention& attention) const {
  const Index keys = attention.keys().size();
  Matrix scores = Matrix::zeros(format, q.rows(), attention.heads * keys);
  for_each_part(q.rows(), attention.heads, [&](Index t, Index h) {
    const Factors query(q, t, get_block(h, attention.head_size));
    for (Index u = attention.visible(t).begin; u < attention.visible(t).end; ++u) {
      scores.set(t, h * keys + u,
                 round_to(format, exact_dot(query, Factors(k, u, attention.shared_columns(k, h)))));
    }
  });
  return scores;
}

Matrix Reference::softmax(Format format, const Matrix& scores, const Attention& attention) const {
  Matrix probs = Matrix::zeros(format, scores.rows(), scores.cols());
  for_each_part(scores.rows(), attention.heads, [&](Index t, Index h) {
    const Range visible = attention.visible(t).shifted(h * attention.keys().size());
    const auto is_masked = [&](double x) { return attention.unordered_keys > 0 && x == -kInfinity; };
    std::vector<double> row = scores.values(t, visible);
    std::erase_if(row, is_masked);
    if (row.empty()) return;
    const double top =
        std::all_of(row.begin(), row.end(), is_finite) ? *std::max_element(row.begin(), row.end()) : kNaN;

    const Enclosure first_total = sum_of_exponentials(row, top, kFirstPrecision);
    for (Index u = visible.begin; u < visible.end; ++u) {
      const double x = scores.get(t, u);
      if (is_masked(x)) continue;
      const double wide = decide(Format::fp32, [&](long precision) {
        return exp(Enclosure(x, precision) - Enclosure(top, precision)) /
               (precision == kFirstPrecision ? first_total : sum_of_exponentials(row, top, precision));
      });
      probs.set(t, u, evaluate(Scalar::cast, format, wide));
    }
  });
  return probs;
}

Matrix Reference::context(Format format, const Matrix& probs, const Matrix& v,
                          const Attention& attention) const {
  const Matrix channels = transpose_matrix(v);
  Matrix y(format, probs.rows(), attention.heads * attention.head_size);
  for_each_part(probs.rows(), attention.heads, [&](Index t, Index h) {
    const Range visible = attention.visible(t);
    const Factors weights(probs, t, visible.shifted(h * attention.keys().size()));
    for (Index j = 0; j < attention.head_size; ++j) {
      const Factors values(channels, attention.shared_columns(v, h).begin + j, visible);
      y.set(t, h * attention.head_size + j, round_to(format, exact_dot(weights, values)));
    }
  });
  return y;
}

Matrix Reference::wkv(const Recurrence& in, Matrix& state) const {
  const auto add = [](double a, double b) { return evaluate(Scalar::add, Format::fp32, a, b); };
  const auto multiply = [](double a, double b) { return evaluate(Scalar::multiply, Format::fp32, a, b); };
  const Index size = in.head_size;
  const bool wants_output = !in.receptance.empty();
  const Matrix s = state.empty() ? Matrix::zeros(Format::fp32, in.key.cols(), size) : state.clone();
  Matrix y = wants_output ? Matrix(Format::fp32, in.key.rows(), in.key.cols()) : Matrix();

  // Each value channel j of each head has a column of the state to itself.
  for_each_part(in.key.cols() / size, size, [&](Index head, Index j) {
    const Range keys = get_block(head, size);
    const Matrix read(Format::fp32, 1, size);
    for (Index t = 0; t < in.key.rows(); ++t) {
      for (Index i = keys.begin; i < keys.end; ++i) {
        const double k = in.key.get(t, i);
        const double v = in.value.get(t, keys.begin + j);
        const double a = k * v == 0 ? 0.0 : multiply(k, v);  // a sum of one term: an exact zero is +0
        if (wants_output) read.set(0, i - keys.begin, add(multiply(in.bonus.get(0, i), a), s.get(i, j)));
        s.set(i, j, add(a, multiply(in.decay.get(t, i), s.get(i, j))));
      }
      if (wants_output) {
        y.set(t, keys.begin + j,
              round_to(Format::fp32, exact_dot(Factors(in.receptance, t, keys), Factors(read, 0))));
      }
    }
  });
  state = s;
  return y;
}

std::unique_ptr<LossSum> Reference::loss(int attempt) const {
  return std::make_unique<EnclosedLoss>(kFirstPrecision << attempt);
}

}  // namespace ulpgate
