#include <cmath>
#include <nlohmann/json.hpp>

#include "conformance/validate/inspection.h"
#include "files/quantized/quantization.h"

// The fields of config.json that mean the same in every architecture.
namespace ulpgate {
namespace {

void check_numbers(const Json& value, const std::string& field, const std::string& file, Problems& findings) {
  static const std::vector<std::string> arithmetic = {"*eps*",    "*theta*", "*base*",      "*scal*",
                                                      "*factor*", "*cap*",   "*multiplier*"};
  if (value.is_number_float() && std::isnan(value.get<double>()) && matches_any(arithmetic, field))
    findings.push_back({"config-value", file, field, "is NaN, but must be a number"});
  if (!value.is_object()) return;
  for (const auto& [key, member] : value.items())
    check_numbers(member, field.empty() ? key : field + "." + key, file, findings);
}

void check_dtype(const Inspection& inspection, Problems& findings) {
  const Checkpoint& checkpoint = inspection.checkpoint;
  const Json current = checkpoint.config->value("dtype", Json());
  const Json legacy = checkpoint.config->value("torch_dtype", Json());
  const char* field = current.is_null() ? "torch_dtype" : "dtype";
  const std::string stated = inspection.get_stated_dtype();
  static const std::vector<std::string> names = {"",     "float16", "bfloat16", "float32", "float64",
                                                 "half", "float",   "double",   "float8_*"};
  if (!matches_any(names, stated)) {
    findings.push_back(
        {"config-value", checkpoint.config_file, field,
         format_text("is {}, but must name a floating-point dtype of PyTorch, such as \"bfloat16\"",
                     format_excerpt(stated))});
  }
  if (!current.is_null() && !legacy.is_null() && current != legacy) {
    findings.push_back({"dtype-conflict", checkpoint.config_file, "dtype",
                        format_text("is {}, but torch_dtype, which older loaders read, is {}",
                                    format_excerpt(current), format_excerpt(legacy))});
    return;
  }

  // Each 16-bit format has values that the other lacks.
  if (stated != "float16" && stated != "bfloat16") return;
  const Format other = stated == "float16" ? Format::bf16 : Format::fp16;
  Index total_count = 0;
  Index other_count = 0;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const TensorSpec* spec = inspection.find_spec(name);
    total_count += tensor.size();
    other_count +=
        tensor.format() == other && (spec == nullptr || spec->published != other) ? tensor.size() : 0;
  }
  if (2 * other_count > total_count) {
    findings.push_back({"dtype-mismatch", checkpoint.config_file, field,
                        format_text("is {}, but the weights are stored in {}, so loading rounds them again",
                                    stated, get_name(other))});
  }
}

// Quantization::method for the settings; empty if there are none, or ulpgate does not know theirs.
std::string get_stated_method(const Json& settings) {
  if (!settings.is_object()) return "";
  const Json method = settings.value("quant_method", Json());
  if (method == "gptq" || method == "awq") return method;
  if (method == "bitsandbytes" || settings.contains("load_in_4bit") || settings.contains("load_in_8bit"))
    return "bitsandbytes";
  return method == "fp8" || method == "fbgemm_fp8" ? "scaled" : "";
}

// Without its quantization_config, Transformers drops the scales and takes the codes for weights.
void check_quantization(const Inspection& inspection, Problems& findings) {
  const Checkpoint& checkpoint = inspection.checkpoint;
  const Json settings = get_quantization_settings(*checkpoint.config);
  const std::string stated = get_stated_method(settings);
  const auto report = [&](std::string message) {
    findings.push_back(
        {"quantization-config", checkpoint.config_file, "quantization_config", std::move(message)});
  };
  if (settings.is_object() && settings.empty()) return report("is empty; expected a quant_method");
  const Tensor* example = nullptr;
  bool has_codes = false;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    has_codes = has_codes || tensor.quantization;
    if (tensor.quantization && !tensor.quantization->method.empty()) example = &tensor;
  }
  if (example == nullptr) {
    if (!stated.empty() && !has_codes && checkpoint.is_listed && checkpoint.lost.empty())
      report("describes a quantization, but no tensor is quantized");
    return;
  }
  const Quantization& stored = *example->quantization;
  const std::string evidence = format_text("{} is stored as {}", example->name, stored.name);
  // Other runtimes read these files instead, and an unknown model's own code may read its scales.
  const auto has_file = [&](const char* name) {
    return std::filesystem::exists(std::filesystem::path(checkpoint.config_file).replace_filename(name));
  };
  const bool needs_settings = (inspection.family != nullptr || stored.method != "scaled") &&
                              !has_file("hf_quant_config.json") && !has_file("quantize_config.json") &&
                              !has_file("quant_config.json");
  if (settings.is_null() && needs_settings) return report("is missing, but " + evidence);
  if (!stated.empty() && stated != stored.method) return report("describes another method: " + evidence);
  const char* flag = stored.name == "Int8" ? "load_in_8bit" : "load_in_4bit";
  if (stated == "bitsandbytes" && settings.value(flag, Json()) != true)
    return report(format_text("does not have {}, but {}", flag, evidence));
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (stored.method == "scaled" && name.ends_with("proj.weight") && tensor.quantization &&
        tensor.quantization->method.empty() && tensor.format() && checkpoint.lost.empty())
      findings.push_back(make_finding(
          "quantization-state", tensor,
          format_text("is {} with no scale, though others have one", tensor.quantization->name)));
  }
}

}  // namespace

void check_config(const Inspection& inspection, Problems& findings) {
  const Checkpoint& checkpoint = inspection.checkpoint;
  // Other libraries have a config.json too, with no model_type.
  const Json& config = *checkpoint.config;
  const bool is_for_transformers = config.empty() || config.contains("model_type") ||
                                   config.contains("transformers_version") ||
                                   config.contains("architectures");
  if (is_for_transformers && !config.value("model_type", Json()).is_string())
    findings.push_back(
        {"config-missing", checkpoint.config_file, "model_type", "is required, and must be a string"});
  for (const char* field : {"hidden_size", "intermediate_size", "vocab_size", "head_dim", "num_hidden_layers",
                            "num_attention_heads", "num_key_value_heads"}) {
    if (config.value(field, Json()).is_number_float())
      findings.push_back({"config-value", checkpoint.config_file, field,
                          format_text("is {}, but must be an integer", format_excerpt(config[field]))});
  }
  if (inspection.family == nullptr) check_numbers(*checkpoint.config, "", checkpoint.config_file, findings);
  check_dtype(inspection, findings);
  check_quantization(inspection, findings);
}

}  // namespace ulpgate
