#pragma once

#include "files/container.h"
#include "files/json.h"

namespace ulpgate {

// Replaces each quantized matrix and the tensors of its scales by one fp32 tensor, X.weight, that decodes as
// it is read. An fp8 tensor with no scale becomes fp32 too. `settings` is the config's quantization_config.
void decode_quantized(Container& weights, const Json& settings, Problems& problems);

}  // namespace ulpgate
