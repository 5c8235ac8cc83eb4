#include "models/llama/config.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "core/text.h"
#include "models/common/config_reader.h"

namespace ulpgate::llama {
namespace {

constexpr Index kMaxContextLength = Index{1} << 32;

// What Transformers uses for a field that is absent. Null is a value: it turns a window or a softcap off,
// and derives a head count or size from the other fields.
Json get_defaults(const std::string& model_type) {
  static const Json by_type = Json::parse(R"({
    "llama": {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {"vocab_size": 32000, "intermediate_size": 14336, "max_position_embeddings": 131072,
                "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768,
              "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768,
              "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "gemma2": {"vocab_size": 256000, "intermediate_size": 9216, "max_position_embeddings": 8192,
               "hidden_size": 2304, "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
               "head_dim": 256, "sliding_window": 4096, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
               "hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": 50, "final_logit_softcapping": 30}})");
  Json defaults = {{"hidden_size", 4096},  {"num_hidden_layers", 32}, {"num_attention_heads", 32},
                   {"hidden_act", "silu"}, {"rms_norm_eps", 1e-6},    {"rope_theta", 10000}};
  defaults.update(by_type.at(model_type));
  return defaults;
}

double read_positive(ConfigReader& reader, const std::string& field) {
  const double value = reader.read_number(field);
  reader.require(static_cast<float>(value) > 0, field, "must be positive");
  return value;
}

std::optional<double> read_softcap(ConfigReader& reader, const std::string& field) {
  return reader.find(field) == nullptr ? std::nullopt : std::optional(read_positive(reader, field));
}

// These change which tensors there are, or what they mean.
void reject_other_layouts(ConfigReader& reader) {
  const auto is_causal_lm = [](const Json& name) {
    return name.is_string() && name.get<std::string>().ends_with("ForCausalLM");
  };
  const Json* classes = reader.find("architectures");
  reader.require(classes == nullptr || std::ranges::all_of(*classes, is_causal_lm), "architectures",
                 "only causal language models are implemented", kUnsupportedRule);
  const Json* method = reader.find("quantization_config.quant_method");
  // Transformers takes settings with no method for bitsandbytes'; MLX's have none either.
  const Json decoded = {"bitsandbytes",       "gptq",     "awq",       "fp8", "fbgemm_fp8",
                        "compressed-tensors", "modelopt", "auto-round"};
  reader.require(method == nullptr || std::ranges::contains(decoded, *method), "quantization_config",
                 "its quant_method is not implemented", kUnsupportedRule);
  const Json* transforms = reader.find("quantization_config.transform_config");
  reader.require(transforms == nullptr || transforms->empty(), "quantization_config",
                 "rotations are not implemented", kUnsupportedRule);
  for (const char* field : {"per_layer_config", "auto_map.AutoModelForCausalLM"}) {
    const Json* value = reader.find(field);
    reader.require(value == nullptr || value->empty(), field,
                   "only Transformers' own model, with uniform layers, is implemented", kUnsupportedRule);
  }
}

void read_shapes(ConfigReader& reader, Config& c) {
  c.layer_count = reader.read_integer("num_hidden_layers", 1, kMaxLayerCount);
  c.hidden_size = reader.read_integer("hidden_size", 1, kMaxWidth);
  c.intermediate_size = reader.read_integer("intermediate_size", 1, kMaxWidth);
  c.vocabulary_size = reader.read_integer("vocab_size", 1, kMaxVocabularySize);
  c.head_count = reader.read_integer("num_attention_heads", 1, kMaxWidth);
  c.kv_head_count = reader.read_integer("num_key_value_heads", 1, kMaxWidth, c.head_count);
  c.head_size = reader.read_integer("head_dim", 2, kMaxWidth, c.hidden_size / c.head_count);
  c.is_tied = reader.read_flag("tie_word_embeddings", false);
  const bool reads_attention_bias = c.model_type != "mistral" && c.model_type != "qwen2";
  c.has_output_bias = reads_attention_bias && reader.read_flag("attention_bias", false);
  c.has_qkv_bias = c.has_output_bias || c.model_type == "qwen2";
  c.has_mlp_bias = c.model_type == "llama" && reader.read_flag("mlp_bias", false);
  if (!reader.is_valid()) return;
  reader.require(c.head_count % c.kv_head_count == 0, "num_key_value_heads",
                 "must divide num_attention_heads");
  reader.require(c.head_size > 0 && c.head_size % 2 == 0 && c.head_size * c.head_count <= kMaxWidth,
                 "head_dim",
                 format_text("must be even and positive, and at most {} over all heads", kMaxWidth));
}

std::vector<Index> read_windows(ConfigReader& reader, const Config& c) {
  const bool is_qwen = c.model_type.starts_with("qwen");
  const bool has_window = c.model_type != "llama" && reader.find("sliding_window") != nullptr &&
                          (!is_qwen || reader.read_flag("use_sliding_window", false));
  const Index window =
      has_window ? reader.read_integer("sliding_window", 1, kMaxContextLength) - 1 : kNoWindow;
  const Index first_local_layer =
      is_qwen ? reader.read_integer("max_window_layers", 0, kMaxContextLength, 28) : 0;
  const Json* types = reader.find("layer_types");
  if (types != nullptr && (!types->is_array() || std::ssize(*types) != c.layer_count)) {
    reader.require(false, "layer_types", "must have an entry for each layer");
    types = nullptr;
  }
  std::vector<Index> windows;
  for (Index i = 0; i < c.layer_count; ++i) {
    bool is_local = c.is_gemma() ? i % 2 == 0 : i >= first_local_layer;
    if (types != nullptr) {
      is_local = types->at(i) == "sliding_attention";
      reader.require(is_local || types->at(i) == "full_attention", "layer_types",
                     "only full_attention and sliding_attention are implemented", kUnsupportedRule);
      reader.require(has_window || !is_local, "layer_types",
                     "sliding_attention needs a sliding_window that is in use");
    }
    windows.push_back(is_local ? window : kNoWindow);
  }
  return windows;
}

// Transformers 4 writes rope_scaling and rope_theta; 5 writes both into rope_parameters.
void read_rope(ConfigReader& reader, bool is_gguf, Config& c) {
  const Json* legacy = reader.find("rope_scaling");
  const std::string group = legacy != nullptr && !legacy->empty() ? "rope_scaling" : "rope_parameters";
  const auto choose_field = [&](const std::string& preferred, const std::string& fallback) {
    return reader.find(preferred) != nullptr ? preferred : fallback;
  };
  if (const Json* parameters = reader.find(group)) {
    reader.require(parameters->is_object(), group, "must be an object");
    reader.require(std::ranges::none_of(*parameters, &Json::is_object), group,
                   "parameters by layer type are not implemented", kUnsupportedRule);
  }
  c.rope_base = read_positive(reader, choose_field(group + ".rope_theta", "rope_theta"));
  const std::string fraction = choose_field(group + ".partial_rotary_factor", "partial_rotary_factor");
  reader.require(reader.read_number(fraction, 1) == 1, fraction, "only 1 is implemented", kUnsupportedRule);

  RopeScaling& scaling = c.rope_scaling;
  const std::string divisors_field = format_text("{}.{}", group, kRopeDivisorsField);
  if (const Json* divisors = is_gguf ? reader.find(divisors_field) : nullptr) {
    scaling.divisors = divisors->get<std::vector<double>>();
    reader.require(2 * std::ssize(scaling.divisors) == c.head_size &&
                       std::ranges::all_of(scaling.divisors, [](double divisor) { return divisor > 0; }),
                   divisors_field, "must have a positive number for each pair of channels");
  }
  const std::string type = choose_field(group + ".type", group + ".rope_type");
  if (reader.find(type) == nullptr) return;
  scaling.type = reader.read_choice(choose_field(group + ".rope_type", type), {"default", "linear", "llama3"},
                                    kUnsupportedRule);
  if (scaling.type != "default") scaling.factor = read_positive(reader, group + ".factor");
  if (scaling.type != "llama3") return;
  scaling.low_frequency_factor = read_positive(reader, group + ".low_freq_factor");
  scaling.high_frequency_factor = read_positive(reader, group + ".high_freq_factor");
  reader.require(scaling.high_frequency_factor >= scaling.low_frequency_factor, group + ".high_freq_factor",
                 "must be at least low_freq_factor");
  const std::string length = "original_max_position_embeddings";
  scaling.original_context_length = read_positive(
      reader, choose_field(length, choose_field(group + "." + length, "max_position_embeddings")));
}

void read_arithmetic(ConfigReader& reader, Config& c) {
  c.epsilon = reader.read_number("rms_norm_eps");
  reader.require(c.epsilon >= 0, "rms_norm_eps", "must not be negative");
  c.activation = reader.read_choice(c.is_gemma() ? "hidden_activation" : "hidden_act",
                                    {"silu", "swish", "gelu", "gelu_pytorch_tanh"}, kUnsupportedRule);
  if (c.activation == "swish") c.activation = "silu";
  c.attention_scale = 1 / std::sqrt(c.is_gemma() ? read_positive(reader, "query_pre_attn_scalar")
                                                 : static_cast<double>(c.head_size));
  if (c.is_gemma()) {
    c.attention_softcap = read_softcap(reader, "attn_logit_softcapping");
    c.logit_softcap = read_softcap(reader, "final_logit_softcapping");
  }
  for (const auto& [field, implemented] :
       {std::pair("is_causal", true), {"use_bidirectional_attention", false}, {"rope_interleaved", false}}) {
    reader.require(reader.read_flag(field, implemented) == implemented, field,
                   format_text("only {} is implemented", implemented), kUnsupportedRule);
  }
  reader.require(reader.find("attention_chunk_size") == nullptr, "attention_chunk_size",
                 "chunked attention is not implemented", kUnsupportedRule);
}

// What each frequency is divided by, which is the same however a format states it.
std::vector<double> list_rope_divisors(const Config& c) {
  const auto& [type, factor, low, high, context_length, divisors] = c.rope_scaling;
  std::vector<double> result;
  for (Index i = 0; i < c.head_size / 2; ++i) {
    const double wavelength =
        2 * std::numbers::pi *
        std::pow(c.rope_base, 2.0 * static_cast<double>(i) / static_cast<double>(c.head_size));
    const double kept =
        type == "llama3" ? std::clamp((context_length / wavelength - low) / (high - low), 0.0, 1.0) : 0;
    result.push_back((divisors.empty() ? 1 : divisors[i]) / ((1 - kept) / factor + kept));
  }
  return result;
}

}  // namespace

Config read_config(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems) {
  Config c;
  c.model_type = checkpoint.config->at("model_type").get<std::string>();
  Json completed = get_defaults(c.model_type);
  completed.update(*checkpoint.config);
  Checkpoint with_defaults;
  with_defaults.config_file = checkpoint.config_file;
  with_defaults.config = std::make_shared<Json>(std::move(completed));
  ConfigReader reader(with_defaults, problems);

  const Json* dtype = reader.find(reader.find("dtype") != nullptr ? "dtype" : "torch_dtype");
  c.dtype = options.dtype.value_or(dtype != nullptr && *dtype == "float16" ? Format::fp16 : Format::bf16);
  reject_other_layouts(reader);
  if (!reader.is_valid()) return c;
  read_shapes(reader, c);
  c.has_valid_shapes = reader.is_valid();
  if (c.has_valid_shapes) c.windows = read_windows(reader, c);
  read_rope(reader, checkpoint.gguf != nullptr, c);
  c.has_gain_offset = c.is_gemma() && !checkpoint.gguf;
  read_arithmetic(reader, c);
  return c;
}

Config read_config(const Checkpoint& checkpoint, const RunOptions& options) {
  Problems problems;
  Config c = read_config(checkpoint, options, problems);
  fail_on_first(problems);
  return c;
}

Json get_effective_config(const Checkpoint& checkpoint) {
  const Config c = read_config(checkpoint);
  const auto to_json = [](std::optional<double> value) { return value ? Json(*value) : Json(); };
  Json windows = Json::array();
  for (const Index window : c.windows) windows.push_back(window == kNoWindow ? Json() : Json(window + 1));
  return {{"num_hidden_layers", c.layer_count},
          {"hidden_size", c.hidden_size},
          {"intermediate_size", c.intermediate_size},
          {"vocab_size", c.vocabulary_size},
          {"num_attention_heads", c.head_count},
          {"num_key_value_heads", c.kv_head_count},
          {"head_dim", c.head_size},
          {"attention_bias", c.has_output_bias},
          {"mlp_bias", c.has_mlp_bias},
          {"rms_norm_eps", static_cast<float>(c.epsilon)},
          {c.is_gemma() ? "hidden_activation" : "hidden_act", c.activation},
          {"query_pre_attn_scalar",
           c.is_gemma() ? Json(static_cast<float>(std::pow(c.attention_scale, -2))) : Json()},
          {"sliding_window", windows},
          {"rope_theta", c.rope_base},
          {"rope_scaling.factor", list_rope_divisors(c)},
          {"attn_logit_softcapping", to_json(c.attention_softcap)},
          {"final_logit_softcapping", to_json(c.logit_softcap)}};
}

}  // namespace ulpgate::llama
