#pragma once

#include <functional>

#include "core/range.h"

namespace ulpgate {

// How many threads parallel_for uses, in the whole process. Zero means one for each core.
void set_thread_count(int count);
int get_thread_count();

// Calls `body` with pieces of [0, count) of at most `grain` items, in the default floating-point
// environment. A call from inside another runs on its own thread alone. Rethrows the first exception.
void parallel_for(Index count, Index grain, const std::function<void(Range)>& body);

// While one that is `active` lives, parallel_for called from this thread uses no other.
class SerialScope {
 public:
  explicit SerialScope(bool active = true);
  SerialScope(const SerialScope&) = delete;
  SerialScope& operator=(const SerialScope&) = delete;
  ~SerialScope();

 private:
  bool was_serial_;
};

// parallel_for, with a call for each item.
template <typename Body>
void parallel_for_each(Index count, Index grain, const Body& body) {
  parallel_for(count, grain, [&](Range items) {
    for (Index i = items.begin; i < items.end; ++i) body(i);
  });
}

// How many items of `item_cost` make a task of about `task_cost`.
constexpr Index choose_grain(Index item_cost, Index task_cost) {
  return std::max<Index>(1, task_cost / std::max<Index>(1, item_cost));
}

}  // namespace ulpgate
