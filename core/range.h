#pragma once

#include <algorithm>

#include "ulpgate/base.h"

namespace ulpgate {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// The i-th of consecutive blocks of `size`.
constexpr Range get_block(Index i, Index size) { return {i * size, (i + 1) * size}; }

// Calls `visit` with consecutive blocks of `range`, none longer than `size`.
template <typename Visit>
void for_each_block(Range range, Index size, const Visit& visit) {
  for (Index begin = range.begin; begin < range.end;) {
    const Index end = begin + std::min(size, range.end - begin);
    visit(Range{begin, end});
    begin = end;
  }
}

}  // namespace ulpgate
