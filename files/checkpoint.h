#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/progress.h"
#include "files/container.h"
#include "files/json.h"

namespace ulpgate {

struct GgufHeader;

// A config and the tensors that go with it. Opening one reads headers alone.
struct Checkpoint : Container {
  std::string path;                    // as the user named it
  std::string config_file;             // for messages
  std::shared_ptr<const Json> config;  // always an object; for a GGUF file, its metadata
  // True if the config was worked out from the file, and so lacks what that format cannot state.
  bool config_is_derived = false;
  std::shared_ptr<const GgufHeader> gguf;    // null for any other format
  Problems config_problems;                  // why there is no config.json, if there is none
  std::vector<std::filesystem::path> files;  // all that belong to it

  [[nodiscard]] std::filesystem::path generation_config_file() const {
    return std::filesystem::path(config_file).replace_filename("generation_config.json");
  }
};

// The config's quantization_config, or MLX's quantization; null if it has neither.
Json get_quantization_settings(const Json& config);

// `path` is a directory, or its config, index or weights file: safetensors, PyTorch or GGUF. Returns what
// could be read, under the files' own names, and adds a problem for each fault of the weights' files.
// Fails only if there is nothing at `path`, or if it is not clear which files are meant.
Checkpoint read_checkpoint_files(const std::filesystem::path& path, Problems& problems);

// Writes config.json and model.safetensors into a directory that holds neither.
void write_checkpoint(const std::filesystem::path& directory, const Checkpoint& checkpoint,
                      const Progress& progress = ignore_progress);

}  // namespace ulpgate
