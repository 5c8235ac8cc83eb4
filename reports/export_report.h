#pragma once

#include "conformance/results/export_comparison.h"

namespace ulpgate {

Document to_document(const ExportComparison& comparison);
std::string to_json(const ExportComparison& comparison);

}  // namespace ulpgate
