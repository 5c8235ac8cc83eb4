#include <deque>
#include <vector>

#include "tools/testing/cuda_emulator/emulator.h"

namespace ulpgate::cuda {
namespace emulator {
namespace {

// An address is a block's index above an offset, with the top bit set. Indices are reused as late as
// possible.
constexpr int kOffsetBits = 40;
constexpr std::uint64_t kTag = 1ULL << 63;
constexpr std::size_t kMinFreeIndexCount = 4096;

struct Memory {
  std::vector<std::vector<std::byte>> blocks;
  std::deque<std::size_t> free_indices;
  std::size_t used_byte_count = 0;
};
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a test may end if it is out of memory
Memory& memory = *new Memory;  // outlives the program's static matrices

std::size_t get_block_index(const std::byte* address) {
  const std::size_t index = (reinterpret_cast<std::uint64_t>(address) ^ kTag) >> kOffsetBits;
  require(index < memory.blocks.size(), "the address is not in device memory\n");
  return index;
}

}  // namespace

std::size_t get_free_byte_count() {
  const char* limit = std::getenv("ULPGATE_EMULATED_MEMORY");
  return std::max(limit != nullptr ? std::strtoul(limit, nullptr, 10) : 8UL << 30, memory.used_byte_count) -
         memory.used_byte_count;
}

std::byte* allocate_block(std::size_t byte_count) {
  if (byte_count > get_free_byte_count()) return nullptr;
  std::size_t index = memory.blocks.size();
  if (memory.free_indices.size() > kMinFreeIndexCount) {
    index = memory.free_indices.front();
    memory.free_indices.pop_front();
  } else {
    memory.blocks.emplace_back();
  }
  memory.blocks[index].assign(byte_count, std::byte{0xff});
  memory.used_byte_count += byte_count;
  return std::bit_cast<std::byte*>(kTag | index << kOffsetBits);
}

void free_block(const std::byte* address) {
  std::vector<std::byte>& block = memory.blocks[get_block_index(address)];
  require(resolve_range(address, 1) == block.data(), "the address is not the start of a block\n");
  memory.used_byte_count -= std::exchange(block, {}).size();
  memory.free_indices.push_back(get_block_index(address));
}

std::byte* resolve_range(const std::byte* address, std::size_t byte_count) {
  std::vector<std::byte>& block = memory.blocks[get_block_index(address)];
  const std::size_t offset = reinterpret_cast<std::uint64_t>(address) % (1ULL << kOffsetBits);
  require(offset + byte_count <= block.size(),
          "the access is outside its block, or the block has been freed\n");
  return block.data() + offset;
}

}  // namespace emulator

void* resolve_address(const std::byte* address, std::size_t byte_count) {
  emulator::require(reinterpret_cast<std::uint64_t>(address) % byte_count == 0, "the access is misaligned\n");
  return emulator::resolve_range(address, byte_count);
}

}  // namespace ulpgate::cuda
