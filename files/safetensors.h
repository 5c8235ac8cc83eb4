#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/progress.h"
#include "files/container.h"
#include "files/output_file.h"

namespace ulpgate {

// Returns the tensors that are sound, and adds a problem for each fault of the container.
Container read_safetensors(const MappedFile& file, Problems& problems);
// Fails on the first fault.
Tensors read_safetensors(const std::filesystem::path& path, Metadata* metadata = nullptr);

// Writes a file whose layout is known in advance, in any order.
class SafetensorsWriter {
 public:
  // Of each tensor, only the name, dtype and shape are read.
  SafetensorsWriter(const std::filesystem::path& path, std::vector<Tensor> layout, const Metadata& metadata);
  // `offset` counts bytes from the start of that tensor.
  void write(const std::string& name, Index offset, std::span<const std::byte> bytes) const;
  void commit() { file_.commit(); }

 private:
  OutputFile file_;
  std::map<std::string, Index> starts_;
};

// Streams whole tensors into a file.
void write_safetensors(const std::filesystem::path& path, const Tensors& tensors,
                       const Metadata& metadata = {}, const Progress& progress = ignore_progress);

}  // namespace ulpgate
