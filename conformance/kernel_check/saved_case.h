#pragma once

#include <filesystem>

#include "conformance/kernel_check/trials.h"

// The inputs of a failed trial, as a safetensors file: tensors in PyTorch's layouts under the inputs' names,
// and the operator, its options and the memory layout as metadata.
namespace ulpgate {

struct SavedCase {
  OperatorCall call;
  MemoryLayout layout = MemoryLayout::contiguous;
  Shape first_shape;  // of the first input's tensor
};

// Returns the path, whose name has a digest of the contents.
std::filesystem::path write_saved_case(const std::filesystem::path& directory, const SavedCase& saved);
SavedCase read_saved_case(const std::filesystem::path& path);

}  // namespace ulpgate
