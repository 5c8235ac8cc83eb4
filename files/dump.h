#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "core/tensor.h"

// The tensors that someone's port has written, and the file that says what they are called.
namespace ulpgate {

// From a dump's names to the model's. A "*" stands for the layer's number; an empty name drops a tensor.
using NameMap = std::map<std::string, std::string, std::less<>>;

NameMap read_name_map(const std::filesystem::path& path);
// A name that the map lacks stays as it is.
std::string apply_name_map(const std::string& name, const NameMap& names);

// As read_name_map reads it.
std::string to_json(const NameMap& names);

struct Dump {
  Tensors tensors;
  bool is_unnamed = false;  // its stages are to be found by their values
};

// The metadata by which a safetensors file says so.
inline constexpr std::pair kUnnamedMetadata = {"stage_names", "none"};

// A safetensors, PyTorch or .npz file, or a directory of .npy files. Fails on a trace that states a later
// format version, or an architecture other than this one.
Dump read_dump(const std::filesystem::path& path, const std::string& architecture);

}  // namespace ulpgate
