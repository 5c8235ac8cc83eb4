#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/error.h"
#include "files/mapped_file.h"

namespace ulpgate {

using Metadata = std::map<std::string, std::string>;

// The CRC-32 that an archive records for some of its bytes.
struct Checksum {
  Tensor bytes;
  std::uint32_t expected;
};

// What one file of tensors holds.
struct Container {
  Tensors tensors;
  Tensors auxiliary;                 // beside the weights, such as an optimizer's state
  std::set<std::string> lost;        // named in the file, but not readable
  std::set<std::string> other_keys;  // entries of a state dict that are not tensors
  Metadata metadata;                 // a safetensors header's
  bool is_listed = false;            // false if not even the list of its tensors could be read
  std::vector<Checksum> checksums;   // not yet verified
  Problems loader_problems;          // for which the usual loader rejects a file that ulpgate can read
};

// A tensor as a header declares it. The range counts from the start of the data.
struct Declared {
  std::string name;
  std::string dtype;
  Shape shape;
  Range bytes;
};

// Adds the tensors that have bytes of their own inside the file, and a problem for the others. Up to
// `padding` bytes may lie unused after each.
void place_tensors(const MappedFile& file, Index data_start, std::vector<Declared> declared, Index padding,
                   Container& container, Problems& problems);

Problem make_truncation_problem(const MappedFile& file, Index expected_bytes);
// `kind` is such as "an ONNX model".
Problem make_unsupported_problem(const MappedFile& file, std::string_view kind);

// A name such as "model.layers.12.mlp.weight", split at its first number.
struct LayerName {
  std::string_view stack;  // "model.layers"
  Index index;
  std::string_view rest;  // "mlp.weight"
};
std::optional<LayerName> split_layer_name(std::string_view name);

// Moves each tensor, readable or lost, to the key that `get_name` returns, unless that is empty.
void rename_tensors(Container& container, const std::function<std::string(const std::string&)>& get_name);

}  // namespace ulpgate
