#pragma once

#include <chrono>
#include <string_view>

#include "core/progress.h"

namespace ulpgate::cli {

// Standard output, and a line of progress on standard error if that is a terminal.
class Console {
 public:
  Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() { clear_progress(); }

  [[nodiscard]] Progress progress();
  [[nodiscard]] static bool has_colour();
  // Fails if standard output is closed or full.
  void print(std::string_view text);

 private:
  void clear_progress();

  bool is_terminal_;
  bool is_showing_ = false;
  std::chrono::steady_clock::time_point last_shown_ = std::chrono::steady_clock::now();
};

}  // namespace ulpgate::cli
