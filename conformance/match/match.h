#pragma once

#include "conformance/judge/port_trace.h"
#include "core/progress.h"

namespace ulpgate {

// A trace for each sequence of a dump. With `dump.is_unnamed`, the stages are found by their values, and the
// dump may hold a batch; `names` then fixes or drops some tensors.
std::vector<PortTrace> read_port_traces(const Model& model, const Dump& dump, const NameMap& names,
                                        const std::string& origin,
                                        const Progress& progress = ignore_progress);

// Fails on a batch.
PortTrace get_only_trace(std::vector<PortTrace> traces);

}  // namespace ulpgate
