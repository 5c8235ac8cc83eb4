#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

#include "core/range.h"

namespace ulpgate {

// A file that appears whole or not at all: it is written under another name, and commit() renames it.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  // Fails at once if the disk cannot hold this many bytes.
  void require_space(Index bytes) const;
  void write(Index offset, std::span<const std::byte> bytes) const;
  void write(std::string_view text) const { write(0, std::as_bytes(std::span(text))); }
  void commit();

 private:
  [[noreturn]] void fail_with_reason() const;

  std::filesystem::path name_;    // as the user gave it
  std::filesystem::path target_;  // with links followed
  std::filesystem::path unfinished_;
  int descriptor_ = -1;
};

void write_text_file(const std::filesystem::path& path, std::string_view text);

}  // namespace ulpgate
