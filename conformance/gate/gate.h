#pragma once

#include <optional>
#include <string>
#include <vector>

#include "conformance/gate/check.h"
#include "conformance/gate/digests.h"
#include "ulpgate/report.h"

namespace ulpgate {

// One for each path of this CPU.
Backends make_cpu_backends();

struct GateOptions {
  std::optional<Case> test_case = {};       // a user's checkpoint, in place of the built-in cases
  std::optional<DigestFile> digests = {};   // in place of the built-in ones of the same cases
  Backends backends = make_cpu_backends();  // the fastest first
  std::uint64_t seed = 0;
  bool self_test = false;
  bool exhaustive = false;
  std::vector<std::string> filters = {};  // globs, or parts of a check's name
  // Every `shards`-th check. Shard 0 and shard `shards` are the same, so either way of counting works.
  Index shard = 0;
  Index shards = 1;
  Progress progress = ignore_progress;
};

// Fails if the filters and the shard leave none.
Checks select_checks(const GateOptions& options);
// The same for the built-in cases whose digest checks the filters select.
std::vector<std::string> select_builtin_cases(const std::vector<std::string>& filters);

GateResult run_gate(const GateOptions& options);

// Long enough to pass every window, within reason.
Index choose_gate_token_count(const Model& model);

}  // namespace ulpgate
