#include "core/shape.h"

#include <ranges>

#include "core/text.h"

namespace ulpgate {

Index count_elements(const Shape& shape) {
  Index count = 1;
  for (const Index extent : shape) count *= is_symbolic(extent) ? 1 : extent;
  return count;
}

std::string describe(const Shape& shape) {
  const auto format_extent = [](Index extent) -> std::string {
    if (extent == kTokenAxis) return "T";
    if (extent == kSummaryAxis) return "summary";
    return extent == kKeyAxis ? "keys" : std::to_string(extent);
  };
  return "[" + join(shape | std::views::transform(format_extent), ", ") + "]";
}

Shape get_row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (Index axis = std::ssize(shape) - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

Shape unravel_index(Index offset, const Shape& shape) {
  Shape index(shape.size());
  for (Index axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    index[axis] = offset % shape[axis];
    offset /= shape[axis];
  }
  return index;
}

std::expected<Shape, std::string> broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (auto [extent, other] : std::views::zip(result | std::views::reverse, shorter | std::views::reverse)) {
    if (extent == 1) extent = other;
    if (other != 1 && other != extent)
      return std::unexpected(format_text("shapes {} and {} do not broadcast", describe(a), describe(b)));
  }
  return result;
}

}  // namespace ulpgate
