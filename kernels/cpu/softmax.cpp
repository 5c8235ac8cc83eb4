#include <cmath>
#include <cstring>

#include "core/float_environment.h"
#include "core/parallel.h"
#include "kernels/cpu/engine.h"
#include "kernels/cpu/last_tier.h"
#include "kernels/fp64_loss.h"

// The softmax and the loss, which share a sum of exponentials.
namespace ulpgate {
namespace kernels {
namespace {

constexpr Index kRun = 512;  // terms in one partial sum

// x ← e^(x - top). Returns their sum.
double exponentiate(const Simd& simd, double* x, Index count, double top) {
  double total = 0;
  for_each_block({0, count}, kRun, [&](Range run) {
    simd.exp(x + run.begin, run.size(), top);
    total += simd.totals(x + run.begin, run.size()).sum;
  });
  return total;
}

double exponential_error(Index count) {
  return bound_exponential_sum(kExpError, std::min(count, kRun) + count / kRun);
}

class SoftmaxTask {
 public:
  SoftmaxTask(Engine& engine, const Matrix& scores, const Matrix& probs, const Attention& attention)
      : engine_(engine),
        simd_(engine.simd),
        scores_(scores),
        probs_(probs),
        attention_(attention),
        keys_(attention.keys().size()),
        wide_(keys_),
        results_(keys_),
        undecided_(keys_) {}

  void run(Range items) {
    const Format format = probs_.format();
    const bool starts_in_fp32 = is_16_bit(format) && scores_.format() == format;
    Index in_fp32 = 0;
    Index in_fp64 = 0;
    for (Index i = items.begin; i < items.end; ++i) {
      const Index row = i / attention_.heads;
      const Range all = get_block(i % attention_.heads, keys_);
      const Range visible = attention_.visible(row).shifted(all.begin);
      std::memset(probs_.at(row, all.begin), 0, (visible.begin - all.begin) * probs_.element_bytes());
      std::memset(probs_.at(row, visible.end), 0, (all.end - visible.end) * probs_.element_bytes());
      Index left = -1;
      double total = 0;
      if (starts_in_fp32) {
        left = simd_.softmax_fp32(format, scores_.at(row, visible.begin), visible.size(), results_,
                                  probs_.at(row, visible.begin), undecided_, total);
        in_fp32 += visible.size();
      }
      in_fp64 += left < 0 ? visible.size() : left;
      if (left > 0) {
        // A better numerator leaves only the sum's error, which spares most rows a second sum.
        left = round_listed_intervals(row, visible.begin, left, 6.1 * kUnit32, [&](Index u) {
          return std::exp(scores_.get(row, visible.begin + u)) / total;
        });
      }
      if (left != 0) retry(row, visible, left);
    }
    engine_.count(Tier::softmax_fp32, in_fp32);
    engine_.count(Tier::softmax_fp64, in_fp64);
  }

 private:
  [[nodiscard]] bool is_masked(double score) const {
    return attention_.unordered_keys > 0 && score == -kInfinity;
  }

  // `estimate` gives each listed probability within a relative `error`. Returns how many stay listed.
  template <typename Estimate>
  Index round_listed_intervals(Index row, Index first, Index listed, double error, const Estimate& estimate) {
    const auto is_decided = [&](Index u) {
      const std::optional<double> result = try_round_probability(probs_.format(), estimate(u), error);
      probs_.set(row, first + u, result.value_or(0));
      return result.has_value();
    };
    return std::remove_if(&undecided_[0], &undecided_[listed], is_decided) - &undecided_[0];
  }

  // `left` counts the listed results; -1 stands for all.
  void retry(Index row, Range visible, Index left) {
    const Format format = probs_.format();
    const Index count = visible.size();
    simd_.to_double(scores_.format(), scores_.at(row, visible.begin), count, wide_);
    if (left < 0 && !std::isfinite(simd_.totals(wide_, count).sum)) {
      const auto is_usable = [&](double score) { return std::isfinite(score) || is_masked(score); };
      const bool has_key =
          std::any_of(&wide_[0], &wide_[count], [](double score) { return std::isfinite(score); });
      if (!has_key || !std::all_of(&wide_[0], &wide_[count], is_usable)) {
        for (Index u = 0; u < count; ++u) probs_.set(row, visible.begin + u, is_masked(wide_[u]) ? 0 : kNaN);
        return;
      }
    }
    // The fp32 tier has seen that the scores are small, and need no maximum.
    const double reciprocal =
        1 / exponentiate(simd_, wide_, count, left < 0 ? simd_.maximum(wide_, count) : 0);
    const double error = bound_probability(exponential_error(count));
    if (left < 0) {
      simd_.scale(wide_, count, reciprocal);
      left = simd_.try_round_interval(format, {wide_, nullptr, error, count, true}, results_, undecided_);
      simd_.from_float(format, results_, count, probs_.at(row, visible.begin));
    } else {
      left = round_listed_intervals(row, visible.begin, left, error,
                                    [&](Index u) { return wide_[u] * reciprocal; });
    }
    if (left == 0) return;
    const std::span<const std::int32_t> hard = undecided_.first(left);
    softmax_by_mpfr(scores_.values(row, visible), hard, results_);
    for (const std::int32_t u : hard) probs_.set(row, visible.begin + u, round_nearest(format, results_[u]));
    engine_.count(Tier::softmax_mpfr, left);
  }

  Engine& engine_;
  const Simd& simd_;
  const Matrix& scores_;
  const Matrix& probs_;
  const Attention& attention_;
  Index keys_;
  Buffer<double> wide_;
  Buffer<float> results_;
  Buffer<std::int32_t> undecided_;
};

RowLosses compute_row_losses(const Simd& simd, const Matrix& logits, std::span<const Index> targets) {
  RowLosses losses{std::vector(logits.rows(), kNaN), exponential_error(logits.cols())};
  parallel_for(logits.rows(), choose_grain(logits.cols(), 1 << 20), [&](Range rows) {
    const Buffer<double> x(logits.cols());
    for (Index t = rows.begin; t < rows.end; ++t) {
      simd.to_double(logits.format(), logits.at(t), logits.cols(), x);
      if (!std::isfinite(simd.totals(x, logits.cols()).sum)) continue;
      const double top = simd.maximum(x, logits.cols());
      losses.values[t] =
          std::log(exponentiate(simd, x, logits.cols(), top)) + (top - logits.get(t, targets[t]));
    }
  });
  return losses;
}

}  // namespace
}  // namespace kernels

Matrix Kernels::softmax(Format format, const Matrix& scores, const Attention& attention) const {
  Matrix probs(format, scores.rows(), scores.cols());
  parallel_for(scores.rows() * attention.heads, choose_grain(attention.keys().size(), 1 << 14),
               [&](Range items) { kernels::SoftmaxTask(*engine_, scores, probs, attention).run(items); });
  return probs;
}

std::unique_ptr<LossSum> Kernels::loss(int attempt) const {
  engine_->count(attempt == 0 ? Tier::loss_fp64 : Tier::loss_mpfr, 1);
  if (attempt > 0) return kernels::loss_by_mpfr(64L << attempt);
  return std::make_unique<kernels::Fp64Loss>(
      std::bind_front(kernels::compute_row_losses, std::cref(engine_->simd)));
}

}  // namespace ulpgate
