#include "files/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/error.h"

namespace ulpgate {

struct MappedFile::Descriptor {
  explicit Descriptor(int opened) : number(opened) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number); }
  int number;
};

MappedFile::MappedFile(const std::filesystem::path& path) : path_(path.string()) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail("{}: {}", path_, std::strerror(errno));
  const auto opened = std::make_shared<const Descriptor>(descriptor);
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) fail("{}: is not a regular file", path_);
  size_ = status.st_size;
  if (size_ == 0) return;
  void* start = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (start == MAP_FAILED) fail("{}: cannot be mapped: {}", path_, std::strerror(errno));
  mapping_ = {static_cast<char*>(start), [size = size_](char* first) { munmap(first, size); }};
  constexpr Index kMinPreadFileBytes = 256 << 20;
  if (size_ >= kMinPreadFileBytes) descriptor_ = opened;
}

Bytes MappedFile::fetch(Range bytes) const {
  if (bytes.begin < 0 || bytes.end > size_ || bytes.size() < 0) {
    fail("{}: bytes {} to {} are needed, but the file has {}", path_, bytes.begin, bytes.end, size_);
  }
  // A piece that fits the cache is cheaper to copy than to map and release.
  constexpr Index kMaxCopyBytes = 256 << 10;
  if (descriptor_ && bytes.size() <= kMaxCopyBytes) {
    const std::shared_ptr<std::byte[]> copy(new std::byte[bytes.size()]);
    if (pread(descriptor_->number, copy.get(), bytes.size(), bytes.begin) != bytes.size())
      fail("{}: bytes {} to {} cannot be read", path_, bytes.begin, bytes.end);
    return {{copy.get(), static_cast<std::size_t>(bytes.size())}, copy};
  }
  // A page fault also maps its neighbours, so the release reaches as far.
  constexpr Index kFaultAround = 1 << 16;
  const Range pages =
      Range{(bytes.begin / kFaultAround - 1) * kFaultAround, bytes.end + kFaultAround}.within({0, size_});
  const auto release = [mapping = mapping_, pages](const void*) {
    madvise(mapping.get() + pages.begin, pages.size(), MADV_DONTNEED);
  };
  const auto* first = reinterpret_cast<const std::byte*>(mapping_.get()) + bytes.begin;
  const std::span span(first, static_cast<std::size_t>(bytes.size()));
  constexpr Index kMinReleasedBytes = 16 << 20;
  if (size_ < kMinReleasedBytes) return {span, mapping_};
  return {span, std::shared_ptr<const void>(first, release)};
}

Tensor MappedFile::tensor(std::string name, std::string dtype, Shape shape, Index offset) const {
  return {std::move(name), std::move(dtype), std::move(shape), path_,
          [file = *this, offset](Range bytes) { return file.fetch(bytes.shifted(offset)); }};
}

}  // namespace ulpgate
