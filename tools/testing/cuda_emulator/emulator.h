#pragma once

#include <cstdio>
#include <cstdlib>
#include <functional>

#include "kernels/cuda/device/platform.h"

// Runs the CUDA back end without a GPU: its own calls of the driver, and its kernels' source, thread by
// thread. It aborts on what would be undefined on a GPU. It does not show NVRTC's code, CUDA's maths library,
// races between teams, or anything asynchronous.
namespace ulpgate::cuda::emulator {

inline void require(bool condition, const char* violation) {
  if (condition) [[likely]]
    return;
  std::fputs(violation, stderr);
  std::abort();
}

// A device address is not a valid address of the host, and fresh memory is filled with NaN.
// Null if ULPGATE_EMULATED_MEMORY, in bytes, would be exceeded.
std::byte* allocate_block(std::size_t byte_count);
void free_block(const std::byte* address);
std::size_t get_free_byte_count();
// The host's address of a range within one block.
std::byte* resolve_range(const std::byte* address, std::size_t byte_count);

// Runs the teams of a grid one after another, from the last. Each warp runs as far ahead as barriers allow.
void run_grid(Index block_count, int team_size, int teams_per_block, const std::function<void()>& run_thread);

}  // namespace ulpgate::cuda::emulator
