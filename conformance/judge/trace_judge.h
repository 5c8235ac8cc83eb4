#pragma once

#include "conformance/judge/port_trace.h"
#include "conformance/results/judgement.h"
#include "core/progress.h"

// Judges someone else's implementation of a model. Each stage is recomputed from the trace's own inputs, so
// a fault stays in its own stage, and no tolerance is guessed.
namespace ulpgate {

// Fails if no stage can be judged.
Judgement judge_trace(const Model& model, const PortTrace& trace, Verdict required = Verdict::narrower,
                      const Progress& progress = ignore_progress);

// The sequences of a batch. Returns the first with the worst outcome.
Judgement judge_traces(const Model& model, std::span<const PortTrace> traces, const Backend& backend,
                       Verdict required, const Progress& progress = ignore_progress);

// "exact", "conforming", "wider", "narrower" or "plausible".
Verdict parse_required_verdict(const std::string& name);

}  // namespace ulpgate
