#pragma once

#include <string>
#include <vector>

#include "ulpgate/base.h"

// What needs Hugging Face's Python libraries. The command that pip installs names its interpreter in
// ULPGATE_PYTHON.
namespace ulpgate::cli {

// The path itself if it exists, or if there is no interpreter; otherwise that of the hub's model of this id.
std::string locate_model(const std::string& path_or_id);

// The text of a file, by the tokenizer beside a checkpoint.
std::vector<Index> tokenize_file(const std::string& model_path, const std::string& text_path);

}  // namespace ulpgate::cli
