#include <array>
#include <boost/context/fiber.hpp>
#include <cstring>
#include <span>

#include "tools/testing/cuda_emulator/emulator.h"

namespace ulpgate::cuda {
namespace emulator {
namespace {

enum class Stop : std::uint8_t { shuffle, barrier, end };

// Each lane is a fiber, which runs until its next shuffle or barrier.
struct Lane {
  boost::context::fiber fiber;
  boost::context::fiber scheduler;
  Stop stop = Stop::end;
  int shuffle_count = 0;
  std::array<std::uint64_t, 2> offered{};  // alternately, so that a lane may run one shuffle ahead
};

struct Grid {
  ThreadPosition position{};
  const std::function<void()>* run_thread = nullptr;
  std::array<Lane, kMaxBlockSize> lanes;
};
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a test may end if it is out of memory
Grid& grid = *new Grid;  // its fibers never end

void yield(Stop stop) {
  Lane& lane = grid.lanes[grid.position.lane];
  lane.stop = stop;
  lane.scheduler = std::move(lane.scheduler).resume();
}

void start_fiber(Lane& lane) {
  lane.fiber = boost::context::fiber([&lane](boost::context::fiber&& scheduler) -> boost::context::fiber {
    lane.scheduler = std::move(scheduler);
    while (true) {
      (*grid.run_thread)();
      lane.shuffle_count = 0;
      yield(Stop::end);
    }
  });
}

// Runs a warp's lanes in turns, until they have returned or wait at a barrier.
Stop run_warp(int first_lane, int lane_count) {
  const std::span lanes = std::span(grid.lanes).subspan(first_lane, lane_count);
  do {
    grid.position.lane = first_lane;
    for (Lane& lane : lanes) {
      if (!lane.fiber) start_fiber(lane);
      lane.fiber = std::move(lane.fiber).resume();
      require(lane.stop == lanes[0].stop, "the lanes of a team have diverged at a shuffle or a barrier\n");
      ++grid.position.lane;
    }
  } while (lanes[0].stop == Stop::shuffle);
  return lanes[0].stop;
}

void run_team() {
  const int size = grid.position.team_size;
  if (size == 1) return (*grid.run_thread)();
  for (Stop stop = Stop::barrier; stop != Stop::end;) {
    stop = run_warp(0, std::min(size, kWarpSize));
    for (int first = kWarpSize; first < size; first += kWarpSize)
      require(run_warp(first, kWarpSize) == stop, "some warps have missed a barrier\n");
  }
}

}  // namespace

void run_grid(Index block_count, int team_size, int teams_per_block,
              const std::function<void()>& run_thread) {
  require(team_size * teams_per_block <= kMaxBlockSize && std::has_single_bit<unsigned>(team_size),
          "the block has an invalid shape\n");
  require(team_size <= kWarpSize || teams_per_block == 1, "a team of several warps shares its block\n");
  grid.run_thread = &run_thread;
  for (Index block = block_count - 1; block >= 0; --block) {
    for (int team = teams_per_block - 1; team >= 0; --team) {
      grid.position = {0, team_size, team, teams_per_block, block, block_count};
      run_team();
    }
  }
}

}  // namespace emulator

ThreadPosition get_thread_position() { return emulator::grid.position; }

void synchronize_block() {
  emulator::require(get_thread_position().teams_per_block == 1, "a barrier would wait for other teams\n");
  emulator::yield(emulator::Stop::barrier);
}

void shuffle_bytes(unsigned mask, void* value, std::size_t byte_count, int distance) {
  const ThreadPosition position = get_thread_position();
  const int width = std::min(position.team_size, kWarpSize);
  const int first = (position.team_in_block * position.team_size + position.lane) % kWarpSize / width * width;
  emulator::require(std::countr_zero(mask) == first && std::countr_one(mask >> first) == width &&
                        std::popcount(mask) == width && distance < width,
                    "a shuffle names other threads than its team's in this warp\n");
  auto& lanes = emulator::grid.lanes;
  const int slot = lanes[position.lane].shuffle_count++ % 2;
  std::memcpy(&lanes[position.lane].offered[slot], value, byte_count);
  emulator::yield(emulator::Stop::shuffle);
  std::memcpy(value, &lanes[position.lane ^ distance].offered[slot], byte_count);
}

}  // namespace ulpgate::cuda
