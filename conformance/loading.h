#pragma once

#include <filesystem>

#include "conformance/family.h"

// From files to a model of any family.
namespace ulpgate {

// Reads a checkpoint in any format that ulpgate knows, and gives the tensors of a known model their
// standard names and shapes. Adds a problem for each fault of the files.
Checkpoint open_checkpoint(const std::filesystem::path& path, Problems& problems);
// Fails on the first.
Checkpoint open_checkpoint(const std::filesystem::path& path);

// Adds a problem for each tensor that is missing, has the wrong shape or is not floating-point.
void check_tensors(const Checkpoint& checkpoint, std::span<const TensorSpec> table, Problems& problems);

// Fails on a dtype that no model runs in, and on an override that the checkpoint's family does not accept.
void check_run_options(const Checkpoint& checkpoint, const RunOptions& options);

// Fails on the first problem of the config or the tensors. The model shares the checkpoint's files.
Model load_model(const Checkpoint& checkpoint, const RunOptions& options = {});

}  // namespace ulpgate
