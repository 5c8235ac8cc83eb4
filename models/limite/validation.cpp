#include <nlohmann/json.hpp>

#include "conformance/validate/inspection.h"
#include "core/text.h"
#include "models/limite/limite.h"

namespace ulpgate::limite {
namespace {

using ConfigFiles = decltype(Inspection::config_files);

// A field of config.json or generation_config.json.
struct Setting {
  std::string file;
  std::string field;
  std::string value;  // in lower case, with "_" for "-"
};

std::optional<Setting> find_setting(const ConfigFiles& files, std::initializer_list<const char*> fields,
                                    std::initializer_list<std::string_view> words) {
  for (const auto& [file, json] : files) {
    for (const char* field : fields) {
      if (!json->contains(field) || !json->at(field).is_string()) continue;
      auto value = json->at(field).get<std::string>();
      std::transform(value.begin(), value.end(), value.begin(),
                     [](unsigned char c) { return c == '-' ? '_' : static_cast<char>(std::tolower(c)); });
      if (std::any_of(words.begin(), words.end(),
                      [&](std::string_view word) { return value.find(word) != std::string::npos; }))
        return Setting{file, field, value};
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<Rule> list_rules() {
  using enum Severity;
  return {
      {"softcap-kind", error, "Restore the source's value."},
      {"final-softcap", error, "Set it to 0."},
      {"head-mode", error, "Restore the source's value."},
      {"head-compute-dtype", error, "Remove the field."},
      {"flash-attention-static-cache", error, "Use SDPA, or a dynamic cache."},
      {"softcap-not-published", warning, "Make sure that the model was trained with these."},
      {"head-mode-not-published", warning, "Set oracle_exact to get the published logits."},
      {"fp16-limite", warning, "Run it in bf16."},
  };
}

void check_export(const Inspection& inspection, Problems& findings) {
  const ConfigFiles& files = inspection.config_files;
  const std::string& config_file = inspection.checkpoint.config_file;
  const auto flash =
      find_setting(files, {"attn_implementation", "_attn_implementation", "_attn_implementation_internal"},
                   {"flash_attention", "flash_attn"});
  const auto cache = find_setting(files, {"cache_implementation"}, {"static"});
  if (flash && cache) {
    findings.push_back({"flash-attention-static-cache", cache->file, cache->field,
                        format_text("is {} while {} is {}, which can give wrong logits", cache->value,
                                    flash->field, flash->value)});
  }

  Problems config_problems;
  const Config config = read_config(inspection.checkpoint, inspection.options, config_problems);
  const bool has_softcap =
      std::none_of(config_problems.begin(), config_problems.end(),
                   [](const Problem& problem) { return problem.subject.starts_with("softcap_logits"); });
  if (has_softcap && config.softcap != kPublishedSoftcap) {
    findings.push_back({"softcap-not-published", config_file, "softcap_logits",
                        format_text("has a = {}, b = {}, c = {}; the published model has 23, 5 and 7.5",
                                    config.softcap.a, config.softcap.b, config.softcap.c)});
  }
  if (!config.is_oracle_exact) {
    findings.push_back({"head-mode-not-published", config_file, "lm_head_precision_mode",
                        "is fp32_accumulate; the published model has oracle_exact"});
  }
  const auto half = find_setting({files[0]}, {"dtype", "torch_dtype"}, {"float16", "half", "fp16"});
  if (inspection.options.dtype == Format::fp16 || (half && !half->value.ends_with("bfloat16"))) {
    findings.push_back({"fp16-limite", config_file, half ? half->field : "dtype",
                        "asks for fp16, which the published model's residual stream overflows"});
  }
}

}  // namespace ulpgate::limite
