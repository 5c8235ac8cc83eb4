#pragma once

#include "files/mapped_file.h"

// NumPy's files. Arrays of objects, which are pickles, are refused.
namespace ulpgate {

Tensor read_npy(const MappedFile& file, const std::string& name);
Tensors read_npz(const MappedFile& file);

}  // namespace ulpgate
