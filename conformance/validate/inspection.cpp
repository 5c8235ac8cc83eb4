#include "conformance/validate/inspection.h"

#include <nlohmann/json.hpp>
#include <ranges>

#include "conformance/validate/scan.h"
#include "files/gguf.h"
#include "files/quantized/quantization.h"

namespace ulpgate {
namespace {

// torch.compile and DistributedDataParallel each put a word before every name, which is one fault.
void report_prefixes(const std::map<std::string, std::vector<const Tensor*>>& by_prefix, Problems& problems) {
  for (const auto& [prefix, tensors] : by_prefix) {
    problems.push_back(make_finding(
        "tensor-unexpected", *tensors.front(),
        format_text("is not a tensor of this model, but would be without the prefix \"{}\"{}", prefix,
                    tensors.size() > 1 ? format_text(", as would {} more", tensors.size() - 1) : "")));
  }
}

void find_unexpected_tensors(const Inspection& inspection, Problems& problems) {
  constexpr std::size_t kMaxCandidateCount = 50;
  constexpr std::size_t kMaxSuggestionCount = 1000;
  const Tensors& tensors = inspection.checkpoint.tensors;
  std::vector<std::string> missing_names;
  for (const Problem& problem : problems) {
    if (problem.rule == "tensor-missing" && missing_names.size() < kMaxCandidateCount)
      missing_names.push_back(problem.subject);
  }
  std::map<std::string, std::vector<const Tensor*>> by_prefix;
  std::set<std::string> prefixed_names;
  for (const auto& [name, tensor] : tensors) {
    if (inspection.table.contains(name) || is_derived_buffer(tensors, name)) continue;
    const std::size_t prefix_length = name.find('.') + 1;
    if (inspection.table.contains(name.substr(prefix_length))) {
      by_prefix[name.substr(0, prefix_length)].push_back(&tensor);
      prefixed_names.insert(name.substr(prefix_length));
      continue;
    }
    const bool has_hint = !missing_names.empty() && problems.size() < kMaxSuggestionCount;
    problems.push_back(make_finding(
        "tensor-unexpected", tensor,
        "is not a tensor of this model" +
            (has_hint ? "; the nearest missing one is " + find_nearest_name(name, missing_names) : "")));
  }
  std::erase_if(problems, [&](const Problem& problem) {
    return problem.rule == "tensor-missing" && prefixed_names.contains(problem.subject);
  });
  report_prefixes(by_prefix, problems);
}

}  // namespace

Inspection::Inspection(Checkpoint opened, RunOptions run_options, Problems& problems)
    : checkpoint(std::move(opened)),
      options(std::move(run_options)),
      family(find_family(checkpoint)),
      dtype(options.dtype.value_or(Format::bf16)),
      config_files{{checkpoint.config_file, checkpoint.config}} {
  vocabulary = read_vocabulary(checkpoint, problems);
  if (const std::string path = checkpoint.generation_config_file().string();
      !checkpoint.config_is_derived && std::filesystem::exists(path)) {
    try {
      config_files.emplace_back(path, std::make_shared<Json>(read_json_file(path)));
    } catch (const Error& error) {
      problems.push_back(to_problem("config-unreadable", path, "", error));
    }
  }
  if (family == nullptr) return;

  // llama.cpp computes in fp32 too. bf16 has the same range, so it adds no overflow of its own.
  if (!options.dtype && (checkpoint.gguf || get_stated_dtype() == "float32")) options.dtype = Format::bf16;
  Problems table_problems;
  const Inventory inventory = family->read_inventory(checkpoint, options, table_problems);
  has_valid_config = table_problems.empty();
  dtype = inventory.dtype;
  check_tensors(checkpoint, inventory.tensors, table_problems);
  for (const TensorSpec& spec : inventory.tensors) table[spec.name] = spec;
  has_folded_scales = std::ranges::any_of(inventory.tensors, [&](const TensorSpec& spec) {
    return !spec.scale_name.empty() && !table.at(spec.scale_name).is_required;
  });
  if (!table.empty()) find_unexpected_tensors(*this, table_problems);
  problems.append_range(table_problems);
}

const TensorSpec* Inspection::find_spec(const std::string& name) const {
  const auto found = table.find(name);
  return found == table.end() ? nullptr : &found->second;
}

std::optional<Format> Inspection::get_load_format(const std::string& name) const {
  const TensorSpec* spec = find_spec(name);
  if (spec == nullptr || !spec->is_required) return std::nullopt;
  return spec->is_loaded_as_fp32 ? Format::fp32 : dtype;
}

int Inspection::get_halving_count(const std::string& name) const {
  return table.contains(name) ? table.at(name).halving_count : 0;
}

int Inspection::get_stored_halving_count(const std::string& name) const {
  return table.contains(name) ? table.at(name).stored_halving_count : 0;
}

double Inspection::get_implicit_offset(const std::string& name) const {
  return table.contains(name) ? table.at(name).implicit_offset : 0;
}

std::optional<double> Inspection::read_scale(const std::string& name) const {
  const TensorSpec* spec = find_spec(name);
  if (spec == nullptr || spec->scale_name.empty()) return std::nullopt;
  const auto scale = checkpoint.tensors.find(spec->scale_name);
  const bool is_readable =
      scale != checkpoint.tensors.end() && scale->second.size() == 1 && scale->second.format();
  return is_readable ? std::optional(scale->second.read().get(0, 0)) : std::nullopt;
}

bool Inspection::is_scale(const std::string& name) const {
  return std::ranges::contains(table | std::views::values, name, &TensorSpec::scale_name);
}

bool Inspection::has_config_file() const {
  return !checkpoint.config_is_derived && checkpoint.config_problems.empty();
}

Json Inspection::get_field(std::string_view name) const {
  const Json& config = *checkpoint.config;
  const auto text = config.find("text_config");
  const Json& owner = text != config.end() && text->contains(name) ? *text : config;
  return owner.value(name, Json());
}

std::string Inspection::get_stated_dtype() const {
  for (const char* field : {"dtype", "torch_dtype"}) {
    if (const Json value = checkpoint.config->value(field, Json()); value.is_string())
      return value.get<std::string>();
  }
  return "";
}

std::set<Index> Inspection::list_end_ids() const {
  std::set<Index> ids;
  const auto add = [&](const Json& config, const char* field) {
    // Iterating over a number gives that number.
    for (const Json& id : config.is_object() ? config.value(field, Json()) : Json()) {
      if (id.is_number_integer()) ids.insert(id.get<Index>());
    }
  };
  for (const auto& [file, config] : config_files) add(*config, "eos_token_id");
  if (checkpoint.gguf) add(*checkpoint.gguf->values, "tokenizer.ggml.eos_token_id");
  return ids;
}

bool Inspection::is_generative() const {
  const std::string classes = format_excerpt(checkpoint.config->value("architectures", Json()));
  return family != nullptr || config_files.size() > 1 || classes.contains("ForCausalLM") ||
         classes.contains("LMHeadModel");
}

bool is_derived_buffer(const Tensors& tensors, const std::string& name) {
  static const std::vector<std::string> patterns = {"*masked_bias",
                                                    "*causal_mask",
                                                    "*.position_ids",
                                                    "*.inv_freq",
                                                    "*.token_type_ids",
                                                    "*.num_batches_tracked",
                                                    "*.EncDecAttention.relative_attention_bias.weight"};
  const Tensor& tensor = tensors.at(name);
  if (matches_any(patterns, name)) return true;
  if (!name.ends_with(".bias")) return false;
  if (tensor.shape.size() == 4 && tensor.shape[2] == tensor.shape[3] && tensor.shape[2] > 1) return true;
  // AutoGPTQ gives each matrix a bias, of zeros if the model has none.
  const auto weight = tensors.find(name.substr(0, name.size() - 4) + "weight");
  return weight != tensors.end() && weight->second.quantization &&
         weight->second.quantization->method == "gptq" && tensor.format() &&
         scan_values(tensor, 0).is_all_zero();
}

Problem make_finding(std::string rule, const Tensor& tensor, std::string message) {
  return {std::move(rule), tensor.file, tensor.name, std::move(message)};
}

}  // namespace ulpgate
