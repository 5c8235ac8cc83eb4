#pragma once

#include "files/mapped_file.h"

namespace ulpgate {

// The members of a ZIP archive, by name, as tensors of bytes. A stored member is read in place; a
// compressed one is inflated when it is read. `checksums` gets each member's CRC-32.
Tensors read_zip(const MappedFile& file, std::map<std::string, std::uint32_t>* checksums = nullptr);

std::uint32_t compute_crc32(const Tensor& tensor);

}  // namespace ulpgate
