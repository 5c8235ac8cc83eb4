#pragma once

#include <array>

#include "core/parallel.h"
#include "kernels/cpu/simd.h"

// With few tokens, a linear map is as fast as its weights can be read, and memory is fastest when each
// thread follows a few long runs of addresses.
namespace ulpgate::kernels {

// Rows for one task: an equal share for each thread, in pieces of 128 KiB to 4 MiB.
inline Index streaming_grain(Index rows, Index row_bytes) {
  const Index tasks = get_thread_count() * ceil_div(rows * row_bytes, get_thread_count() * (Index{4} << 20));
  return std::max(ceil_div(rows, std::max<Index>(1, tasks)), choose_grain(row_bytes, 1 << 17));
}

// Splits the rows into kDotRows runs, and visits one row of each at a time. Where the last runs are
// short, the final row stands in, so it may come more than once.
template <typename Visit>
void for_each_stream_step(Range rows, const Visit& visit) {
  const Index length = ceil_div(rows.size(), kDotRows);
  for (Index i = 0; i < length; ++i) {
    std::array<Index, kDotRows> step{};
    for (Index r = 0; r < kDotRows; ++r) step[r] = std::min(rows.begin + r * length + i, rows.end - 1);
    visit(step);
  }
}

}  // namespace ulpgate::kernels
