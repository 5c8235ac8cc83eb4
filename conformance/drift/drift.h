#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "conformance/cases.h"
#include "conformance/drift/baseline.h"
#include "conformance/judge/port_trace.h"
#include "conformance/results/drift.h"
#include "ulpgate/backends.h"

namespace ulpgate {

inline std::vector<std::string> list_drift_comparisons() { return {"dtype", "fp32", "a100", "h100"}; }

struct DriftOptions {
  std::optional<std::vector<Index>> tokens = {};  // otherwise the port's, or else a seeded prompt
  Index seeded_length = 256;
  std::vector<std::string> comparisons = {};  // of list_drift_comparisons
  std::optional<PortTrace> port = {};
  std::optional<Baseline> baseline = {};
  Index precision_bits = 0;  // of the ideal; 0 is fp64
  std::uint64_t seed = 0;
  Progress progress = ignore_progress;
  std::shared_ptr<const Backend> backend = make_backend();  // computes the contract
};

Drift measure_drift(const Checkpoint& checkpoint, const RunOptions& run, const DriftOptions& options = {});

// That of its largest quantized tensor; empty if it has none.
std::string find_quantization_name(const Checkpoint& checkpoint);

// Those of the checkpoint's generation_config.json, if it has them.
Sampling read_sampling(const Checkpoint& checkpoint);

}  // namespace ulpgate
