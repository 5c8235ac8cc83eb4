#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "core/tensor.h"

namespace ulpgate {

// A file mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  // Fails with the path and the system's reason.
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] Index size() const { return size_; }
  // All of it, for reading a header. Valid while a copy of this object lives.
  [[nodiscard]] std::string_view text() const { return {mapping_.get(), static_cast<std::size_t>(size_)}; }
  // Mapped pages count as resident memory, so these are given back when the last user lets go.
  [[nodiscard]] Bytes fetch(Range bytes) const;
  // A tensor whose bytes start at `offset`.
  [[nodiscard]] Tensor tensor(std::string name, std::string dtype, Shape shape, Index offset) const;

 private:
  struct Descriptor;

  std::string path_;
  Index size_ = 0;
  std::shared_ptr<char> mapping_;
  std::shared_ptr<const Descriptor> descriptor_;  // kept only for large files, of which there are few
};

}  // namespace ulpgate
