#pragma once

#include "conformance/judge/port_trace.h"
#include "conformance/loading.h"
#include "conformance/results/export_comparison.h"
#include "files/tokens.h"
#include "ulpgate/backends.h"

namespace ulpgate {

inline constexpr Index kDefaultWindowLength = 512;

struct ExportOptions {
  Corpus corpus = {};  // otherwise the port's tokens, or else a seeded prompt
  Index seeded_length = 256;
  Index window_length = kDefaultWindowLength;  // into which longer prompts are cut
  bool has_both_dtypes = false;
  bool is_attributed = false;
  std::optional<PortTrace> port = {};
  std::optional<double> max_kl = {};
  std::uint64_t seed = 0;
  Progress progress = ignore_progress;
  std::shared_ptr<const Backend> backend = make_backend();  // computes the contract
};

// Runs each export under the contract, beside one unrounded run of the source.
ExportComparison compare_exports(const Checkpoint& source, std::span<const Checkpoint> exports,
                                 const RunOptions& run, const ExportOptions& options);

}  // namespace ulpgate
