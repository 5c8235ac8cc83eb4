#pragma once

#include <filesystem>

#include "conformance/results/drift.h"

namespace ulpgate {

Document to_document(const Drift& drift);
std::string to_json(const Drift& drift);

}  // namespace ulpgate
