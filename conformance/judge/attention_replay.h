#pragma once

#include "conformance/judge/context.h"

namespace ulpgate::judge {

// Makes the verdict on fused attention `narrower` if every token has the values of llama.cpp's CPU kernel,
// whose running output is fp16. Returns that cause.
std::optional<Fault> replay_fp16_output(const StageContext& context, StageVerdict& verdict);

}  // namespace ulpgate::judge
