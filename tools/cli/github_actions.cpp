#include "tools/cli/github_actions.h"

#include <cstdio>
#include <cstdlib>
#include <random>

#include "core/text.h"
#include "reports/wording.h"

namespace ulpgate::cli {
namespace {

bool is_under_github_actions() {
  const char* value = std::getenv("GITHUB_ACTIONS");
  return value != nullptr && std::string_view(value) == "true";
}

std::string escape_command_data(std::string_view text) {
  std::string escaped;
  for (const char character : sanitize_text(text))
    escaped += character == '%' ? "%25" : std::string(1, character);
  return escaped;
}

}  // namespace

void write_annotation(Outcome outcome, std::span<const std::string> lines) {
  if (!is_under_github_actions()) return;
  std::vector<std::string> escaped;
  for (const std::string& line : lines) escaped.push_back(escape_command_data(line));
  const std::string command = format_text(
      "::{} title=ulpgate::{}\n", outcome == Outcome::pass ? "notice" : "error", join(escaped, "%0A"));
  std::fputs(command.c_str(), stderr);
}

std::string disable_workflow_commands(std::string text) {
  if (!is_under_github_actions() || !(text.contains("::") || text.contains("##["))) return text;
  std::random_device entropy;
  return format_text("::stop-commands::{0:08x}{1:08x}\n{2}::{0:08x}{1:08x}::\n", entropy(), entropy(), text);
}

}  // namespace ulpgate::cli
