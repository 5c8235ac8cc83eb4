#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace ulpgate {

using Index = std::int64_t;
using Shape = std::vector<Index>;

// The half-open interval [begin, end).
struct Range {
  Index begin = 0;
  Index end = 0;

  [[nodiscard]] constexpr Index size() const { return end - begin; }
  [[nodiscard]] constexpr bool contains(Index i) const { return begin <= i && i < end; }
  [[nodiscard]] constexpr Range shifted(Index offset) const { return {begin + offset, end + offset}; }
  // The intersection.
  [[nodiscard]] constexpr Range within(Range other) const {
    const Index first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
  friend constexpr bool operator==(Range, Range) = default;
};

// Invalid input, or a job that cannot run. The message names the file and the field.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace ulpgate
