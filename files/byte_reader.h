#pragma once

#include <cstring>
#include <string_view>

#include "core/error.h"
#include "core/range.h"
#include "core/text.h"

namespace ulpgate {

struct EndOfBytes : Error {
  explicit EndOfBytes(Index bytes) : Error(format_text("ends before byte {}", bytes)), needed(bytes) {}
  Index needed;
};

// Reads little-endian fields one after another, and throws EndOfBytes rather than pass the end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : bytes_(bytes) {}

  [[nodiscard]] Index position() const { return static_cast<Index>(position_); }

  std::string_view take(std::uint64_t count) {
    if (count > bytes_.size() - position_)
      throw EndOfBytes(position() + static_cast<Index>(std::min<std::uint64_t>(count, 1ULL << 62)));
    position_ += count;
    return bytes_.substr(position_ - count, count);
  }
  // Up to the next newline, which is dropped.
  std::string_view line() {
    const std::string_view text = take(std::min(bytes_.find('\n', position_), bytes_.size()) - position_);
    take(1);
    return text;
  }
  template <typename Field>
  Field read() {
    Field value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

 private:
  std::string_view bytes_;
  std::size_t position_ = 0;
};

}  // namespace ulpgate
