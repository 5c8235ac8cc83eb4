#pragma once

#include "conformance/family.h"
#include "conformance/results/drift.h"
#include "core/forward.h"

namespace ulpgate {

// What one family adds to a drift report.
class DriftSection {
 public:
  // The same checkpoint run with other options. Its stages need not mean the same, so only its logits are
  // compared with the ideal.
  struct Variant {
    std::string name;
    std::string label;
    RunOptions options;
    bool tracks_ranges;
  };

  virtual ~DriftSection() = default;

  // Gets each stage that a run of the whole model yields, while `pass` can still supply its inputs. The
  // contract's run is named kContractRun.
  virtual void observe(const DriftRun& run, const StageRows& rows, Forward& pass) = 0;
  // Adds the section's blocks and JSON fields, once all else is measured.
  virtual void finish(Drift& drift) = 0;

  std::string contract_label;  // the options that the variants change, as the contract has them
  std::vector<Variant> variants;
};

}  // namespace ulpgate
