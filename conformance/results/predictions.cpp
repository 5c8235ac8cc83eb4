#include "conformance/results/predictions.h"

#include <Eigen/Core>
#include <cmath>
#include <numeric>

#include "core/parallel.h"

namespace ulpgate {
namespace {

Eigen::Map<const Eigen::ArrayXd> view_array(const std::vector<double>& values) {
  return {values.data(), std::ssize(values)};
}

// The distribution that top-p sampling draws from: the likeliest tokens, up to and including the one that
// brings their mass to top_p. Equal tokens go by id. The cut is found by selection, not by sorting.
std::vector<double> nucleus(const std::vector<double>& logits, Sampling sampling) {
  const std::vector<double> p = Distribution(logits, std::max(sampling.temperature, 1e-30)).probabilities;
  // All the tokens below this have less than 1 - top_p together.
  const double least = 0.5 * (1 - sampling.top_p) / static_cast<double>(p.size());
  std::vector<std::int32_t> order;
  for (std::int32_t i = 0; i < std::ssize(p); ++i) {
    if (p[i] >= least) order.push_back(i);
  }
  const auto likelier = [&](std::int32_t a, std::int32_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  };
  auto first = order.begin();
  double kept = 0;
  for (auto last = order.end(); last - first > 1;) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, likelier);
    const double mass =
        std::accumulate(first, middle, kept, [&](double sum, std::int32_t i) { return sum + p[i]; });
    (mass < sampling.top_p ? first : last) = middle;
    if (mass < sampling.top_p) kept = mass;
  }
  kept += p[*first];
  std::vector<double> result(p.size());
  std::for_each(order.begin(), first + 1, [&](std::int32_t i) { result[i] = p[i] / kept; });
  return result;
}

struct Position : Divergence {
  double largest_error = 0;
  ChangedTopToken top{};
  Index set_changes = 0;
  double sampling_distance = 0;
};

Position compare(const std::vector<double>& ideal_values, const std::vector<double>& logits, Index next_token,
                 Sampling sampling) {
  const Distribution truth(ideal_values);
  const Distribution other(logits);
  Position at{measure_divergence(truth, other, next_token)};
  if (std::isnan(at.kl)) return at;
  const std::vector<double> true_set = nucleus(ideal_values, sampling);
  const std::vector<double> set = nucleus(logits, sampling);
  at.largest_error = (view_array(logits) - view_array(ideal_values)).abs().maxCoeff();
  at.set_changes = ((view_array(true_set) > 0) != (view_array(set) > 0)).count();
  at.sampling_distance = (view_array(true_set) - view_array(set)).abs().sum() / 2;
  at.top = {0, truth.top_token, other.top_token,
            ideal_values[truth.top_token] - ideal_values[other.top_token]};
  return at;
}

}  // namespace

Distribution::Distribution(std::vector<double> logits, double temperature)
    : logarithms(std::move(logits)),
      probabilities(logarithms.size()),
      top_token(std::ranges::max_element(logarithms) - logarithms.begin()),
      is_finite(view_array(logarithms).allFinite()) {
  Eigen::Map<Eigen::ArrayXd> log_p(logarithms.data(), std::ssize(logarithms));
  Eigen::Map<Eigen::ArrayXd> p(probabilities.data(), std::ssize(probabilities));
  log_p = (log_p - double{logarithms[top_token]}) * (1 / temperature);
  p = (log_p < -700).select(0, log_p.max(-700).exp().eval());
  const double total = p.sum();
  p *= 1 / total;
  log_p -= std::log(total);
}

Divergence measure_divergence(const Distribution& truth, const Distribution& other, Index next_token) {
  const bool has_next = next_token >= 0 && next_token < std::ssize(truth.logarithms);
  const double true_loss = has_next && truth.is_finite ? -truth.logarithms[next_token] : kNaN;
  if (!truth.is_finite || !other.is_finite) return {.true_loss = true_loss};
  const auto p = view_array(truth.probabilities);
  // p·d + q - p sums to the same as p·d, but no term is negative, so the terms do not cancel.
  const double kl = (p * (view_array(truth.logarithms) - view_array(other.logarithms)) +
                     (view_array(other.probabilities) - p))
                        .max(0)
                        .sum();
  return {kl, true_loss, has_next ? -other.logarithms[next_token] : kNaN, truth.top_token == other.top_token};
}

void PredictionDrift::add(Index first_position, const Matrix& ideal_values, const Matrix& logits) {
  std::vector<Position> results(ideal_values.rows());
  parallel_for(ideal_values.rows(), choose_grain(ideal_values.cols(), 1 << 12), [&](Range rows) {
    for (Index r = rows.begin; r < rows.end; ++r) {
      const Index next = first_position + r + 1;
      results[r] = compare(ideal_values.values(r), logits.values(r),
                           next < std::ssize(tokens_) ? tokens_[next] : -1, sampling_);
    }
  });
  kl.resize(first_position, kNaN);
  for (Position& at : results) {
    at.top.position = std::ssize(kl);
    kl.push_back(at.kl);
    ++(std::isnan(at.kl) ? non_finite_positions : positions);
    largest_logit_error = std::max(largest_logit_error, at.largest_error);
    if (at.top.expected != at.top.actual) changed_top_tokens.push_back(at.top);
    changed_sampled_sets += at.set_changes > 0 ? 1 : 0;
    tokens_entering_or_leaving += at.set_changes;
    sampling_distance_ += at.sampling_distance;
    if (std::isnan(at.loss)) continue;
    ++predictions_;
    true_loss_ += at.true_loss;
    loss_ += at.loss;
  }
}

double PredictionDrift::mean_kl() const {
  return std::accumulate(kl.begin(), kl.end(), 0.0,
                         [](double sum, double x) { return std::isnan(x) ? sum : sum + x; }) /
         static_cast<double>(positions);
}

double PredictionDrift::perplexity_change() const {
  return std::expm1((loss_ - true_loss_) / static_cast<double>(predictions_));
}

double PredictionDrift::true_perplexity() const {
  return std::exp(true_loss_ / static_cast<double>(predictions_));
}

double PredictionDrift::mean_sampling_distance() const {
  return sampling_distance_ / static_cast<double>(positions);
}

}  // namespace ulpgate
