#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "core/range.h"

namespace ulpgate {

using Json = nlohmann::json;

inline constexpr Index kMaxTextBytes = 100'000'000;  // also the safetensors package's header limit
inline constexpr Index kMaxJsonDepth = 64;
inline constexpr Index kMaxJsonItemCount = 2'000'000;  // keys and values; a tensor takes about 13

inline constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

// The bytes of a file or pipe of at most kMaxTextBytes.
std::string read_text_file(const std::filesystem::path& path);

// Reads JSON as Python writes it, with bare NaN and Infinity. Messages start with `origin`.
// `duplicates` gets the keys that the outermost object repeats.
Json parse_json(std::string_view text, std::string_view origin, Index max_item_count = kMaxJsonItemCount,
                std::vector<std::string>* duplicates = nullptr);
Json read_json_file(const std::filesystem::path& path, Index max_item_count = kMaxJsonItemCount);

// Fails unless the object's format_version is this one.
void require_format_version(const Json& file, int version, std::string_view origin);

// The start of a value, for a message.
std::string format_excerpt(const Json& value);

}  // namespace ulpgate
