#include "conformance/drift/clustered_mean.h"

#include <boost/math/distributions/students_t.hpp>
#include <numeric>
#include <ranges>

namespace ulpgate {
namespace {

// The sandwich estimate: the variance is G / (G - 1) · Σ r² for G clusters.
double compute_standard_error(const std::vector<double>& residuals, double cluster_count) {
  const double squared = std::inner_product(residuals.begin(), residuals.end(), residuals.begin(), 0.0);
  return cluster_count < 2 ? kNaN : std::sqrt(cluster_count / (cluster_count - 1) * squared);
}

}  // namespace

void ClusteredMean::add(Index prompt_index, Index block_index, double value) {
  for (const auto& [clusters, index] : std::views::zip(levels_, std::array{prompt_index, block_index})) {
    clusters.resize(std::max(std::ssize(clusters), index + 1));
    clusters[index].sum += value;
    ++clusters[index].count;
  }
}

double ClusteredMean::get_mean() const {
  Cluster all;
  for (const auto [sum, count] : levels_[0]) all = {all.sum + sum, all.count + count};
  return all.sum / all.count;
}

double ClusteredMean::count_clusters(std::size_t level) const {
  return static_cast<double>(
      std::ranges::count_if(levels_[level], [](Cluster cluster) { return cluster.count > 0; }));
}

std::vector<double> ClusteredMean::list_residuals(std::size_t level) const {
  const double mean = get_mean();
  const double total =
      std::ranges::fold_left(levels_[level] | std::views::transform(&Cluster::count), 0.0, std::plus());
  std::vector<double> residuals;
  for (const auto [sum, count] : levels_[level]) residuals.push_back((sum - mean * count) / total);
  return residuals;
}

Estimate ClusteredMean::get_estimate() const {
  const auto get_error = [&](std::size_t level) {
    return compute_standard_error(list_residuals(level), count_clusters(level));
  };
  return {get_mean(), std::fmax(get_error(0), get_error(1))};
}

bool ClusteredMean::differs_from(const ClusteredMean& other) const {
  // Student's t for two or three prompts would tell nothing apart, so the blocks give the degrees of freedom.
  if (count_clusters(1) < 2) return false;
  double error = 0;
  for (const std::size_t level : {0, 1}) {
    std::vector<double> residuals = list_residuals(level);
    for (const auto& [own, others] : std::views::zip(residuals, other.list_residuals(level))) own -= others;
    error = std::fmax(error, compute_standard_error(residuals, count_clusters(level)));
  }
  return std::abs(get_mean() - other.get_mean()) >
         quantile(boost::math::students_t(count_clusters(1) - 1), 0.975) * error;
}

}  // namespace ulpgate
