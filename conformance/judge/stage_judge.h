#pragma once

#include "conformance/judge/port_trace.h"

namespace ulpgate::judge {

// Judges the stages of a trace, each on the trace's own inputs.
//
// An engine that keeps its activations in fp32 may round them only as a product reads them: to the weights'
// format, or to that of an fp16 cache. That is the contract's rounding, or a finer one, across the stage's
// edge.
class StageJudge {
 public:
  // The trace is changed only during the call.
  StageVerdict judge(const Model& model, PortTrace& trace, const Stage& stage);

 private:
  std::map<std::string, std::vector<Format>> formats_by_role_;  // of the inputs; fp32 stands for no rounding
};

}  // namespace ulpgate::judge
