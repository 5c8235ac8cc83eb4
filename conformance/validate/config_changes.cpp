#include <cmath>
#include <nlohmann/json.hpp>

#include "conformance/validate/inspection.h"
#include "files/gguf.h"

// An export's config against its source's.
namespace ulpgate {
namespace {

using Fields = std::map<std::string, Json>;

// Fields for training, generation, storage and bookkeeping; and those that the tensors are checked for.
bool is_inert_field(const std::string& field) {
  static const std::vector<std::string> patterns = {"_*",
                                                    "transformers*",
                                                    "*_version",
                                                    "unsloth*",
                                                    "name_or_path",
                                                    "model_type",
                                                    "architectures",
                                                    "auto_map",
                                                    "custom_pipelines",
                                                    "*dropout*",
                                                    "*pdrop*",
                                                    "*drop_*",
                                                    "*layerdrop",
                                                    "*init*",
                                                    "*loss*",
                                                    "gradient_checkpointing",
                                                    "pretraining_tp",
                                                    "use_cache",
                                                    "cache_implementation",
                                                    "attn_implementation",
                                                    "output_attentions",
                                                    "output_hidden_states",
                                                    "output_past",
                                                    "output_scores",
                                                    "return_dict*",
                                                    "torchscript",
                                                    "use_bfloat16",
                                                    "tf_legacy_loss",
                                                    "chunk_size_feed_forward",
                                                    "task_specific_params",
                                                    "label2id",
                                                    "max_length",
                                                    "min_length",
                                                    "num_beam*",
                                                    "num_return_sequences",
                                                    "do_sample",
                                                    "temperature",
                                                    "top_k",
                                                    "top_p",
                                                    "typical_p",
                                                    "*_penalty",
                                                    "early_stopping",
                                                    "*no_repeat_ngram_size",
                                                    "forced_*",
                                                    "*suppress_tokens",
                                                    "bad_words_ids",
                                                    "remove_invalid_values",
                                                    "quantization*",
                                                    "compression_config",
                                                    "dtype",
                                                    "torch_dtype",
                                                    "tie_word_embeddings",
                                                    "tokenizer_class",
                                                    "general.*",
                                                    "quantize.*",
                                                    "split.*",
                                                    "tokenizer.chat_template*",
                                                    "tokenizer.ggml.padding_token_id"};
  return matches_any(patterns, field);
}

// A field that is lost falls back on a default, which ulpgate does not know. That is reported for these.
bool is_arithmetic_field(const std::string& field) {
  static const std::vector<std::string> patterns = {
      "*eps*",    "*rope*",    "*rotary*",     "*alibi*", "*_act",      "*activation*", "*scal*",
      "*window*", "*softcap*", "*multiplier*", "*norm*",  "*head*",     "*_size",       "*_dim",
      "*layer*",  "*expert*",  "*_length",     "*_count", "*parallel*", "*clip*"};
  return matches_any(patterns, field);
}

// Transformers reads these names as aliases of an architecture's own, and saves only the latter.
bool has_alias(const Fields& fields, const std::string& field, const Json& value) {
  static const std::multimap<std::string, std::string> aliases = {
      {"num_hidden_layers", "encoder_layers"},
      {"num_hidden_layers", "n_layer"},
      {"num_hidden_layers", "n_layers"},
      {"num_hidden_layers", "num_layers"},
      {"hidden_size", "d_model"},
      {"hidden_size", "n_embd"},
      {"hidden_size", "dim"},
      {"num_attention_heads", "encoder_attention_heads"},
      {"num_attention_heads", "n_head"},
      {"num_attention_heads", "n_heads"},
      {"num_attention_heads", "num_heads"},
      {"num_experts", "num_local_experts"},
      {"num_local_experts", "num_experts"}};
  const auto [first, last] = aliases.equal_range(field);
  return std::any_of(first, last, [&](const auto& alias) {
    return fields.contains(alias.second) && fields.at(alias.second) == value;
  });
}

// Transformers 5 gathers RoPE's fields in rope_parameters, and has other names for some.
std::string normalize_field(const std::string& parent, std::string key) {
  if (key == "rotary_emb_base") key = "rope_theta";
  if (key == "rotary_pct") key = "partial_rotary_factor";
  if (key == "rope_parameters") key = "rope_scaling";
  if (!parent.ends_with("rope_scaling.")) return parent + key;
  if (key == "rope_theta" || key == "partial_rotary_factor")
    return parent.substr(0, parent.size() - 13) + key;
  return parent + (key == "type" ? "rope_type" : key);
}

void flatten_config(const Json& object, const std::string& parent, Fields& fields) {
  for (const auto& [key, value] : object.items()) {
    const std::string field = normalize_field(parent, key);
    const bool is_off = (field.ends_with("rope_type") && value == "default") ||
                        (key == "sliding_window" && object.value("use_sliding_window", Json()) == false);
    if (value.is_null() || is_off || is_inert_field(key)) continue;
    if (value.is_object() && !value.contains("__float__")) {
      flatten_config(value, field + ".", fields);
    } else {
      fields[field] =
          value.is_object()
              ? parse_json(value["__float__"].is_string() ? value["__float__"].get<std::string>() : "null",
                           field)
              : value;
    }
  }
}

// GGUF stores a number in fp32, and Transformers computes RoPE's factors in it.
bool are_close(const Json& a, const Json& b) {
  if (a.is_array() && b.is_array()) return std::ranges::equal(a, b, are_close);
  if (!a.is_number() || !b.is_number() || (!a.is_number_float() && !b.is_number_float())) return a == b;
  const double expected = b.get<double>();
  return is_same_value(a.get<double>(), expected) ||
         std::abs(a.get<double>() - expected) <=
             0x1p-19 * std::min(std::abs(expected), std::abs(a.get<double>()));
}

std::string format_value(const Json& value) {
  return value.is_number_float() && std::isfinite(value.get<double>())
             ? format_text("{:.7g}", value.get<double>())
             : format_excerpt(value);
}

class ConfigComparison {
 public:
  ConfigComparison(const Inspection& exported, const Inspection& source, Validation& result)
      : exported_(exported), source_(source), result_(result) {}

  // Returns false after adding a finding.
  [[nodiscard]] bool compare_architectures() const {
    const auto get_type = [](const Inspection& inspection) {
      return inspection.is_unconverted() ? Json(inspection.checkpoint.gguf->get_architecture())
                                         : inspection.checkpoint.config->value("model_type", Json());
    };
    const auto get_family = [](const Json& type) {
      return type.is_string() ? find_family(type.get<std::string>()) : nullptr;
    };
    const Json type = get_type(exported_);
    const Json source_type = get_type(source_);
    const Family* family = get_family(type);
    if (type.is_null() && !source_type.is_null() && exported_.has_config_file()) {
      result_.findings.push_back({"config-missing", exported_.checkpoint.config_file, "model_type",
                                  "is missing, but the source's is " + format_excerpt(source_type)});
      return false;
    }
    // GGUF has its own names for architectures, and one may stand for several model types.
    const bool has_other_names =
        (exported_.checkpoint.gguf == nullptr) != (source_.checkpoint.gguf == nullptr) &&
        (family == nullptr || get_family(source_type) == nullptr);
    if (type.is_null() || source_type.is_null() || type == source_type || has_other_names ||
        (family != nullptr && family == get_family(source_type)))
      return true;
    result_.findings.push_back(
        {"architecture-changed", exported_.checkpoint.config_file, "model_type",
         format_text("is {}, but the source's is {}", format_excerpt(type), format_excerpt(source_type))});
    return false;
  }

  // As the family reads them, with its defaults.
  void compare_effective_fields() const {
    const Json fields = exported_.family->get_effective_config(exported_.checkpoint);
    const Json source_fields = source_.family->get_effective_config(source_.checkpoint);
    const auto can_state = [](const Checkpoint& checkpoint, const std::string& field) {
      return !checkpoint.config_is_derived || checkpoint.config->contains(field.substr(0, field.find('.')));
    };
    // A list by layer or by channel has another length if their count has changed.
    const bool has_other_sizes = std::ranges::any_of(
        std::array{"num_hidden_layers", "head_dim"},
        [&](const char* field) { return fields.value(field, Json()) != source_fields.value(field, Json()); });
    for (const auto& [field, value] : fields.items()) {
      if (can_state(exported_.checkpoint, field) && can_state(source_.checkpoint, field) &&
          !(has_other_sizes && value.is_array()))
        compare(field, value, source_fields.value(field, Json()));
    }
    if (!exported_.has_config_file() || !source_.has_config_file()) return;
    for (const char* field : {"bos_token_id", "eos_token_id"}) {
      if (exported_.checkpoint.config->contains(field) && source_.checkpoint.config->contains(field))
        compare(field, exported_.checkpoint.config->at(field), source_.checkpoint.config->at(field));
    }
    if (exported_.dtype != source_.dtype) {
      result_.findings.push_back(
          {"dtype-changed", exported_.checkpoint.config_file, "dtype",
           format_text("is {}, but the source's is {}, so every stage rounds differently",
                       format_excerpt(exported_.get_stated_dtype()),
                       format_excerpt(source_.get_stated_dtype()))});
    }
  }

  // As the files have them.
  void compare_stated_fields() const {
    const Fields fields = list_fields(exported_, source_);
    const Fields source_fields = list_fields(source_, exported_);
    if (fields.empty() || source_fields.empty())
      return static_cast<void>(result_.unchecked.emplace_back("the config against the source's"));
    const bool is_same_format = (exported_.has_config_file() && source_.has_config_file()) ||
                                (exported_.checkpoint.gguf && source_.checkpoint.gguf);
    std::vector<std::string> unpaired;
    for (const auto& [field, value] : source_fields) {
      if (fields.contains(field)) {
        compare(field, fields.at(field), value);
      } else if (is_same_format && is_arithmetic_field(field) && !has_alias(fields, field, value)) {
        compare(field, Json(), value);
      } else if (is_same_format) {
        unpaired.push_back(field);
      }
    }
    for (const auto& [field, value] : fields) {
      if (source_fields.contains(field) || !is_same_format) continue;
      const bool turns_scaling_on =
          field.ends_with("rope_scaling.rope_type") || field.ends_with("rope.scaling.type");
      if (turns_scaling_on) compare(field, value, Json());
      if (!turns_scaling_on) unpaired.push_back(field);
    }
    if (!is_same_format)
      result_.unchecked.emplace_back("the config fields that only one of the two formats has");
    if (!unpaired.empty())
      result_.unchecked.push_back("the config fields that only one of the two states: " +
                                  join(unpaired, ", "));
  }

 private:
  static Fields list_fields(const Inspection& inspection, const Inspection& other) {
    const Checkpoint& checkpoint = inspection.checkpoint;
    Fields fields;
    flatten_config(checkpoint.gguf && other.checkpoint.gguf ? *checkpoint.gguf->values
                   : inspection.is_unconverted()            ? translate_gguf_parameters(*checkpoint.gguf)
                                                            : *checkpoint.config,
                   "", fields);
    return fields;
  }

  void compare(const std::string& field, const Json& value, const Json& source_value) const {
    if (are_close(value, source_value)) return;
    // A family may have a rule of its own for a field: "a-b-changed" for a_b.
    std::string rule = field + "-changed";
    std::ranges::replace(rule, '_', '-');
    if (exported_.family == nullptr ||
        !std::ranges::contains(exported_.family->list_rules(), rule, &Rule::name))
      rule = "config-changed";
    std::string message =
        format_text("is {}, but the source has {}", value.is_null() ? "absent" : format_value(value),
                    source_value.is_null() ? "none" : format_value(source_value));
    if (value.is_array() && source_value.is_array() && value.size() == source_value.size()) {
      const auto [changed, original] = std::ranges::mismatch(value, source_value, are_close);
      message = format_text("is {} at index {}, but the source has {}", format_value(*changed),
                            changed - value.begin(), format_value(*original));
    }
    result_.findings.push_back({rule, exported_.checkpoint.config_file, field, message});
  }

  const Inspection& exported_;
  const Inspection& source_;
  Validation& result_;
};

}  // namespace

bool compare_configs(const Inspection& exported, const Inspection& source, Validation& result) {
  const ConfigComparison comparison(exported, source, result);
  if (!comparison.compare_architectures()) return false;
  if (exported.has_valid_config && source.has_valid_config) {
    comparison.compare_effective_fields();
  } else {
    comparison.compare_stated_fields();
  }
  return true;
}

}  // namespace ulpgate
