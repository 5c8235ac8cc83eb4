#include "conformance/judge/attention_screen.h"

#include "conformance/interpreters/eigen/product.h"
#include "conformance/judge/attention_noise.h"
#include "core/graph.h"
#include "core/layout.h"
#include "core/parallel.h"
#include "kernels/cpu/simd.h"

namespace ulpgate::judge {
namespace {

constexpr Index kScreenedKeyCount = 256;  // at one time
constexpr Index kKeyStride = 4;

// y = x · weightᵀ, of contiguous matrices.
void multiply_in_fp32(const Matrix& x, const Matrix& weight, const Matrix& y) {
  plain::multiply<float>(
      {x.at<float>(0), weight.at<float>(0), y.at<float>(0), x.rows(), weight.rows(), x.cols(), y.stride()});
}

double get_max_length(const StageContext& context, const Expr& heads, Range rows) {
  return get_max_magnitude(context.evaluate_rows(context.kernels, to_fp32(length(heads)), rows));
}

}  // namespace

// Over the keys of each query, with e the exponential of a score less the largest.
struct AttentionScreen::HeadSums {
  std::vector<double> total;          // Σ e
  Matrix weighted;                    // Σ e·v
  std::vector<double> squared_total;  // Σ e², and
  Matrix squared_weighted;            // Σ e²·v², both over every kKeyStride-th key
};

std::unique_ptr<AttentionScreen> AttentionScreen::create(const StageContext& context) {
  const Expr& formula = context.site.formula;
  const Expr& scores = formula->args[0]->args[0];
  const Format format = formula->args[0]->format;
  const auto [products, factor] = match_binary(scores, Scalar::multiply);
  const std::optional<double> scale = match_constant(factor);
  if (!scale || !products->is<op::QueryKey>() || !is_16_bit(format) ||
      context.judged_column_count != formula->width)
    return nullptr;
  const Range keys{0, formula->get_attention(context.rows).keys().end};
  const Kernels& kernels = context.kernels;
  const Matrix values = context.evaluate_rows(kernels, formula->args[1], keys);
  const double max_product = get_max_length(context, products->args[0], context.rows) *
                             get_max_length(context, products->args[1], keys);
  // The contract stays finite, and this pass errs by under a sixteenth of a score's rounding noise.
  const double limit = std::min(0x1p30, get_max_finite(format) / 4);
  if (!(max_product < limit && get_max_magnitude(values) < limit &&
        4 * 0x1p-24 * max_product * std::abs(*scale) < get_ulp(format, 1) / 32))
    return nullptr;

  AttentionScreen screen(context);
  screen.queries_ =
      context.evaluate_rows(kernels, to_fp32(products->args[0] * constant(*scale)), context.rows);
  screen.head_size_ = products->args[0]->shape[2];
  const Matrix all_keys = context.evaluate_rows(kernels, products->args[1], keys);
  screen.heads_.resize(all_keys.cols() / screen.head_size_);
  parallel_for_each(std::ssize(screen.heads_), 1, [&](Index head) {
    for_each_block(keys, kScreenedKeyCount, [&](Range block) {
      const Matrix channels = kernels.cast(
          Format::fp32,
          transpose_matrix(values.slice_rows(block).slice_cols(get_block(head, formula->shape[2]))));
      const Matrix squares(Format::fp32, channels.rows(), ceil_div(block.size(), kKeyStride));
      for (Index c = 0; c < squares.rows(); ++c) {
        for (Index i = 0; i < squares.cols(); ++i)
          *squares.at<float>(c, i) =
              *channels.at<float>(c, i * kKeyStride) * *channels.at<float>(c, i * kKeyStride);
      }
      screen.heads_[head].push_back(
          {kernels
               .cast(Format::fp32, all_keys.slice_rows(block).slice_cols(get_block(head, screen.head_size_)))
               .clone(),
           channels, squares});
    });
  });
  return std::make_unique<AttentionScreen>(std::move(screen));
}

auto AttentionScreen::sum_head(const Attention& attention, Range rows, Index head) const -> HeadSums {
  const kernels::Simd& simd = *kernels::get_simd(context_.kernels.path());
  const std::vector<KeyBlock>& blocks = heads_[head * std::ssize(heads_) / attention.heads];
  const Index row_count = rows.size();
  const Index channel_count = blocks[0].values.rows();
  const Matrix queries =
      queries_.slice_rows(rows.shifted(-context_.rows.begin)).slice_cols(get_block(head, head_size_)).clone();
  HeadSums sums{std::vector<double>(row_count), Matrix::zeros(Format::fp32, row_count, channel_count),
                std::vector<double>(row_count), Matrix::zeros(Format::fp32, row_count, channel_count)};
  std::vector<float> largest(row_count, -0x1p100F);
  std::vector<float> corrections(row_count);
  const Matrix part(Format::fp32, row_count, channel_count);
  // Rescales a running sum to the largest score so far, to this power, and adds a block's part.
  const auto accumulate = [&](const Matrix& sum, int power) {
    for (Index r = 0; r < row_count; ++r) {
      const float correction = power == 1 ? corrections[r] : corrections[r] * corrections[r];
      std::transform(sum.at<float>(r), sum.at<float>(r, channel_count), part.at<float>(r), sum.at<float>(r),
                     [correction](float before, float added) { return before * correction + added; });
    }
  };
  const Range keys = attention.keys();
  for (Index index = keys.begin / kScreenedKeyCount; index * kScreenedKeyCount < keys.end; ++index) {
    const KeyBlock& block = blocks[index];
    const Index key_count = block.keys.rows();
    const Matrix powers(Format::fp32, row_count, key_count);
    const Matrix squares(Format::fp32, row_count, block.squared_values.cols());
    multiply_in_fp32(queries, block.keys, powers);
    for (Index r = 0; r < row_count; ++r) {
      auto* row = powers.at<float>(r);
      const Range visible = attention.visible(r).shifted(keys.begin - index * kScreenedKeyCount);
      const Index first = std::clamp<Index>(visible.begin, 0, key_count);
      const Index end = std::clamp<Index>(visible.end, 0, key_count);
      std::fill(row, row + first, 0);
      std::fill(row + end, row + key_count, 0);
      const float previous = largest[r];
      const float total = simd.exp_from_largest(row + first, end - first, largest[r]);
      corrections[r] = std::exp(previous - largest[r]);
      float squared_total = 0;
      for (Index i = 0; i < squares.cols(); ++i)
        squared_total += *squares.at<float>(r, i) = row[i * kKeyStride] * row[i * kKeyStride];
      sums.total[r] = sums.total[r] * corrections[r] + total;
      sums.squared_total[r] = sums.squared_total[r] * corrections[r] * corrections[r] + squared_total;
    }
    multiply_in_fp32(powers, block.values, part);
    accumulate(sums.weighted, 1);
    multiply_in_fp32(squares, block.squared_values, part);
    accumulate(sums.squared_weighted, 2);
  }
  return sums;
}

// Of the variance that AttentionNoise::predict gives, this keeps the result's own rounding, and the least
// that a score's rounding adds, for some of the keys, with (v - y)² ≥ v²/2 - y².
std::vector<double> AttentionScreen::bound_ratios(Range rows, const Matrix& actual) const {
  const Expr& formula = context_.site.formula;
  const Format format = formula->args[0]->format;
  const Attention attention = formula->get_attention(rows);
  const double score_variance = get_score_variance(format, 0);
  const Matrix ratios(Format::fp64, rows.size(), attention.heads);
  parallel_for_each(attention.heads, 1, [&](Index head) {
    const HeadSums sums = sum_head(attention, rows, head);
    for (Index r = 0; r < rows.size(); ++r) {
      const std::vector<double> values = actual.values(r, get_block(head, formula->shape[2]));
      const double reciprocal = 1 / sums.total[r];
      RowError error;
      for (Index c = 0; c < std::ssize(values); ++c) {
        const double y = *sums.weighted.at<float>(r, c) * reciprocal;
        const double spread = *sums.squared_weighted.at<float>(r, c) / 2 - y * y * sums.squared_total[r];
        error.add(values[c], y,
                  get_rounding_variance(format, y) +
                      score_variance * std::max(0.0, spread) * reciprocal * reciprocal);
      }
      *ratios.at<double>(r, head) = error.is_vacuous() ? kInfinity : error.get_ratio();
    }
  });
  std::vector<double> largest(rows.size());
  for (Index r = 0; r < rows.size(); ++r) largest[r] = get_max_magnitude(ratios.slice_rows({r, r + 1}));
  return largest;
}

}  // namespace ulpgate::judge
