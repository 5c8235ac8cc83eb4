#include "conformance/judge/attention_noise.h"

#include <cmath>
#include <numbers>
#include <ranges>

#include "conformance/interpreters/interval_arithmetic.h"
#include "core/layout.h"
#include "core/parallel.h"

namespace ulpgate::judge {
namespace {

constexpr double kMaxScoreError = 0.25;  // beyond which the softmax is not linear in it
// Rounding a score adds noise in proportion to its size. Unless the result shows that very rounding, it is
// allowed the noise of a score of this size, at most.
constexpr double kMaxNoisyScore = 4;
constexpr double kMaxFp32Sum = 0x1p116;

std::vector<double> get_column_maxima(const Matrix& x) {
  std::vector<double> maxima(x.cols());
  parallel_for(x.cols(), std::max<Index>(64, choose_grain(x.rows(), 1 << 18)), [&](Range cols) {
    for (Index r = 0; r < x.rows(); ++r) {
      for (auto&& [maximum, value] :
           std::views::zip(maxima | std::views::drop(cols.begin), x.values(r, cols)))
        maximum = std::isfinite(maximum + value) ? std::max(maximum, std::abs(value)) : kNaN;
    }
  });
  return maxima;
}

double get_score_scale(const Expr& scores) {
  const Expr scaled = find_node(scores, [](const Node& node) {
    return node.is(Scalar::multiply) && node.args[0]->is<op::QueryKey>() && match_constant(node.args[1]);
  });
  return scaled ? std::abs(match_constant(scaled->args[1]).value_or(1)) : 1;
}

}  // namespace

double get_rounding_variance(Format format, double x) {
  const double step = std::max({get_ulp(format, x), 32 * kUnit * std::abs(x), kFlushed});
  return step * step / 12;
}

// The product and the score are each rounded; the first by up to twice as much, relative to its size.
double get_score_variance(Format format, double score) {
  return 3 * get_rounding_variance(format, std::clamp(std::abs(score), 1.0, kMaxNoisyScore));
}

double RowError::add(double value, double center, double element_variance) {
  const double squared = std::isfinite(value) ? (value - center) * (value - center) : kInfinity;
  squared_error += squared;
  variance += element_variance;
  squared_size += center * center;
  max_squared_z = std::max(max_squared_z, squared / element_variance);
  return squared / element_variance;
}

double RowError::get_ratio() const {
  return std::max(std::sqrt(squared_error / variance),
                  std::sqrt(max_squared_z) * kMaxRowRatio / kMaxElementRatio);
}

std::vector<AttentionForm> list_attention_forms(const StageContext& context, const Expr& formula) {
  std::vector<AttentionForm> forms = {{formula}};
  const Expr& probabilities = formula->args[0];
  const Expr& scores = probabilities->args[0];
  const Rounding b{scores->format};
  if (!is_16_bit(b.format) || !find_node(scores, &Node::is<op::QueryKey>)) return forms;
  forms.push_back({formula, true});

  // `compute` gets the products in fp32. Its result, and the steps after it, are rounded or stay in fp32.
  const auto add = [&](const std::function<Expr(const Expr& products, double scale)>& compute) {
    for (const bool is_rounded : {true, false}) {
      const auto replace = [&](const FormulaSite&, const Expr&, const Expr& products, double scale) {
        return compute(products.with_format(Format::fp32), scale)
            .with_format(is_rounded ? b.format : Format::fp32);
      };
      if (const Expr variant =
              at_scaled_scores(replace)({is_rounded ? scores : widen_to_fp32(scores), context.site.dtype}))
        forms.push_back({formula.with_arg(0, probabilities.with_arg(0, variant)), true});
    }
  };
  // The scale is a Python number, or it or its reciprocal is a tensor of the inputs' format.
  const std::array<std::function<Unrounded(const Expr&, double)>, 3> scalings = {
      [](const Expr& x, double scale) { return x * constant(scale); },
      [b](const Expr& x, double scale) { return x * b(constant(scale)); },
      [b](const Expr& x, double scale) { return x / b(constant(1 / scale)); }};
  const auto scale_operand = [&](const Expr& qk, std::size_t index, double scale, std::size_t scaling = 0) {
    return qk.with_arg(index, b(scalings[scaling](qk->args[index], scale)));
  };
  add([&](const Expr& qk, double scale) { return to_fp32(qk * constant(scale)); });
  for (std::size_t scaling = 0; scaling < scalings.size(); ++scaling) {
    add([&](const Expr& qk, double scale) {
      return to_fp32(scalings[scaling](qk.with_format(b.format), scale));
    });
    add([&](const Expr& qk, double scale) { return scale_operand(qk, 0, scale, scaling); });
  }
  add([&](const Expr& qk, double scale) { return scale_operand(qk, 1, scale); });
  add([&](const Expr& qk, double scale) {
    return scale_operand(scale_operand(qk, 0, std::sqrt(scale)), 1, std::sqrt(scale));
  });
  add([&](const Expr& qk, double scale) {
    return to_fp32(scale_operand(qk, 0, scale * std::numbers::log2e) * constant(std::numbers::ln2));
  });
  return forms;
}

AttentionNoise::AttentionNoise(const StageContext& context)
    : context_(context), products_(find_node(context.site.formula->args[0], &Node::is<op::QueryKey>)) {
  const Expr& formula = context.site.formula;
  const Range keys{0, formula->get_attention(context.rows).keys().end};
  max_values_ = get_column_maxima(context.evaluate_rows(context.kernels, formula->args[1], keys));
  if (products_) max_key_lengths_ = get_column_maxima(evaluate_lengths(products_->args[1], keys));
}

Matrix AttentionNoise::evaluate_lengths(const Expr& heads, Range rows) const {
  return context_.evaluate_rows(context_.ideal.operators(), to_fp32(length(heads)), rows);
}

// An error δ in score u moves y by p·δ·(v - y), and one in its probability by δ·v. So
//   σ² = Σ p²·var(score)·(v - y)² + Σ var(p)·v² + var(y).
NoisePrediction AttentionNoise::predict(const AttentionForm& form, Range rows) const {
  const Operators& ideal = context_.ideal.operators();
  const Expr& probabilities = form.formula->args[0];
  const Expr& score_formula = probabilities->args[0];
  const Attention attention = form.formula->get_attention(rows);
  const Index key_count = attention.keys().size();
  const Format format = probabilities->format;
  const auto evaluate_scores = [&](const Operators& operators, const Expr& formula) {
    return remap_key_range(context_.evaluate_rows(operators, formula, rows),
                           score_formula->get_attention(rows).keys(), attention.keys());
  };
  // A score near a rounding boundary may go either way.
  const Expr divided = divide_scores({score_formula, context_.site.dtype});
  const Matrix ranges =
      form.rounds_scores ? evaluate_scores(Intervals({}), divided ? divided : score_formula) : Matrix();
  const Matrix scores = evaluate_scores(form.rounds_scores ? context_.kernels : ideal, score_formula);
  const Matrix p = ideal.softmax(format, scores, attention);
  const Matrix v = context_.evaluate_rows(ideal, form.formula->args[1], attention.keys());
  const Matrix y = ideal.context(Format::fp32, p, v, attention);

  // An fp32 product of q and k errs by a few u·‖q‖·‖k‖.
  const Expr products = find_node(score_formula, &Node::is<op::QueryKey>);
  const Matrix query_lengths = products ? evaluate_lengths(products->args[0], rows) : Matrix();
  const Matrix key_lengths = products ? evaluate_lengths(products->args[1], attention.keys()) : Matrix();
  const double scale = get_score_scale(score_formula);
  const Matrix from_scores = Matrix::zeros(Format::fp64, p.rows(), p.cols());
  const Matrix from_both = Matrix::zeros(Format::fp64, p.rows(), p.cols());
  const Matrix totals = Matrix::zeros(Format::fp64, p.rows(), attention.heads);
  const Matrix may_flip = Matrix::zeros(Format::boolean, p.rows(), attention.heads);
  parallel_for_each(p.rows() * attention.heads, choose_grain(key_count, 1 << 12), [&](Index task) {
    const Index r = task / attention.heads;
    const Index head = task % attention.heads;
    const Range visible = attention.visible(r);
    const std::vector<double> row = scores.values(r, visible.shifted(head * key_count));
    const double max_score = std::ranges::max(row);
    double& total = *totals.at<double>(r, head);
    for (Index u = visible.begin; u < visible.end; ++u) {
      const Index c = head * key_count + u;
      const double score = row[u - visible.begin];
      const double probability = *p.at<double>(r, c);
      if (score == -kInfinity) continue;
      const double size = products
                              ? *query_lengths.at<double>(r, head) *
                                    *key_lengths.at<double>(u, head * key_lengths.cols() / attention.heads)
                              : 0;
      const auto is_decisive = [&](double error) {
        return !(error <= kMaxScoreError || score + 4 * error < max_score - 20);
      };
      double error =
          4 * kUnit * (form.rounds_scores && is_16_bit(scores.format()) ? 0 : size * scale + std::abs(score));
      if (size >= kMaxFp32Sum || is_decisive(error)) total = kInfinity;
      const double flip = form.rounds_scores ? get_half_width(get_interval(ranges, r, c)) : 0;
      if (is_decisive(flip)) may_flip.set(r, head, 1);
      if (flip <= kMaxScoreError) error = std::max(error, flip);
      if (probability == 0) continue;
      const double variance = probability * probability * (error * error + get_score_variance(format, score));
      *from_scores.at<double>(r, c) = variance;
      *from_both.at<double>(r, c) = variance + get_rounding_variance(format, probability);
      total += variance;
    }
  });
  const Matrix second =
      ideal.context(Format::fp32, from_both, ideal.apply(Scalar::square, Format::fp32, v), attention);
  const Matrix first = ideal.context(Format::fp32, from_scores, v, attention);
  return {y,
          Matrix::generate(Format::fp64, y.rows(), y.cols(),
                           [&](Index r, Index c) {
                             const double mean = y.get(r, c);
                             const double spread = second.get(r, c) - 2 * mean * first.get(r, c) +
                                                   mean * mean * totals.get(r, c / attention.head_size);
                             return std::abs(spread) + get_rounding_variance(format, mean) + 0x1p-240;
                           }),
          may_flip};
}

NoiseMeasurement AttentionNoise::measure(const NoisePrediction& prediction, Range rows,
                                         const Matrix& contract, const Matrix& actual,
                                         bool trusts_contract) const {
  const Expr& formula = context_.site.formula;
  const Index head_count = formula->shape[1];
  const Index size = formula->shape[2];
  const Index group_size = head_count * size / std::ssize(max_values_);
  const Matrix query_lengths = products_ ? evaluate_lengths(products_->args[0], rows) : Matrix();
  const double max_product = products_ ? std::min(kMaxFp32Sum, get_max_finite(products_->format)) : 0;
  NoiseMeasurement result;
  result.furthest.row = rows.begin;
  for (Index r = 0; r < rows.size(); ++r) {
    for (Index head = 0; head < head_count; ++head) {
      const Range cols = get_block(head, size);
      const std::vector<double> values = actual.values(r, cols);
      const std::vector<double> expected = contract.values(r, cols);
      if (trusts_contract && std::ranges::equal(values, expected, is_same_value)) continue;
      const double product_bound =
          products_ ? query_lengths.get(r, head) * max_key_lengths_[head / group_size] : 0;
      RowError error;
      Index furthest = cols.begin;
      std::vector<Element> outliers;
      for (Index i = 0; i < size; ++i) {
        const double center = prediction.center.get(r, cols.begin + i);
        const double variance = prediction.variance.get(r, cols.begin + i);
        const bool may_be_non_finite = !(product_bound < max_product) || !std::isfinite(expected[i]) ||
                                       !(max_values_[head / group_size * size + i] < 0x1p56);
        if (!std::isfinite(center + variance) || (may_be_non_finite && !std::isfinite(values[i]))) {
          result.unbounded_count += std::isfinite(expected[i]) ? 1 : 0;
          continue;
        }
        const double previous_max = error.max_squared_z;
        const double squared_z = error.add(values[i], center, variance);
        if (squared_z > previous_max) furthest = cols.begin + i;
        result.squared_error += squared_z;
        if (squared_z > kMaxRowRatio) outliers.push_back({rows.begin + r, cols.begin + i});
      }
      if (error.variance == 0) continue;
      const double ratio = error.get_ratio();
      // A product past the format's range also outweighs a mask that is its lowest number.
      const bool is_excused = ratio > kMaxRowRatio && std::isfinite(ratio) &&
                              (prediction.may_flip.get(r, head) != 0 || product_bound >= max_product);
      if (is_excused || error.is_vacuous()) result.unbounded_count += size;
      if (is_excused) continue;
      if (ratio > kMaxRowRatio) {
        result.violations.append_range(outliers);
        ++result.violated_row_count;
      }
      if (ratio <= result.max_ratio) continue;
      result.max_ratio = ratio;
      result.furthest = {rows.begin + r, furthest};
      result.allowed =
          widen_interval({prediction.center.get(r, furthest), prediction.center.get(r, furthest)},
                         kMaxRowRatio * std::sqrt(prediction.variance.get(r, furthest)));
    }
  }
  return result;
}

}  // namespace ulpgate::judge
