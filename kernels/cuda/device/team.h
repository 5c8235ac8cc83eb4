#pragma once

#include "kernels/cuda/device/platform.h"

namespace ulpgate::cuda {

// The threads that share one item of a kernel, such as a row: a power of two of them, within a warp or as a
// whole block. All of its lanes must make the same calls of sum and max, and each gets the same bits.
class Team {
 public:
  [[nodiscard]] int lane() const { return position_.lane; }
  [[nodiscard]] int size() const { return position_.team_size; }
  [[nodiscard]] bool is_leader() const { return lane() == 0; }
  [[nodiscard]] Index get_index() const {
    return position_.block_index * position_.teams_per_block + position_.team_in_block;
  }
  [[nodiscard]] Index get_team_count() const { return position_.block_count * position_.teams_per_block; }

  template <typename Number>
  [[nodiscard]] Number sum(Number value) const {
    return reduce(value, [](Number a, Number b) { return a + b; });
  }
  // No value is NaN. Of two zeros, the lanes may get either.
  [[nodiscard]] double max(double value) const {
    return reduce(value, [](double a, double b) { return std::max(a, b); });
  }

 private:
  template <typename Number, typename Combine>
  [[nodiscard]] Number reduce(Number value, Combine combine) const {
    const int width = std::min(size(), kWarpSize);
    const unsigned mask = ~0U >> (kWarpSize - width) << position_.team_in_block * size() % kWarpSize;
    for (int distance = width / 2; distance > 0; distance /= 2)
      value = combine(value, shuffle_xor(mask, value, distance));
    if (size() <= kWarpSize) return value;

    ULPGATE_SHARED Number warp_values[kMaxBlockSize / kWarpSize];
    if (lane() % kWarpSize == 0) warp_values[lane() / kWarpSize] = value;
    synchronize_block();
    value = warp_values[0];
    for (int warp = 1; warp < size() / kWarpSize; ++warp) value = combine(value, warp_values[warp]);
    synchronize_block();  // before the next reduction overwrites them
    return value;
  }

  ThreadPosition position_ = get_thread_position();
};

// The additions that a term passes through, if each lane adds its share of `count` terms and the team the
// shares.
constexpr Index count_additions(Index count, int team_size) { return count / team_size + 13; }

// A kernel is a struct of its arguments, whose `run` computes one item.
template <typename Kernel>
void run_items(const Kernel& kernel, Index item_count) {
  const Team team;
  for (Index item = team.get_index(); item < item_count; item += team.get_team_count())
    kernel.run(team, item);
}

}  // namespace ulpgate::cuda
