#include "core/text.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <utility>
#include <vector>

#include "core/error.h"

namespace ulpgate {
namespace {

// Levenshtein's distance, except that dropping whole parts from either end of `b` is one edit.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  const auto is_separator = [](char c) { return c == '.' || c == '/'; };
  std::vector<std::size_t> row(b.size() + 1);
  for (std::size_t j = 1; j <= b.size(); ++j) row[j] = is_separator(b[j - 1]) ? 1 : row[j - 1] + 1;
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, replaced}));
    }
  }
  std::size_t fewest = row.back();
  for (std::size_t j = 0; j < b.size(); ++j) {
    if (is_separator(b[j])) fewest = std::min(fewest, row[j] + 1);
  }
  return fewest;
}

}  // namespace

std::string vformat_text(std::string_view pattern, std::format_args arguments) {
  return std::vformat(pattern, arguments);
}

bool matches_any(std::span<const std::string> patterns, const std::string& name) {
  return patterns.empty() || std::any_of(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
           return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
         });
}

std::string find_nearest_name(std::string_view name, std::span<const std::string> candidates) {
  constexpr std::size_t kMaxComparedLength = 200;
  std::string nearest;
  std::size_t fewest = std::string::npos;
  for (const std::string& candidate : candidates) {
    const std::size_t edits = edit_distance(name.substr(0, kMaxComparedLength), candidate);
    if (edits < fewest) {
      fewest = edits;
      nearest = candidate;
    }
  }
  return nearest;
}

bool is_near_name(std::string_view name, std::string_view candidate) {
  return name.size() <= candidate.size() + 2 && edit_distance(name, candidate) <= 2;
}

std::size_t find_name_index(std::string_view kind, std::string_view name,
                            std::span<const std::string> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end())
    fail("there is no {} {}; did you mean {}?", kind, name, find_nearest_name(name, names));
  return found - names.begin();
}

std::string format_integer(Index count) {
  std::string text = std::to_string(count);
  for (Index comma = std::ssize(text) - 3; comma > (count < 0 ? 1 : 0); comma -= 3) text.insert(comma, ",");
  return text;
}

std::string format_count(Index count, std::string_view noun) {
  return format_text("{} {}{}", format_integer(count), noun, count == 1 ? "" : "s");
}

std::string format_number(double value) {
  if (std::isnan(value)) return "n/a";
  const bool is_count = std::abs(value) < 1e15 && (value == std::floor(value) || std::abs(value) >= 1000);
  return is_count ? format_integer(std::llround(value)) : format_text("{:.3g}", value);
}

std::string format_percent(double fraction) {
  return std::isnan(fraction) ? "n/a" : format_text("{:.3g}%", 100 * fraction);
}

std::string format_ranges(const std::vector<Index>& sorted) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < sorted.size(); first = ++last) {
    while (last + 1 < sorted.size() && sorted[last + 1] == sorted[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(sorted[first])
                                 : format_text("{}-{}", sorted[first], sorted[last]));
  }
  return join(runs, ", ");
}

std::string quote_for_shell(std::string_view word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-+=./,:@").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::all_of(word.begin(), word.end(), is_plain)) return std::string(word);
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return quoted + "'";
}

}  // namespace ulpgate
