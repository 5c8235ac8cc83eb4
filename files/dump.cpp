#include "files/dump.h"

#include <nlohmann/json.hpp>

#include "files/json.h"
#include "files/npy.h"
#include "files/pytorch.h"
#include "files/safetensors.h"
#include "files/trace.h"

namespace ulpgate {

std::string apply_name_map(const std::string& name, const NameMap& names) {
  constexpr std::size_t kMaxDigitCount = 10;
  constexpr std::size_t kMaxPatternLength = 1000;
  if (const auto found = names.find(name); found != names.end()) return found->second;
  // Any run of digits may be what a pattern's "*" stands for.
  for (std::size_t begin = 0; begin < name.size() && name.size() <= kMaxPatternLength; ++begin) {
    for (std::size_t end = begin;
         end < std::min(name.size(), begin + kMaxDigitCount) && name[end] >= '0' && name[end] <= '9';) {
      const auto found = names.find(name.substr(0, begin) + "*" + name.substr(++end));
      if (found == names.end()) continue;
      std::string result = found->second;
      const std::size_t star = result.find('*');
      return star == std::string::npos
                 ? result
                 : result.replace(star, 1, std::to_string(std::stoll(name.substr(begin, end - begin))));
    }
  }
  return name;
}

NameMap read_name_map(const std::filesystem::path& path) {
  const Json file = read_json_file(path);
  if (!file.is_object())
    fail("{}: must hold an object, such as {{\"blocks.*.out\": \"layers.*.out\"}}", path.string());
  NameMap names;
  for (const auto& [dumped_name, stage_name] : file.items()) {
    if (!stage_name.is_string() && !stage_name.is_null())
      fail("{}: {}: is {}, but must be a stage's name or null", path.string(), dumped_name,
           format_excerpt(stage_name));
    names.emplace(dumped_name, stage_name.is_null() ? "" : stage_name.get<std::string>());
  }

  return names;
}

std::string to_json(const NameMap& names) {
  Json file = Json::object();
  for (const auto& [dumped_name, stage_name] : names)
    file[dumped_name] = stage_name.empty() ? Json() : Json(stage_name);
  return file.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

Dump read_dump(const std::filesystem::path& path, const std::string& architecture) {
  if (path.extension() == ".npz") return {read_npz(MappedFile(path))};
  if (!std::filesystem::is_directory(path)) {
    if (const MappedFile file(path); is_pytorch_file(file)) {
      Problems problems;
      Container container = read_pytorch(file, problems);
      fail_on_first(problems);
      return {std::move(container.tensors)};
    }
    Metadata metadata;
    Tensors tensors = read_safetensors(path, &metadata);
    for (const auto& [key, expected] :
         Metadata{{"format_version", std::to_string(kTraceFormatVersion)}, {"architecture", architecture}}) {
      if (metadata.contains(key) && metadata[key] != expected)
        fail("{}: {} is {}; expected {}", path.string(), key, format_excerpt(Json(metadata[key])), expected);
    }
    return {std::move(tensors), metadata[kUnnamedMetadata.first] == kUnnamedMetadata.second};
  }
  Tensors tensors;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    const std::string name = entry.path().stem().string();
    if (entry.path().extension() == ".npy" && !name.starts_with('.'))
      tensors[name] = read_npy(MappedFile(entry.path()), name);
  }
  if (tensors.empty()) fail("{}: contains no .npy files", path.string());
  return {std::move(tensors)};
}

}  // namespace ulpgate
