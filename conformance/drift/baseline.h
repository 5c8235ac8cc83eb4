#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "conformance/results/drift.h"

namespace ulpgate {

// The figures of one run that a later one is held to. NaN stands for one that was not measured.
struct RunMetrics {
  double mean_kl = kNaN;
  Index non_finite_positions = 0;
  std::map<std::string, double> added_error = {};  // by stage; relative RMS
  std::map<std::string, double> accumulated_error = {};
  std::map<std::string, double> non_finite_counts = {};
};

struct Baseline {
  std::string origin;
  std::string dtype;
  std::map<std::string, std::string> digests;  // of the tokens, the weights and the config
  std::map<std::string, RunMetrics> runs;
};

// Reads the JSON result of an earlier run.
Baseline read_baseline(const std::filesystem::path& path);

// Fails unless the baseline was measured on the same inputs, in the same dtype.
void check_baseline(const Baseline& baseline, const Provenance& provenance, Format dtype, bool has_port);

// Each run's headline figures, and the stages whose added error moved. A port that the baseline lacks is
// held to the baseline's contract.
std::vector<DriftChange> compare_with_baseline(const Drift& drift, const Baseline& baseline);

}  // namespace ulpgate
