#pragma once

#include "conformance/results/judgement.h"

namespace ulpgate {

Document to_document(const Judgement& judgement);
std::string to_json(const Judgement& judgement);

}  // namespace ulpgate
