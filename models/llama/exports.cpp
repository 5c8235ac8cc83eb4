#include <cstring>
#include <nlohmann/json.hpp>

#include "files/gguf.h"
#include "files/quantized/quantization.h"
#include "models/llama/config.h"
#include "models/llama/llama.h"

// Other layouts of these models, as their loaders read them.
namespace ulpgate::llama {
namespace {

constexpr const char* kRopeFactors = "rope_freqs.weight";

// Mixtures of experts, embedding models and fused projections have these architectures' names too.
bool is_plain_decoder(const GgufHeader& header) {
  const std::string architecture = header.get_architecture();
  const auto is_array = [&](const char* key) {
    const auto field = header.fields.find(format_text("{}.{}", architecture, key));
    return field != header.fields.end() && field->second.is_array;
  };
  const Json experts = header.get_parameter("expert_count");
  return architecture != "mistral" && find_family(architecture) == &get_family() &&
         (experts.is_null() || experts == 0) && header.get_parameter("pooling_type").is_null() &&
         !is_array("feed_forward_length") && !is_array("attention.head_count") &&
         !is_array("attention.head_count_kv") && !header.tensors.contains("blk.0.attn_qkv.weight") &&
         !header.tensors.contains("output.bias");
}

std::string map_gguf_name(const std::string& name, bool is_gemma) {
  const std::optional<LayerName> layer = split_layer_name(name);
  for (const auto& [gguf_module, module] :
       {std::pair("post_attention_norm.weight", "post_attention_layernorm"),
        {"ffn_norm.weight", "pre_feedforward_layernorm"},
        {"post_ffw_norm.weight", "post_feedforward_layernorm"}}) {
    if (is_gemma && layer && layer->stack == "blk" && layer->rest == gguf_module)
      return format_text("model.layers.{}.{}.weight", layer->index, module);
  }
  // llama.cpp always ties Gemma's head, and rejects a file that has one.
  return is_gemma && name == "output.weight" ? "" : map_gguf_decoder_name(name);
}

Json read_rope_scaling(const Checkpoint& checkpoint) {
  const GgufHeader& header = *checkpoint.gguf;
  const Json type = header.get_parameter("rope.scaling.type");
  Json factor = header.get_parameter("rope.scaling.factor");
  if (factor.is_null()) factor = header.get_parameter("rope.scale_linear");
  Json scaling = Json::object();
  if (type != "none" && factor.is_number() && factor != 0)
    scaling = {{"rope_type", type.is_null() ? "linear" : type}, {"factor", factor}};
  if (const Json length = header.get_parameter("rope.scaling.original_context_length");
      type == "yarn" && !length.is_null())
    scaling["original_max_position_embeddings"] = length;
  const auto factors = checkpoint.tensors.find(kRopeFactors);
  if (header.get_architecture() == "llama" && factors != checkpoint.tensors.end() && factors->second.format())
    scaling[kRopeDivisorsField] =
        read_floats(factors->second, {0, std::min<Index>(factors->second.size(), 1 << 20)});
  return scaling;
}

// With llama.cpp's defaults, and what it fixes for each architecture.
Json make_gguf_config(const Checkpoint& checkpoint) {
  const GgufHeader& header = *checkpoint.gguf;
  const std::string architecture = header.get_architecture();
  const auto get = [&](const char* key, const Json& fallback) {
    const Json value = header.get_parameter(key);
    return value.is_null() ? fallback : value;
  };
  const Json head_count = get("attention.head_count", nullptr);
  const Json width = get("embedding_length", nullptr);
  const bool has_heads = head_count.is_number_integer() && head_count > 0 && width.is_number_integer();
  const Json even_head_size = has_heads ? Json(width.get<Index>() / head_count.get<Index>()) : Json();
  Json config = {
      {"model_type", architecture},
      {"vocab_size", header.count_vocabulary_rows()},
      {"num_hidden_layers", nullptr},
      {"hidden_size", nullptr},
      {"intermediate_size", nullptr},
      {"num_attention_heads", nullptr},
      {"rms_norm_eps", nullptr},
      {"num_key_value_heads", head_count},
      {"head_dim", even_head_size},
      {"rope_theta", 10000},
      {"rope_scaling", read_rope_scaling(checkpoint)},
      {"hidden_act", "silu"},
      {"is_causal", get("attention.causal", true)},
      {"attention_bias", architecture != "qwen2" && header.tensors.contains("blk.0.attn_q.bias")},
      {"mlp_bias", header.tensors.contains("blk.0.ffn_up.bias")},
      {"tie_word_embeddings", architecture == "gemma2" || !header.tensors.contains("output.weight")}};
  config.update(translate_gguf_parameters(header));
  if (architecture == "gemma2") {
    // The 27B model, which it recognizes by its depth, scales its scores by another size.
    config.update(
        {{"hidden_activation", "gelu_pytorch_tanh"},
         {"query_pre_attn_scalar", config["num_hidden_layers"] == 46 ? even_head_size : config["head_dim"]},
         {"sliding_window", get("attention.sliding_window", 4096)},
         {"attn_logit_softcapping", get("attn_logit_softcapping", 50)},
         {"final_logit_softcapping", get("final_logit_softcapping", 30)}});
  }
  return config;
}

// llama.cpp rotates adjacent channels, so its converter interleaves the two halves of each head's rows.
Tensor deinterleave_rows(const Tensor& stored, Index head_size) {
  if (!stored.format() || stored.size() == 0 || stored.shape.empty() || stored.shape[0] % head_size != 0)
    return stored;
  Tensor tensor = stored;
  tensor.fetch = [stored, head_size, row_bytes = stored.bytes() / stored.shape[0]](Range bytes) {
    const Index head_bytes = head_size * row_bytes;
    const Range heads{bytes.begin / head_bytes, ceil_div(bytes.end, head_bytes)};
    const Bytes interleaved = stored.fetch({heads.begin * head_bytes, heads.end * head_bytes});
    const auto rows = std::make_shared<std::vector<std::byte>>(interleaved.span.size());
    for (Index row = 0; row < heads.size() * head_size; ++row) {
      const Index channel = row % head_size;
      const Index target = row - channel + channel / 2 + channel % 2 * (head_size / 2);
      std::memcpy(&(*rows)[target * row_bytes], &interleaved.span[row * row_bytes], row_bytes);
    }
    return Bytes{std::span(*rows).subspan(bytes.begin - heads.begin * head_bytes, bytes.size()), rows};
  };
  return tensor;
}

void convert_gguf(Checkpoint& checkpoint) {
  const GgufHeader& header = *checkpoint.gguf;
  const std::string architecture = header.get_architecture();
  const auto config = std::make_shared<Json>(make_gguf_config(checkpoint));
  checkpoint.config = config;
  if ((*config)["rope_scaling"].contains(kRopeDivisorsField))
    checkpoint.auxiliary.insert(checkpoint.tensors.extract(kRopeFactors));
  // The scales of types that ulpgate cannot decode.
  std::erase_if(checkpoint.tensors, [&](const auto& entry) {
    const std::string module = entry.first.substr(0, entry.first.rfind('.'));
    const bool is_scale = (entry.first.ends_with(".scale") || entry.first.ends_with(".input_scale")) &&
                          header.tensors.contains(module + ".weight");
    if (is_scale) checkpoint.auxiliary.insert(entry);
    return is_scale;
  });
  rename_tensors(checkpoint,
                 [&](const std::string& name) { return map_gguf_name(name, architecture == "gemma2"); });

  const Json head_size = (*config)["head_dim"];
  for (const char* key : {"rope.dimension_count", "attention.value_length"}) {
    const Json stated = header.get_parameter(key);
    if (!stated.is_null() && !head_size.is_null() && stated != head_size) {
      checkpoint.loader_problems.push_back({"gguf-key", header.file.path(),
                                            format_text("{}.{}", architecture, key),
                                            format_text("is {}, but a head has {} channels",
                                                        format_excerpt(stated), format_excerpt(head_size))});
    }
  }
  const bool is_interleaved = architecture == "llama" && head_size.is_number_integer() && head_size > 0 &&
                              head_size.get<Index>() % 2 == 0;
  for (auto& [name, tensor] : checkpoint.tensors) {
    // ggml gives every tensor four axes.
    while (tensor.shape.size() > 1 && tensor.shape[0] == 1) tensor.shape.erase(tensor.shape.begin());
    if (is_interleaved && (name.contains(".q_proj.") || name.contains(".k_proj.")))
      tensor = deinterleave_rows(tensor, head_size.get<Index>());
  }
}

}  // namespace

void convert_export(Checkpoint& checkpoint) {
  if (checkpoint.gguf && is_plain_decoder(*checkpoint.gguf)) return convert_gguf(checkpoint);
  if (find_family(checkpoint) != &get_family()) return;
  // Transformers adds the base model's prefix where it is absent.
  if (checkpoint.tensors.contains("embed_tokens.weight"))
    rename_tensors(checkpoint, [](const std::string& name) {
      return name.starts_with("lm_head.") ? name : "model." + name;
    });
  // Of two tied tensors, safetensors' save_model keeps whichever name sorts first.
  Problems config_problems;
  if (checkpoint.tensors.contains(kHead) && read_config(checkpoint, {}, config_problems).is_tied &&
      !checkpoint.lost.contains(kEmbedding))
    checkpoint.tensors.try_emplace(kEmbedding, checkpoint.tensors.at(kHead));
}

}  // namespace ulpgate::llama
