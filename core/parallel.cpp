#include "core/parallel.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_group.h>

#include <atomic>
#include <optional>

#include "core/float_environment.h"

// On oneTBB, a loop waits only for the threads that took part in it. OpenMP waits for all of them, which
// is ten times slower when other programs share the cores, and never ends in a forked child.
namespace ulpgate {
namespace {

std::atomic<int> chosen_thread_count = 0;
thread_local bool is_serial = false;

struct ThreadPool {
  explicit ThreadPool(int threads) : arena(threads) {
    if (threads > tbb::info::default_concurrency())
      permission.emplace(tbb::global_control::max_allowed_parallelism, threads);
  }
  std::optional<tbb::global_control> permission;
  tbb::task_arena arena;
};

tbb::task_arena& get_arena(int threads) {
  thread_local std::optional<ThreadPool> team;
  return (team && team->arena.max_concurrency() == threads ? *team : team.emplace(threads)).arena;
}

}  // namespace

void set_thread_count(int count) { chosen_thread_count = count; }

int get_thread_count() {
  static const int cores = tbb::info::default_concurrency();
  return chosen_thread_count > 0 ? chosen_thread_count.load() : cores;
}

SerialScope::SerialScope(bool active) : was_serial_(is_serial) { is_serial = is_serial || active; }

SerialScope::~SerialScope() { is_serial = was_serial_; }

void parallel_for(Index count, Index grain, const std::function<void(Range)>& body) {
  const int threads = get_thread_count();
  if (count <= grain || is_serial || threads == 1) {
    const DefaultFloatEnvironment environment;
    for_each_block({0, count}, grain, body);
    return;
  }
  std::atomic<Index> next = 0;
  // No exception may unwind through oneTBB: it uses the system's unwinder, and a shipped binary has its own.
  std::exception_ptr first_error;
  std::atomic_flag has_failed;
  const auto work = [&] {
    const DefaultFloatEnvironment environment;
    const SerialScope nested;
    try {
      for (Index begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain))
        body({begin, std::min(count, begin + grain)});
    } catch (...) {
      next = count;
      if (!has_failed.test_and_set()) first_error = std::current_exception();
    }
  };
  get_arena(threads).execute([&] {
    tbb::task_group group;
    for (Index i = 1; i < std::min<Index>(threads, ceil_div(count, grain)); ++i) group.run(work);
    group.run_and_wait(work);
  });
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace ulpgate
