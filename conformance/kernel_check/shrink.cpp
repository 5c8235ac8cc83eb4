#include "conformance/kernel_check/shrink.h"

#include "core/text.h"

namespace ulpgate {
namespace {

std::string describe_extent(Dimension dimension, Index extent, bool has_outputs) {
  switch (dimension) {
    case Dimension::tokens: return format_text("{} = {}", has_outputs ? "M" : "T", extent);
    case Dimension::keys: return format_text("a key count of {}", extent);
    case Dimension::channels: return format_text("{} {}", has_outputs ? "K =" : "a width of", extent);
    case Dimension::outputs: return format_text("N = {}", extent);
    case Dimension::none: break;
  }
  std::unreachable();
}

// A size in [1, limit] that fails while the one below it does not, given that `limit` fails.
Index find_smallest_failure(Index limit, const std::function<bool(Index)>& fails) {
  Index passing = 0;
  Index failing = limit;
  for (Index size = 1; size < failing; size *= 2) (fails(size) ? failing : passing) = size;
  while (failing - passing > 1) {
    const Index middle = (passing + failing) / 2;
    (fails(middle) ? failing : passing) = middle;
  }
  return failing;
}

}  // namespace

ShrunkCall shrink_call(OperatorCall call, std::span<const Dimension> dimensions, LengthRule rule,
                       const std::function<std::optional<bool>(const OperatorCall&)>& fails) {
  ShrunkCall result{std::move(call), {}};
  const bool has_outputs = get_extent(result.call, Dimension::outputs) > 0;
  for (const Dimension dimension : dimensions) {
    const Index extent = get_extent(result.call, dimension);
    if (extent == 0) continue;
    const auto try_range = [&](Range range) {
      return fails(slice_call(result.call, dimension, range, rule));
    };
    const Index end = find_smallest_failure(extent, [&](Index size) { return try_range({0, size}) == true; });
    const Index size =
        find_smallest_failure(end, [&](Index count) { return try_range({end - count, end}) == true; });
    // The size is the trigger if it is so for the first indices and for these alike.
    if (size > 2 && try_range({0, size}) == true && try_range({0, size - 1}) == false &&
        try_range({end - size + 1, end}) == false) {
      result.conditions.push_back(format_text("{} passes and {} fails",
                                              describe_extent(dimension, size - 1, has_outputs),
                                              describe_extent(dimension, size, has_outputs)));
    }
    result.call = slice_call(result.call, dimension, {end - size, end}, rule);
  }
  return result;
}

}  // namespace ulpgate
