#pragma once

#include <format>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/range.h"

namespace ulpgate {

// Out of line, because each translation unit that instantiates std::vformat compiles seconds slower.
std::string vformat_text(std::string_view pattern, std::format_args arguments);

// std::format.
template <typename... Args>
std::string format_text(std::format_string<const Args&...> pattern, const Args&... arguments) {
  return vformat_text(pattern.get(), std::make_format_args(arguments...));
}

template <typename Items>
std::string join(const Items& items, std::string_view separator) {
  std::string text;
  for (bool is_first = true; const auto& item : items) {
    text += format_text("{}{}", is_first ? "" : separator, item);
    is_first = false;
  }
  return text;
}

// Shell-style matching against any of the patterns. With no pattern, everything matches.
bool matches_any(std::span<const std::string> patterns, const std::string& name);

// The candidate that the fewest single-letter edits turn `name` into; empty if there are none. Restoring
// leading or trailing parts of a name such as `a.b` or `a/b` counts as one edit.
std::string find_nearest_name(std::string_view name, std::span<const std::string> candidates);

// True if at most two such edits turn one into the other.
bool is_near_name(std::string_view name, std::string_view candidate);

// The index of `name` among the names of some kind of thing. Fails, suggesting the nearest, if it has none.
std::size_t find_name_index(std::string_view kind, std::string_view name, std::span<const std::string> names);

// Such as "1,030".
std::string format_integer(Index count);
// Such as "1 stage" and "1,030 stages".
std::string format_count(Index count, std::string_view noun);
// Whole numbers in full, and others to three digits.
std::string format_number(double value);
std::string format_percent(double fraction);
// Such as "0-2, 5".
std::string format_ranges(const std::vector<Index>& sorted);

// `word` as one argument of a POSIX shell.
std::string quote_for_shell(std::string_view word);

}  // namespace ulpgate
