#pragma once

#include <variant>

#include "conformance/drift/drift.h"
#include "conformance/drift/exports.h"

namespace ulpgate {

// All that the drift command takes.
struct DriftRequest {
  std::vector<Checkpoint> models = {};
  std::optional<Checkpoint> source = {};
  RunOptions run = {};
  Corpus corpus = {};
  bool is_text = false;  // which is cut into windows even for one model
  std::optional<Index> window_length = {};
  std::optional<double> max_kl = {};
  bool is_attributed = false;
  DriftOptions options = {};  // with no tokens

  [[nodiscard]] const Checkpoint& get_source() const { return source ? *source : models.at(0); }
};

// One model on one prompt gets the report of its stages. A source, a corpus or a limit gets the comparison of
// exports.
std::variant<Drift, ExportComparison> run_drift_request(DriftRequest request);

}  // namespace ulpgate
