#pragma once

#include <map>
#include <optional>

#include "ulpgate/report.h"

// What each export of a model costs, measured from the source's unrounded predictions.
namespace ulpgate {

struct Estimate {
  double mean = kNaN;
  double standard_error = kNaN;
};

// Counts of KL divergences in bins that are 2% wide, so that its size does not depend on the corpus.
class KlDistribution {
 public:
  void add(double kl);
  // NaN if it is empty.
  [[nodiscard]] double get_quantile(double fraction) const;

 private:
  std::map<int, Index> counts_;
  Index total_ = 0;
};

// One weight tensor, or several that the model reads as one.
struct TensorError {
  std::string name;
  std::string storage;    // such as "Q4_K"
  double fraction = 0;    // of the KL that all the weights cause
  Index extra_bytes = 0;  // that it would take in 16 bits
};

struct ExportRun {
  std::string name;
  std::string storage = {};  // of most of its bytes; empty for a port
  Format dtype = Format::bf16;
  Index byte_count = 0;  // of its tensors
  double bits_per_weight = kNaN;
  Index position_count = 0;
  Index non_finite_count = 0;  // positions that are left out
  Index same_top_count = 0;
  Estimate kl = {};
  KlDistribution distribution = {};
  Estimate perplexity_change = {};              // relative
  std::vector<TensorError> tensor_errors = {};  // from the largest
  bool differs_from_previous = false;           // in its mean KL, with 95% confidence
};

struct ExportComparison {
  Provenance provenance;
  std::vector<ExportRun> runs;  // from the least mean KL
  Index prompt_count = 0;
  Index window_count = 0;
  Index token_count = 0;
  bool is_seeded = false;
  bool is_attributed = false;
  double source_perplexity = kNaN;
  std::optional<double> max_kl;

  [[nodiscard]] bool is_within_limit(const ExportRun& run) const {
    return run.non_finite_count == 0 && run.kl.mean <= max_kl.value_or(kInfinity);
  }
  // Null if none is within the limit.
  [[nodiscard]] const ExportRun* find_smallest() const;
  // Empty without a limit.
  [[nodiscard]] std::optional<Outcome> get_outcome() const;
};

}  // namespace ulpgate
