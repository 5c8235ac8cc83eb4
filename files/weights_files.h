#pragma once

#include <filesystem>
#include <vector>

#include "files/json.h"

// Which files of a directory are a checkpoint's weights.
namespace ulpgate {

// True also for a link that leads nowhere.
bool is_present(const std::filesystem::path& path);

// True for a name such as model.safetensors.index.json or model.safetensors.index.bf16.json.
bool is_shard_index(const std::filesystem::path& path);

// The weights file or index that from_pretrained would load, which may be absent; or else the directory's
// only checkpoint of another kind. Fails if it has several of those.
std::filesystem::path find_weights(const std::filesystem::path& directory, const Json& config);

// The index beside this file that lists it as a shard, or else the file itself.
std::filesystem::path find_index_or_self(const std::filesystem::path& weights);

// The files of a directory whose extension is that of some format of weights, in order.
std::vector<std::filesystem::path> list_weights_files(const std::filesystem::path& directory);

}  // namespace ulpgate
