#include "tools/cli/console.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <print>

#include "reports/wording.h"

namespace ulpgate::cli {

Console::Console() : is_terminal_(isatty(STDERR_FILENO) != 0) {}

Progress Console::progress() {
  return [this](std::string_view activity, double fraction) {
    stop_if_interrupted();
    const auto now = std::chrono::steady_clock::now();
    if (!is_terminal_ || now - last_shown_ < std::chrono::milliseconds(200)) return;
    std::print(stderr, "\r\x1b[K{:3.0f}%  {:.70}", 100 * fraction, sanitize_text(activity));
    is_showing_ = true;
    last_shown_ = now;
  };
}

bool Console::has_colour() { return isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr; }

void Console::print(std::string_view text) {
  clear_progress();
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("standard output: cannot be written: {}", std::strerror(errno));
  }
}

void Console::clear_progress() {
  if (is_showing_) std::fputs("\r\x1b[K", stderr);
  is_showing_ = false;
}

}  // namespace ulpgate::cli
