#pragma once

#include <nlohmann/json.hpp>

namespace ulpgate {

// docs/formats.md describes the JSON results.
using ResultJson = nlohmann::ordered_json;

inline constexpr int kResultFormatVersion = 1;

}  // namespace ulpgate
