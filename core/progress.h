#pragma once

#include <atomic>
#include <functional>
#include <string_view>

#include "core/error.h"

// How a long job reports to its caller, and how the caller stops it.
namespace ulpgate {

// Receives what is being done, and the fraction of it that is finished.
using Progress = std::function<void(std::string_view activity, double fraction)>;

inline void ignore_progress(std::string_view /*activity*/, double /*fraction*/) {}

// A signal handler may set this. Jobs then unwind, which removes their unfinished outputs.
inline std::atomic<bool> interrupt_requested = false;

// A host that has no such handler sets this instead. It is called on the job's own thread, and may throw.
inline thread_local void (*poll_host)() = nullptr;

inline void stop_if_interrupted() {
  if (poll_host != nullptr) poll_host();
  if (interrupt_requested) fail("interrupted; no output was written");
}

}  // namespace ulpgate
