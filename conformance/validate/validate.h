#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "conformance/family.h"
#include "conformance/results/validation.h"

namespace ulpgate {

struct ValidateOptions {
  std::filesystem::path source = {};  // what the export was made from, if that is at hand
  RunOptions run = {};
  bool forward = true;
  Progress progress = ignore_progress;
  bool is_strict = false;  // a warning fails too
};

// Reports every problem of an export. Fails only if there is nothing at `path`, or the source is damaged.
Validation validate(const std::filesystem::path& path, const ValidateOptions& options = {});

}  // namespace ulpgate
