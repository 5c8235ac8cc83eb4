#include "files/zip_archive.h"

#include <libdeflate.h>
#include <zip.h>

#include <cstring>
#include <list>
#include <mutex>

#include "core/error.h"

namespace ulpgate {
namespace {

constexpr Index kDeflateLargestRatio = 1100;

// libzip does not say where a member's bytes lie, so it reads through this, which sees where it looks.
class Archive {
 public:
  explicit Archive(MappedFile file) : file_(std::move(file)) {
    zip_error_init(&error_);
    zip_source_t* source = zip_source_function_create(&Archive::serve, this, &error_);
    handle_ = zip_open_from_source(source, ZIP_RDONLY, &error_);
    if (handle_ != nullptr) return;
    zip_source_free(source);
    const std::string reason = zip_error_strerror(&error_);
    zip_error_fini(&error_);
    fail("{}: is truncated, or is not a ZIP archive: {}", file_.path(), reason);
  }
  Archive(const Archive&) = delete;
  Archive& operator=(const Archive&) = delete;
  ~Archive() {
    zip_discard(handle_);
    zip_error_fini(&error_);
  }

  [[nodiscard]] zip_t* handle() const { return handle_; }

  // Reads the start of a member, and returns where in the file that read ended.
  Index read(zip_uint64_t index, std::span<std::byte> out) {
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> member(zip_fopen_index(handle_, index, 0),
                                                                   zip_fclose);
    if (!member || zip_fread(member.get(), out.data(), out.size()) != std::ssize(out)) {
      fail("{}: {}: cannot be read: {}", file_.path(), zip_get_name(handle_, index, ZIP_FL_ENC_RAW),
           member ? zip_file_strerror(member.get()) : zip_strerror(handle_));
    }
    return position_;
  }

  // Readers take some rows of each of many members in turn, so members stay inflated, the most recently
  // used first, up to a limit that the last one alone may pass. A header needs only a member's start.
  Bytes inflate_member(zip_uint64_t index, Index size, Range bytes) {
    constexpr Index kMaxCachedBytes = Index{2} << 30;
    constexpr Index kMaxPrefixBytes = 1 << 16;
    const std::lock_guard lock(mutex_);
    auto entry = std::ranges::find(inflated_, index, &Inflated::first);
    if (entry == inflated_.end()) {
      const bool is_prefix = bytes.begin == 0 && bytes.end <= kMaxPrefixBytes;
      const auto contents = std::make_shared<std::vector<std::byte>>(is_prefix ? bytes.end : size);
      read(index, *contents);
      if (is_prefix) return {*contents, contents};
      for (inflated_bytes_ += size; inflated_bytes_ > kMaxCachedBytes && !inflated_.empty();
           inflated_.pop_back())
        inflated_bytes_ -= std::ssize(*inflated_.back().second);
      entry = inflated_.emplace(inflated_.begin(), index, contents);
    }
    inflated_.splice(inflated_.begin(), inflated_, entry);
    return {std::span(*entry->second).subspan(bytes.begin, bytes.size()), entry->second};
  }

 private:
  static zip_int64_t serve(void* self, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    Archive& archive = *static_cast<Archive*>(self);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_READ: {
        const std::string_view part = archive.file_.text().substr(archive.position_, length);
        std::copy(part.begin(), part.end(), static_cast<char*>(data));
        archive.position_ += std::ssize(part);
        return std::ssize(part);
      }
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t target = zip_source_seek_compute_offset(archive.position_, archive.file_.size(),
                                                                  data, length, &archive.error_);
        if (target >= 0) archive.position_ = target;
        return target < 0 ? -1 : 0;
      }
      case ZIP_SOURCE_TELL: return archive.position_;
      case ZIP_SOURCE_STAT: {
        auto* status = static_cast<zip_stat_t*>(data);
        zip_stat_init(status);
        status->size = archive.file_.size();
        status->valid |= ZIP_STAT_SIZE;
        return sizeof *status;
      }
      case ZIP_SOURCE_ERROR: return zip_error_to_data(&archive.error_, data, length);
      default: return 0;
    }
  }

  MappedFile file_;
  Index position_ = 0;
  zip_error_t error_{};
  zip_t* handle_ = nullptr;
  std::mutex mutex_;
  using Inflated = std::pair<zip_uint64_t, std::shared_ptr<const std::vector<std::byte>>>;
  std::list<Inflated> inflated_;
  Index inflated_bytes_ = 0;
};

}  // namespace

std::uint32_t compute_crc32(const Tensor& tensor) {
  constexpr Index kBlockBytes = 256 << 10;
  std::uint32_t crc = 0;
  for_each_block({0, tensor.bytes()}, kBlockBytes, [&](Range bytes) {
    crc = libdeflate_crc32(crc, tensor.fetch(bytes).span.data(), bytes.size());
  });
  return crc;
}

Tensors read_zip(const MappedFile& file, std::map<std::string, std::uint32_t>* checksums) {
  const auto archive = std::make_shared<Archive>(file);
  Tensors members;
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive->handle(), 0); ++i) {
    zip_stat_t status;
    if (zip_stat_index(archive->handle(), i, ZIP_FL_ENC_RAW, &status) != 0)
      fail("{}: member {} cannot be read", file.path(), i);
    const bool is_stored = status.comp_method == ZIP_CM_STORE;
    const auto size = static_cast<Index>(status.size);
    if (size < 0 || size > file.size() * (is_stored ? 1 : kDeflateLargestRatio)) {
      fail("{}: {}: declares {} bytes, which the file cannot hold", file.path(), status.name, status.size);
    }
    std::byte first{};
    Tensor member =
        file.tensor(status.name, "U8", {size}, is_stored && size > 0 ? archive->read(i, {&first, 1}) - 1 : 0);
    if (is_stored) static_cast<void>(member.fetch({size, size}));  // fails if it runs past the end
    if (!is_stored)
      member.fetch = [archive, i, size](Range bytes) { return archive->inflate_member(i, size, bytes); };
    if (checksums != nullptr) checksums->emplace(status.name, status.crc);
    if (!members.emplace(status.name, std::move(member)).second)
      fail("{}: {}: is in the archive twice", file.path(), status.name);
  }
  return members;
}

}  // namespace ulpgate
