#pragma once

#include <optional>

#include "conformance/family.h"

namespace ulpgate {

// A checkpoint of this config whose seeded weights are generated when they are read. The bytes are the
// same on every platform and for any thread count. Tensors have the released formats unless
// `stored_format` is given.
Checkpoint make_synthetic_checkpoint(const std::string& name, const Json& config, std::uint64_t seed,
                                     std::optional<Format> stored_format = {});

std::vector<std::string> list_preset_names();
// With this many layers, if that is positive.
Json make_preset_config(const std::string& name, Index layer_count = 0);

}  // namespace ulpgate
