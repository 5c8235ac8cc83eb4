#include "files/checkpoint.h"

#include <nlohmann/json.hpp>
#include <ranges>

#include "core/text.h"
#include "files/gguf.h"
#include "files/pytorch.h"
#include "files/quantized/quantized.h"
#include "files/safetensors.h"
#include "files/weights_files.h"

namespace ulpgate {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigName = "config.json";
constexpr const char* kWeightsName = "model.safetensors";
constexpr const char* kIndexName = "model.safetensors.index.json";

// The file, unless it is absent or only a stand-in.
std::optional<MappedFile> open_file(const fs::path& path, Problems& problems) {
  try {
    MappedFile file(path);
    if (!file.text().starts_with("version https://git-lfs")) return file;
    problems.push_back({"lfs-pointer", path.string(), "", "is a Git LFS pointer, not the file itself"});
  } catch (const Error& error) {
    std::error_code unreadable;
    const bool dangles = fs::is_symlink(path, unreadable) && !fs::exists(path, unreadable);
    problems.push_back(dangles ? Problem{"dangling-link", path.string(), "",
                                         format_text("is a link to {}, which does not exist",
                                                     fs::read_symlink(path).string())}
                               : to_problem("file-missing", path.string(), "", error));
  }
  return std::nullopt;
}

// Null if it cannot be read.
Json read_object(const fs::path& path, const char* rule, Problems& problems, Problems& loader_problems) {
  const std::optional<MappedFile> file = open_file(path, problems);
  if (!file) return {};
  try {
    Json object = read_json_file(path);
    if (!object.is_object()) fail("is not a JSON object");
    if (file->text().starts_with(kByteOrderMark))
      loader_problems.push_back(
          {rule, path.string(), "", "starts with a byte-order mark, which Transformers rejects"});
    return object;
  } catch (const Error& error) {
    problems.push_back(to_problem(rule, path.string(), "", error));
    return {};
  }
}

bool is_path_inside(const Json& name) {
  const fs::path relative = name.is_string() ? fs::path(name.get<std::string>()).lexically_normal() : "";
  return !relative.empty() && relative.is_relative() && *relative.begin() != "..";
}

// The kind of a file that is none that ulpgate reads; empty if it may be a safetensors file.
std::string_view identify_other_format(const MappedFile& file) {
  const std::string_view text = file.text();
  const fs::path extension = fs::path(file.path()).extension();
  if (text.size() <= 8 || text[8] == '{') return "";
  if (extension == ".onnx" && text.starts_with('\x08')) return "an ONNX model";
  if (text.starts_with("\x89HDF")) return "an HDF5 file";
  if (text.starts_with("\x93NUMPY")) return "a NumPy array";
  if (text.substr(4).starts_with("TFL3")) return "a LiteRT model";
  if (text.starts_with("lmgg") || text.starts_with("fmgg") || text.starts_with("tjgg"))
    return "a file in the GGML format that preceded GGUF";
  return extension == ".msgpack" ? "a Flax checkpoint" : "";
}

class Reader {
 public:
  Reader(Checkpoint& checkpoint, Problems& problems) : checkpoint_(checkpoint), problems_(problems) {}

  void read_weights(const fs::path& path) {
    checkpoint_.is_listed = true;
    if (is_shard_index(path)) return read_shards(path);
    const std::vector<fs::path> parts = list_gguf_parts(path);
    for (const auto& [index, part] : std::views::enumerate(parts)) {
      Container container = read_container(part);
      checkpoint_.is_listed = checkpoint_.is_listed && container.is_listed;
      if (container.is_listed && parts.size() > 1 && container.metadata["split.no"] != std::to_string(index))
        report_split(part.string(), "split.no", format_text("is not {}, as the file's name says", index));
      merge(container);
      if (!gguf_) return;
    }
    checkpoint_.gguf = gguf_;
    checkpoint_.config = gguf_->values;
    checkpoint_.config_file = gguf_->file.path();
    checkpoint_.config_is_derived = true;
    check_split_counts(std::ssize(parts));
  }

 private:
  // Its first bytes say what kind it is. Loaders go by its name.
  Container read_container(const fs::path& path) {
    checkpoint_.files.push_back(path);
    const std::optional<MappedFile> file = open_file(path, problems_);
    if (!file) return {};
    const bool is_gguf = file->text().starts_with("GGUF");
    const bool is_pytorch = is_pytorch_file(*file);
    if (const std::string_view other = is_gguf || is_pytorch ? "" : identify_other_format(*file);
        !other.empty()) {
      problems_.push_back(make_unsupported_problem(*file, other));
      return {};
    }
    Container container = is_gguf      ? read_gguf(*file, gguf_, problems_)
                          : is_pytorch ? read_pytorch(*file, problems_)
                                       : read_safetensors(*file, problems_);
    const std::string extension = path.extension().string();
    const bool is_misnamed =
        extension == ".safetensors" ? is_gguf || is_pytorch
        : extension == ".gguf"
            ? !is_gguf
            : !is_gguf && !is_pytorch && (extension == ".bin" || extension.starts_with(".pt"));
    if (is_misnamed && container.is_listed) {
      container.loader_problems.push_back({"file-misnamed", file->path(), "",
                                           format_text("is a {} file, but its name ends in {}",
                                                       is_gguf      ? "GGUF"
                                                       : is_pytorch ? "PyTorch"
                                                                    : "safetensors",
                                                       extension)});
    }
    return container;
  }

  void merge(Container& shard) {
    checkpoint_.tensors.merge(shard.tensors);
    checkpoint_.auxiliary.merge(shard.auxiliary);
    checkpoint_.lost.merge(shard.lost);
    checkpoint_.other_keys.merge(shard.other_keys);
    checkpoint_.checksums.append_range(shard.checksums);
    checkpoint_.loader_problems.append_range(shard.loader_problems);
    for (const auto& [name, tensor] : shard.tensors) {
      std::erase_if(problems_, [&](const Problem& problem) {
        return problem.rule == "index-omits" && problem.subject == name;
      });
      problems_.push_back(
          {"duplicate-name", tensor.file, name, "is also in " + checkpoint_.tensors[name].file});
    }
  }

  // Which tensors the model has is then unknown.
  void report_split(std::string file, std::string key, std::string message) {
    if (checkpoint_.is_listed)
      problems_.push_back({"gguf-split", std::move(file), std::move(key), std::move(message)});
    checkpoint_.is_listed = false;
  }

  void check_split_counts(Index part_count) {
    const Json stated_parts = gguf_->values->value("split.count", Json(1));
    if (stated_parts != part_count && (stated_parts != 0 || part_count > 1)) {
      report_split(gguf_->file.path(), "split.count",
                   format_text("is {}, but the file's name gives {}", format_excerpt(stated_parts),
                               format_count(part_count, "part")));
    }
    const Json stated_tensors = gguf_->values->value("split.tensors.count", Json());
    if (part_count > 1 && stated_tensors != gguf_->tensors.size() && problems_.empty()) {
      report_split(gguf_->file.path(), "split.tensors.count",
                   format_text("is {}, but the parts have {} tensors", format_excerpt(stated_tensors),
                               gguf_->tensors.size()));
    }
  }

  void read_shards(const fs::path& path) {
    checkpoint_.files.push_back(path);
    const Json index = read_object(path, "index", problems_, checkpoint_.loader_problems);
    const Json map = index.is_object() ? index.value("weight_map", Json()) : Json();
    if (!map.is_object()) {
      if (index.is_object()) problems_.push_back({"index", path.string(), "weight_map", "is missing"});
      checkpoint_.is_listed = false;
      return;
    }
    if (!index.value("metadata", Json()).is_object())
      checkpoint_.loader_problems.push_back(
          {"index", path.string(), "metadata", "is missing; Transformers requires an object"});
    std::map<fs::path, std::set<std::string>> listed;
    for (const auto& [name, shard] : map.items()) {
      if (!is_path_inside(shard)) {
        problems_.push_back(
            {"index-escapes", path.string(), name,
             format_text("is in {}, which is not a file of this directory", format_excerpt(shard))});
        checkpoint_.lost.insert(name);
      } else {
        listed[fs::path(shard.get<std::string>()).lexically_normal()].insert(name);
      }
    }
    for (auto& [relative, names] : listed) {
      Container shard = read_container(path.parent_path() / relative);
      for (const auto& [name, tensor] : shard.tensors) {
        if (names.erase(name) == 0 && !checkpoint_.lost.contains(name))
          problems_.push_back(
              {"index-omits", tensor.file, name, "is in this shard, but the index does not say so"});
      }
      for (const std::string& name : names) {
        if (shard.is_listed && !shard.lost.contains(name))
          problems_.push_back({"index-stale", path.string(), name,
                               format_text("is listed in {}, which does not hold it", relative.string())});
        if (!shard.is_listed) shard.lost.insert(name);
      }
      merge(shard);
    }
  }

  Checkpoint& checkpoint_;
  Problems& problems_;
  std::shared_ptr<GgufHeader> gguf_;
};

}  // namespace

Json get_quantization_settings(const Json& config) {
  for (const char* field : {"quantization", "quantization_config", "compression_config"}) {
    if (config.contains(field) && config[field].is_object()) return config[field];
  }
  return config.contains("text_config") ? get_quantization_settings(config["text_config"]) : Json();
}

Checkpoint read_checkpoint_files(const fs::path& path, Problems& problems) {
  if (!is_present(path)) fail("{}: no such file or directory", path.string());
  const bool is_directory_path = fs::is_directory(path);
  const fs::path directory = is_directory_path ? path : path.parent_path();
  const bool names_config = !is_directory_path && path.extension() == ".json" && !is_shard_index(path);

  Checkpoint checkpoint;
  checkpoint.path = path.string();
  checkpoint.config_file = (names_config ? path : directory / kConfigName).string();
  checkpoint.files = {checkpoint.config_file, checkpoint.generation_config_file()};
  Problems config_loader_problems;
  Json config = read_object(checkpoint.config_file, "config-unreadable", checkpoint.config_problems,
                            config_loader_problems);
  if (!is_directory_path && !names_config && !fs::exists(checkpoint.config_file) &&
      !checkpoint.config_problems.empty())
    checkpoint.config_problems.back().message +=
        format_text("; expected beside {}", path.filename().string());
  if (config.is_null()) config = Json::object();
  checkpoint.config = std::make_shared<Json>(config);

  constexpr const char* kWeightsField = "transformers_weights";
  if (const Json named = config.value(kWeightsField, Json());
      !named.is_null() && !(is_path_inside(named) && named.get<std::string>().contains(".safetensors"))) {
    config_loader_problems.push_back(
        {"config-value", checkpoint.config_file, kWeightsField,
         format_text("is {}; expected a safetensors file or index in this directory",
                     format_excerpt(named))});
    config.erase(kWeightsField);
  }
  Reader(checkpoint, problems)
      .read_weights(is_directory_path || names_config ? find_weights(directory, config)
                                                      : find_index_or_self(path));
  if (!checkpoint.gguf) {
    checkpoint.loader_problems.append_range(config_loader_problems);
    decode_quantized(checkpoint, get_quantization_settings(config), problems);
  }
  return checkpoint;
}

void write_checkpoint(const fs::path& directory, const Checkpoint& checkpoint, const Progress& progress) {
  for (const char* name : {kConfigName, kWeightsName, kIndexName}) {
    if (fs::exists(fs::symlink_status(directory / name))) {
      fail("{}: already exists; remove it or choose another directory", (directory / name).string());
    }
  }
  const bool created = fs::create_directories(directory);
  try {
    OutputFile config(directory / kConfigName);
    config.write(checkpoint.config->dump(2) + "\n");
    write_safetensors(directory / kWeightsName, checkpoint.tensors, {{"format", "pt"}}, progress);
    config.commit();
  } catch (...) {
    std::error_code ignored;
    fs::remove(directory / kWeightsName, ignored);
    if (created) fs::remove(directory, ignored);
    throw;
  }
}

}  // namespace ulpgate
