#include "files/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>
#include <utility>

#include "core/progress.h"
#include "core/text.h"

namespace ulpgate {

namespace fs = std::filesystem;

OutputFile::OutputFile(const fs::path& path) : name_(path), target_(fs::absolute(path)) {
  std::error_code unknown;
  // Only a loop of links has no status, and then errno says so.
  if (!fs::status_known(fs::status(path, unknown))) fail_with_reason();
  if (fs::exists(path) && !fs::is_regular_file(path)) fail("{}: is not a regular file", name_.string());
  if (fs::equivalent(path, "/dev/stdout", unknown) || fs::equivalent(path, "/dev/stderr", unknown))
    fail("{}: is also standard output or error, whose text would be lost", name_.string());
  if (fs::exists(path) && access(path.c_str(), W_OK) != 0) fail_with_reason();
  while (fs::is_symlink(target_)) target_ = target_.parent_path() / fs::read_symlink(target_);
  unfinished_ = target_.parent_path() / format_text(".ulpgate-{:08x}.part", std::random_device()());
  descriptor_ = open(unfinished_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_with_reason();
  if (fs::exists(target_)) fs::permissions(unfinished_, fs::status(target_).permissions());
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!unfinished_.empty()) unlink(unfinished_.c_str());
}

void OutputFile::require_space(Index bytes) const {
  const fs::space_info space = fs::space(unfinished_);
  if (space.capacity > 0 && std::cmp_less(space.available, bytes)) {
    fail("{}: needs {} bytes, but the disk has {} free", name_.string(), bytes, space.available);
  }
}

void OutputFile::write(Index offset, std::span<const std::byte> bytes) const {
  stop_if_interrupted();
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0) fail_with_reason();
    bytes = bytes.subspan(written);
    offset += written;
  }
}

void OutputFile::commit() {
  stop_if_interrupted();
  if (close(std::exchange(descriptor_, -1)) != 0 || rename(unfinished_.c_str(), target_.c_str()) != 0) {
    fail_with_reason();
  }
  unfinished_.clear();
}

void OutputFile::fail_with_reason() const {
  fail("{}: cannot be written: {}", name_.string(), std::strerror(errno));
}

void write_text_file(const fs::path& path, std::string_view text) {
  OutputFile file(path);
  file.write(text);
  file.commit();
}

}  // namespace ulpgate
