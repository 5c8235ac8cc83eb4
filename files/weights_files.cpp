#include "files/weights_files.h"

#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "files/gguf.h"

namespace ulpgate {
namespace {

namespace fs = std::filesystem;

std::set<std::string> list_file_names(const fs::path& directory, const std::vector<std::string>& patterns) {
  std::set<std::string> names;
  std::error_code unreadable;
  for (const fs::directory_entry& entry :
       fs::directory_iterator(directory.empty() ? "." : directory, unreadable)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with('.') && matches_any(patterns, name)) names.insert(name);
  }
  return names;
}

}  // namespace

bool is_present(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(fs::symlink_status(path, unreadable));
}

bool is_shard_index(const fs::path& path) {
  return path.extension() == ".json" && path.filename().string().contains(".index.");
}

fs::path find_weights(const fs::path& directory, const Json& config) {
  if (const Json named = config.value("transformers_weights", Json()); named.is_string())
    return directory / named.get<std::string>();
  // In the order in which Transformers looks for them.
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                           "pytorch_model.bin.index.json"}) {
    if (is_present(directory / name)) return directory / name;
  }
  std::set<std::string> candidates;
  for (const std::string& name : list_file_names(
           directory, {"model.*.safetensors", "model.safetensors.index.*.json", "pytorch_model.*.bin",
                       "pytorch_model.bin.index.*.json", "weights*.safetensors", "*.pth", "*.gguf"})) {
    // A shard stands for its index, or for the first part.
    if (name.ends_with(".gguf") || !name.contains("-of-0"))
      candidates.insert(list_gguf_parts(name).front().string());
  }
  if (candidates.size() > 1)
    fail("{}: contains several checkpoints ({}); name one", directory.string(), join(candidates, ", "));
  if (!candidates.empty()) return directory / *candidates.begin();
  if (const std::set<std::string> others = list_file_names(directory, {"*.onnx", "*.pt"}); others.size() == 1)
    return directory / *others.begin();
  if (!list_file_names(directory, {"*-of-0*.safetensors"}).empty())
    return directory / "model.safetensors.index.json";
  return directory / (list_file_names(directory, {"*-of-0*.bin"}).empty() ? "model.safetensors"
                                                                          : "pytorch_model.bin.index.json");
}

fs::path find_index_or_self(const fs::path& weights) {
  for (const std::string& name : list_file_names(weights.parent_path(), {"*.index.json", "*.index.*.json"})) {
    try {
      const Json index = read_json_file(weights.parent_path() / name);
      const Json shards = index.is_object() ? index.value("weight_map", Json()) : Json();
      if (std::ranges::contains(shards, Json(weights.filename().string())))
        return weights.parent_path() / name;
    } catch (const Error&) {
      continue;  // an index that cannot be read lists nothing
    }
  }
  return weights;
}

std::vector<fs::path> list_weights_files(const fs::path& directory) {
  std::vector<fs::path> paths;
  for (const std::string& name :
       list_file_names(directory, {"*.safetensors", "*.gguf", "*model*.bin", "*.pt", "*.pth", "*.ckpt",
                                   "*.onnx", "*.h5", "*.msgpack", "*.npz"}))
    paths.push_back(directory / name);
  return paths;
}

}  // namespace ulpgate
