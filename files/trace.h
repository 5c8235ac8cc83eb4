#pragma once

#include <filesystem>

#include "core/forward.h"

namespace ulpgate {

inline constexpr int kTraceFormatVersion = 1;

// Runs the model and streams `input_ids` and the selected stages into a safetensors file.
void write_trace(const std::filesystem::path& path, const Model& model, std::span<const Index> tokens,
                 const Operators& operators, const ForwardOptions& options = {});

}  // namespace ulpgate
