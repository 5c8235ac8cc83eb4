#pragma once

#include <span>
#include <vector>

#include "ulpgate/matrix.h"

// Differences in logits, in the units that users of a model know.
namespace ulpgate {

struct Sampling {
  double temperature = 0.6;
  double top_p = 0.95;
};

// The softmax of one position's logits, at a temperature.
struct Distribution {
  explicit Distribution(std::vector<double> logits, double temperature = 1);

  std::vector<double> logarithms;
  std::vector<double> probabilities;
  Index top_token;
  bool is_finite;  // the logits all were
};

// The losses are NaN if there is no next token, and the others too if a logit is not finite.
struct Divergence {
  double kl = kNaN;  // KL(truth ‖ other), in nats
  double true_loss = kNaN;
  double loss = kNaN;
  bool has_same_top = false;
};

Divergence measure_divergence(const Distribution& truth, const Distribution& other, Index next_token);

struct ChangedTopToken {
  Index position;
  Index expected;
  Index actual;
  double margin;  // by how much the expected token led, in the true logits
};

// Compares one run's logits with the true ones, chunk by chunk. Positions at which either is not finite
// are counted and left out. Its memory grows with the tokens, not with the vocabulary.
class PredictionDrift {
 public:
  PredictionDrift(std::span<const Index> tokens, Sampling sampling)
      : tokens_(tokens.begin(), tokens.end()), sampling_(sampling) {}
  void add(Index first_position, const Matrix& ideal_values, const Matrix& logits);

  [[nodiscard]] double mean_kl() const;
  // Relative: 0.01 is a perplexity 1% higher than the true one.
  [[nodiscard]] double perplexity_change() const;
  [[nodiscard]] double true_perplexity() const;
  // The mean total variation distance between the distributions that the sampler draws from.
  [[nodiscard]] double mean_sampling_distance() const;

  Index positions = 0;  // with finite logits
  Index non_finite_positions = 0;
  double largest_logit_error = 0;
  std::vector<double> kl;  // KL(true ‖ this) at each position, in nats; NaN if left out
  std::vector<ChangedTopToken> changed_top_tokens;
  Index changed_sampled_sets = 0;  // positions at which the top-p set is not the true one
  Index tokens_entering_or_leaving = 0;

 private:
  std::vector<Index> tokens_;
  Sampling sampling_;
  Index predictions_ = 0;
  double true_loss_ = 0;
  double loss_ = 0;
  double sampling_distance_ = 0;
};

}  // namespace ulpgate
