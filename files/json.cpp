#include "files/json.h"

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/float_environment.h"
#include "ulpgate/format.h"

namespace ulpgate {
namespace {

constexpr std::array<std::pair<std::string_view, double>, 3> kNonFiniteLiterals = {
    {{"NaN", kNaN}, {"Infinity", kInfinity}, {"-Infinity", -kInfinity}}};

// The parser takes no such literal, so each passes through it as a string that starts with NUL.
void restore_non_finite(Json& value) {
  if (value.is_structured()) std::ranges::for_each(value, restore_non_finite);
  const auto* text = value.get_ptr<const std::string*>();
  if (text == nullptr || !text->starts_with('\0')) return;
  for (const auto& [word, number] : kNonFiniteLiterals) {
    if (text->substr(1) != word) continue;
    value = number;
    return;
  }
}

// One pass before anything is built: it refuses deep nesting and absurd sizes, quotes Python's
// non-finite literals, and finds the keys that the outermost object has twice.
std::string standard_json(std::string_view text, std::string_view origin, Index max_item_count,
                          std::vector<std::string>* duplicates) {
  std::string result;
  std::set<std::string_view> keys;
  std::string_view last_string;
  std::size_t copied = 0;
  Index depth = 0;
  Index items = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      const std::size_t start = ++i;
      while (i < text.size() && text[i] != '"') i += text[i] == '\\' ? 2 : 1;
      last_string = text.substr(start, i - start);
    } else if (letter == '[' || letter == '{' || letter == ',' || letter == ':') {
      depth += letter == '[' || letter == '{' ? 1 : 0;
      if (depth > kMaxJsonDepth) fail("{}: JSON is nested more than {} deep", origin, kMaxJsonDepth);
      if (++items > max_item_count) fail("{}: JSON has more than {} items", origin, max_item_count);
      if (letter == ':' && depth == 1 && duplicates != nullptr && !keys.insert(last_string).second)
        duplicates->emplace_back(last_string);
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if (letter == 'N' || letter == 'I' || letter == '-') {
      for (const auto& [word, number] : kNonFiniteLiterals) {
        if (i < copied || !text.substr(i).starts_with(word)) continue;
        result.append(text.substr(copied, i - copied)).append(format_text("\"\\u0000{}\"", word));
        copied = i + word.size();
      }
    }
  }
  return result.append(text.substr(copied));
}

}  // namespace

std::string read_text_file(const std::filesystem::path& path) {
  std::ifstream stream(path, std::ios::binary);
  std::string text;
  std::array<char, 1 << 16> block{};
  while (stream.read(block.data(), block.size()) || stream.gcount() > 0) {
    text.append(block.data(), stream.gcount());
    if (std::ssize(text) > kMaxTextBytes) fail("{}: is over {} bytes long", path.string(), kMaxTextBytes);
  }
  if (text.find('\0') != std::string::npos) {
    fail("{}: is not UTF-8 text: it contains NUL bytes, as UTF-16 and binary files do", path.string());
  }
  if (!stream.eof()) fail("{}: {}", path.string(), std::strerror(errno));
  return text;
}

Json parse_json(std::string_view text, std::string_view origin, Index max_item_count,
                std::vector<std::string>* duplicates) {
  const DefaultFloatEnvironment environment;
  if (text.find('\0') != std::string_view::npos) fail("{}: is not valid JSON: it contains NUL bytes", origin);
  try {
    const std::string standard = standard_json(text, origin, max_item_count, duplicates);
    Json value = Json::parse(standard);
    if (standard.size() != text.size()) restore_non_finite(value);
    return value;
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();
    fail("{}: is not valid JSON: {}", origin, reason.substr(reason.find(' ') + 1, 200));
  }
}

Json read_json_file(const std::filesystem::path& path, Index max_item_count) {
  return parse_json(read_text_file(path), path.string(), max_item_count);
}

void require_format_version(const Json& file, int version, std::string_view origin) {
  if (file.at("format_version") != version)
    fail("{}: format_version: is {}, but this ulpgate reads {}", origin,
         format_excerpt(file["format_version"]), version);
}

std::string format_excerpt(const Json& value) {
  constexpr std::size_t kMaxLength = 80;
  for (const auto& [word, number] : kNonFiniteLiterals) {
    if (value.is_number_float() && is_same_value(value.get<double>(), number)) return std::string(word);
  }
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() > kMaxLength ? text.substr(0, kMaxLength) + "..." : text;
}

}  // namespace ulpgate
