#pragma once

#include "conformance/results/validation.h"

namespace ulpgate {

Document to_document(const Validation& validation);
std::string to_json(const Validation& validation);

}  // namespace ulpgate
