#pragma once

#include <cstddef>

#include "ulpgate/base.h"
#include "ulpgate/format.h"

// All that device code takes from CUDA. The host's definitions are in tools/testing/cuda_emulator/.
namespace ulpgate::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxBlockSize = 256;

// A block has a row of threads for each of its teams: see team.h.
struct ThreadPosition {
  int lane;
  int team_size;
  int team_in_block;
  int teams_per_block;
  Index block_index;
  Index block_count;
};

#ifdef __CUDACC_RTC__

#define ULPGATE_SHARED __shared__
#define ULPGATE_NOINLINE __noinline__
#define ULPGATE_UNROLL(count) _Pragma(ULPGATE_STRING(unroll count))
#define ULPGATE_STRING(text) #text

inline ThreadPosition get_thread_position() {
  return {int(threadIdx.x), int(blockDim.x), int(threadIdx.y), int(blockDim.y), blockIdx.x, gridDim.x};
}
inline void synchronize_block() { __syncthreads(); }
template <typename Number>
Number shuffle_xor(unsigned mask, Number value, int distance) {
  return __shfl_xor_sync(mask, value, distance);
}

template <typename T>
T load(const std::byte* address) {
  return *reinterpret_cast<const T*>(address);
}
template <typename T>
void store(std::byte* address, T value) {
  *reinterpret_cast<T*>(address) = value;
}
inline Index increment_atomically(std::byte* counter) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1ULL);
}

inline float decode_fp16(std::uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#else

#define ULPGATE_SHARED static thread_local
#define ULPGATE_NOINLINE
#define ULPGATE_UNROLL(count)

ThreadPosition get_thread_position();
void synchronize_block();
void shuffle_bytes(unsigned mask, void* value, std::size_t byte_count, int distance);
// The host's address of device memory, for an aligned access of `byte_count` bytes.
void* resolve_address(const std::byte* address, std::size_t byte_count);

template <typename Number>
Number shuffle_xor(unsigned mask, Number value, int distance) {
  shuffle_bytes(mask, &value, sizeof value, distance);
  return value;
}

template <typename T>
T load(const std::byte* address) {
  T value;
  __builtin_memcpy(&value, resolve_address(address, sizeof value), sizeof value);
  return value;
}
template <typename T>
void store(std::byte* address, T value) {
  __builtin_memcpy(resolve_address(address, sizeof value), &value, sizeof value);
}
inline Index increment_atomically(std::byte* counter) {
  const auto count = load<Index>(counter);
  store(counter, count + 1);
  return count;
}

inline float decode_fp16(std::uint16_t bits) { return static_cast<float>(decode(Format::fp16, bits)); }

#endif

}  // namespace ulpgate::cuda
