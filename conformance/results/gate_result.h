#pragma once

#include <optional>
#include <string>
#include <vector>

#include "conformance/results/ranges.h"
#include "ulpgate/report.h"

namespace ulpgate {

// The name of the case when the gate runs on a user's checkpoint.
inline constexpr const char* kUserCase = "checkpoint";

// The first element at which two results differ in their bits.
struct Mismatch {
  std::string stage;
  Shape index;  // as in a trace
  Format format;
  double expected;
  double actual;
  Index differing;  // of the elements compared with it
  Index compared;
};

struct Metric {
  std::string name;
  double value;
};

struct CheckResult {
  std::string name;
  Index compared = 0;   // values and claims
  std::string summary;  // what was found, or how much was covered
  std::vector<Metric> metrics;
  std::optional<Ranges> ranges;
  // The first failure; empty if the check passed.
  std::string failure;
  std::optional<Mismatch> mismatch;
  std::string gap;                 // why it proves too little to pass, though nothing failed
  std::string failing_backend;     // empty if the failure is not one back end's
  bool used_all_backends = false;  // otherwise only the fastest
  double seconds = 0;

  [[nodiscard]] bool passed() const { return failure.empty(); }
};

struct GateResult {
  Provenance provenance;
  std::vector<CheckResult> checks;
  // A command that, with a check's --filter after it, runs that check again.
  std::string replay_prefix = "ulpgate gate";

  [[nodiscard]] Outcome get_outcome() const;
  [[nodiscard]] std::string make_replay_command(const CheckResult& check) const;
};

}  // namespace ulpgate
