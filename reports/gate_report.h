#pragma once

#include "conformance/results/gate_result.h"

namespace ulpgate {

Document to_document(const GateResult& result);
std::string to_json(const GateResult& result);

}  // namespace ulpgate
