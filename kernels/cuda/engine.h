#pragma once

#include <atomic>

#include "kernels/cuda/stream.h"
#include "kernels/table_cache.h"
#include "ulpgate/backends.h"

namespace ulpgate::cuda {

// What the operators of one Cuda object share.
class Engine {
 public:
  Engine(int device_index, abi::Handle handle) : stream(std::make_shared<Stream>(device_index, handle)) {}

  [[nodiscard]] Matrix allocate(Format format, Index rows, Index cols) const {
    return {format, rows, cols, stream.get()};
  }
  [[nodiscard]] Matrix to_device(const Matrix& x) const { return x.empty() ? x : x.to(stream.get()); }
  [[nodiscard]] Matrix to_device(std::span<const Index> indices) const {
    return to_device(Matrix::view(Format::int64, 1, std::ssize(indices), indices.data()));
  }
  // The memory of an empty UndecidedList.
  [[nodiscard]] Matrix allocate_list(Index capacity) const;

  // Waits for the kernel, and returns the results that it left to the CPU, in ascending order.
  template <typename Kernel>
  std::vector<Index> launch_and_list(Kernel kernel, Index item_count, int team_size = 1) {
    return list_undecided([&](const UndecidedList& list) {
      kernel.undecided = list;
      stream->launch(kernel, item_count, team_size);
    });
  }

  const std::shared_ptr<const Stream> stream;
  const Kernels cpu;
  kernels::TableCache tables;  // on the device
  std::atomic<Index> cpu_result_count = 0;

 private:
  std::vector<Index> list_undecided(const std::function<void(const UndecidedList&)>& launch);

  std::mutex mutex_;
  Matrix empty_list_;  // kept between launches while none lists a result
};

inline UndecidedList to_list(const Matrix& memory) { return {memory.at(0), memory.size() - 1}; }

// The indices of the runs of `length` results that contain the listed ones.
inline std::vector<Index> list_runs(std::vector<Index> sorted_indices, Index length) {
  for (Index& index : sorted_indices) index /= length;
  sorted_indices.erase(std::ranges::unique(sorted_indices).begin(), sorted_indices.end());
  return sorted_indices;
}

// A result is in the host's memory if all the inputs are.
inline Matrix deliver(const Matrix& result, std::span<const Matrix> inputs) {
  return std::ranges::none_of(inputs, &Matrix::device) ? result.to_host() : result;
}

// The threads for each of `item_count` items that read `length` consecutive elements or packets. Many items
// fill the GPU with a warp each; few need a block each.
inline int choose_team_size(Index item_count, Index length) {
  constexpr Index kMinLaneLength = 4;
  return static_cast<int>(std::bit_floor<std::uint64_t>(
      std::clamp<Index>(length / kMinLaneLength, 1, item_count < 1024 ? kMaxBlockSize : kWarpSize)));
}

}  // namespace ulpgate::cuda
