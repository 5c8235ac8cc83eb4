#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "files/checkpoint.h"
#include "ulpgate/report.h"

namespace ulpgate {

// Of the names, shapes and bytes, so sharding changes nothing.
std::string compute_digest(const Tensors& tensors, const Progress& progress = ignore_progress);
std::string compute_digest(std::span<const Index> tokens);
std::string compute_config_digest(const Json& config);

// Call it once the back end has done its work.
void record_backend(Provenance& provenance, const Backend& backend);

}  // namespace ulpgate
