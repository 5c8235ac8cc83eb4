#pragma once

#include <array>
#include <vector>

#include "conformance/results/export_comparison.h"

namespace ulpgate {

// The mean of a figure over the positions of a corpus. Nearby positions and those of one prompt are
// correlated, so whole clusters are the observations: the prompts, or equal blocks of the corpus, whichever
// gives the larger error.
class ClusteredMean {
 public:
  static constexpr Index kBlockCount = 16;

  void add(Index prompt_index, Index block_index, double value);
  [[nodiscard]] Estimate get_estimate() const;
  // By a paired test on the clusters, at 95% confidence.
  [[nodiscard]] bool differs_from(const ClusteredMean& other) const;

 private:
  struct Cluster {
    double sum = 0;
    double count = 0;
  };
  // Each nonempty cluster's contribution to the error of the mean; zero for the others.
  [[nodiscard]] std::vector<double> list_residuals(std::size_t level) const;
  [[nodiscard]] double get_mean() const;
  [[nodiscard]] double count_clusters(std::size_t level) const;

  std::array<std::vector<Cluster>, 2> levels_;
};

}  // namespace ulpgate
