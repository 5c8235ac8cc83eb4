#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <new>

#include "core/operators.h"
#include "kernels/cpu/simd.h"
#include "kernels/table_cache.h"
#include "ulpgate/backends.h"

namespace ulpgate::kernels {

// What all the kernels of one path share.
class Engine {
 public:
  explicit Engine(const Simd& routines) : simd(routines) {}

  void count(Tier tier, Index results) {
    if (results > 0) entered_[static_cast<int>(tier)].fetch_add(results, std::memory_order_relaxed);
  }
  [[nodiscard]] Index get_entry_count(Tier tier) const { return entered_[static_cast<int>(tier)]; }

  const Simd& simd;

  TableCache tables;

 private:
  alignas(64) std::array<std::atomic<Index>, kTierCount> entered_{};
};

// Uninitialized, aligned scratch space, with room for a whole last vector.
template <typename T>
class Buffer {
 public:
  explicit Buffer(Index count)
      : block_(new std::byte[count * sizeof(T) + kPadding + kAlignment]),
        data_(reinterpret_cast<T*>(block_.get() +
                                   -reinterpret_cast<std::uintptr_t>(block_.get()) % kAlignment)) {}
  operator T*() const { return data_; }  // NOLINT(google-explicit-constructor): it stands for an array
  [[nodiscard]] std::span<T> first(Index count) const { return {data_, static_cast<std::size_t>(count)}; }

 private:
  static constexpr std::size_t kAlignment = 64;
  static constexpr std::size_t kPadding = padded(1) * sizeof(double);
  std::unique_ptr<std::byte[]> block_;
  T* data_;
};

}  // namespace ulpgate::kernels
