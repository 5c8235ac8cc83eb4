#pragma once

#include "core/model.h"
#include "ulpgate/report.h"

namespace ulpgate {

// Each stage's shape, format, inputs and formula.
Document make_stages_document(const Model& model, const StageFilter& selected);
std::string make_stages_json(const Model& model, const StageFilter& selected);

}  // namespace ulpgate
