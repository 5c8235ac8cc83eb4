#pragma once

#include <cstdint>
#include <string_view>

#include "core/range.h"

namespace ulpgate {

// SplitMix64 (Steele, Lea and Flood, 2014). The distributions of <random> differ between standard
// libraries; these use exact arithmetic alone, so a seed means the same numbers everywhere.
class Random {
 public:
  // Each name is an independent stream of the seed.
  explicit Random(std::uint64_t seed, std::string_view name = "") : state_(seed) {
    for (const char letter : name) state_ = next() + static_cast<unsigned char>(letter);
  }

  std::uint64_t next() {
    std::uint64_t z = state_ += kIncrement;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }
  // As if next() had been called `draws` times. Each distribution below makes one draw.
  void skip(Index draws) { state_ += kIncrement * static_cast<std::uint64_t>(draws); }

  Index below(Index limit) { return static_cast<Index>(next() % static_cast<std::uint64_t>(limit)); }
  Index between(Index lowest, Index highest) { return lowest + below(highest - lowest + 1); }
  // `size` neighbours, or all if there are fewer.
  Range run_in(Range all, Index size) {
    const Index first = all.begin + below(std::max<Index>(1, all.size() - size + 1));
    return Range{first, first + size}.within(all);
  }
  double sign() { return (next() & 1) != 0 ? -1 : 1; }
  // In [0, 1).
  double uniform() { return static_cast<double>(next() >> 11) * 0x1p-53; }
  // Mean 0 and variance 1 to three digits: the sum of four uniform numbers, so within ±3.5.
  double normal() {
    const std::uint64_t bits = next();
    const auto sum =
        static_cast<Index>((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    return static_cast<double>(2 * sum - 4 * Index{0xffff} + 1) * 0x1.bb67aep-17;
  }

 private:
  static constexpr std::uint64_t kIncrement = 0x9e3779b97f4a7c15;
  std::uint64_t state_;
};

}  // namespace ulpgate
