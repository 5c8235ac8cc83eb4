#include "conformance/loading.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "core/float_environment.h"
#include "core/text.h"
#include "files/quantized/quantization.h"

namespace ulpgate {

Checkpoint open_checkpoint(const std::filesystem::path& path, Problems& problems) {
  const DefaultFloatEnvironment environment;
  Checkpoint checkpoint = read_checkpoint_files(path, problems);
  for (const Family* family : list_families()) family->convert_export(checkpoint, problems);
  // An unreadable file may be of a kind that needs no config.
  const bool may_need_no_config = !checkpoint.is_listed && !std::filesystem::is_directory(path) &&
                                  !std::filesystem::exists(checkpoint.config_file);
  if (!checkpoint.config_is_derived && !may_need_no_config)
    problems.insert_range(problems.begin(), checkpoint.config_problems);
  return checkpoint;
}

Checkpoint open_checkpoint(const std::filesystem::path& path) {
  Problems problems;
  Checkpoint checkpoint = open_checkpoint(path, problems);
  fail_on_first(problems);
  return checkpoint;
}

void check_tensors(const Checkpoint& checkpoint, std::span<const TensorSpec> table, Problems& problems) {
  for (const TensorSpec& spec : table) {
    const auto found = checkpoint.tensors.find(spec.name);
    if (found == checkpoint.tensors.end()) {
      if (spec.is_required && checkpoint.is_listed && !checkpoint.lost.contains(spec.name))
        problems.push_back({"tensor-missing", checkpoint.path, spec.name, "is missing"});
      continue;
    }
    const Tensor& tensor = found->second;
    // A GGUF file states the shape of a tensor that cannot be decoded.
    if (is_undecodable(tensor) && (!checkpoint.gguf || tensor.shape == spec.shape)) {
      problems.push_back(
          {"tensor-undecodable", tensor.file, tensor.name,
           format_text("is stored in {}, which ulpgate cannot decode", tensor.quantization->name)});
    } else if (!tensor.format() && !tensor.quantization) {
      problems.push_back({"tensor-dtype", tensor.file, tensor.name,
                          format_text("has dtype {}; expected BF16, F16, F32 or F64", tensor.dtype)});
    } else if (tensor.shape != spec.shape) {
      const bool is_transposed =
          spec.shape.size() == 2 && tensor.shape == Shape{spec.shape[1], spec.shape[0]};
      problems.push_back({is_transposed ? "tensor-transposed" : "tensor-shape", tensor.file, tensor.name,
                          format_text("has shape {}, but the config needs {}{}", describe(tensor.shape),
                                      describe(spec.shape), is_transposed ? ": it is transposed" : "")});
    }
  }
}

void check_run_options(const Checkpoint& checkpoint, const RunOptions& options) {
  if (options.dtype && !is_16_bit(*options.dtype))
    fail("a model runs in bf16 or fp16, not {}", get_name(*options.dtype));
  const Family* family = find_family(checkpoint);
  const std::vector<OptionSpec> specs =
      family == nullptr ? std::vector<OptionSpec>() : family->list_options();
  for (const auto& [name, value] : options.overrides) {
    const auto spec = std::ranges::find(specs, name, &OptionSpec::name);
    if (spec == specs.end()) {
      fail("{}: the option {} does not apply to model_type {}", checkpoint.path, name,
           format_excerpt(checkpoint.config->value("model_type", Json())));
    }
    if (!spec->choices.empty()) {
      find_name_index(name, value, spec->choices);
      continue;
    }
    Index integer = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), integer);
    if (error != std::errc() || end != value.data() + value.size())
      fail("{} is {}; expected an integer", name, value);
  }
}

Model load_model(const Checkpoint& checkpoint, const RunOptions& options) {
  const DefaultFloatEnvironment environment;
  const Family* family = find_family(checkpoint);
  if (family == nullptr) {
    std::vector<std::string> model_types;
    for (const Family* known : list_families()) model_types.append_range(known->list_model_types());
    fail("{}: model_type: is {}, but only {} can be run", checkpoint.config_file,
         format_excerpt(checkpoint.config->value("model_type", Json())), join(model_types, ", "));
  }
  check_run_options(checkpoint, options);
  Problems problems;
  check_tensors(checkpoint, family->read_inventory(checkpoint, options, problems).tensors, problems);
  fail_on_first(problems);
  return family->build_model(checkpoint, options);
}

}  // namespace ulpgate
