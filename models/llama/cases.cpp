// The shapes of released models, the small models of the gate, and where each fault shows in them.

#include <nlohmann/json.hpp>

#include "conformance/faults/fault.h"
#include "models/llama/llama.h"

namespace ulpgate::llama {
namespace {

Preset make_preset(std::string name, const char* published_config) {
  return {std::move(name), [published_config](Index layer_count) {
            Json config = Json::parse(published_config);
            config["torch_dtype"] = "bfloat16";
            if (layer_count > 0) config["num_hidden_layers"] = layer_count;
            return config;
          }};
}

// Its wavelengths fall on both sides of the range that llama3 interpolates, and inside it.
constexpr const char* kLlamaSmall = R"({
  "hidden_size": 64, "intermediate_size": 104, "vocab_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2,
  "head_dim": 16, "rope_theta": 500, "rope_scaling": {"factor": 8, "original_max_position_embeddings": 64}})";

constexpr const char* kLlamaBiased = R"({
  "hidden_size": 42, "intermediate_size": 67, "vocab_size": 53, "num_attention_heads": 3, "num_key_value_heads": 3,
  "attention_bias": true, "mlp_bias": true, "rope_scaling": {"type": "linear", "factor": 3}, "torch_dtype": "float16"})";

constexpr const char* kMistralSmall = R"({
  "hidden_size": 48, "intermediate_size": 80, "vocab_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1,
  "sliding_window": 6})";

constexpr const char* kQwen2Small = R"({
  "hidden_size": 48, "intermediate_size": 80, "vocab_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2,
  "use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1})";

constexpr const char* kQwen3Small = R"({
  "hidden_size": 40, "intermediate_size": 72, "vocab_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2,
  "head_dim": 24})";

// With softcaps low enough to act on a random model.
constexpr const char* kGemma2Small = R"({
  "hidden_size": 56, "intermediate_size": 96, "vocab_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2,
  "head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 7, "attn_logit_softcapping": 3,
  "final_logit_softcapping": 5})";

}  // namespace

std::vector<Preset> list_presets() {
  return {
      make_preset("smollm2-135m", R"({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 30, "hidden_size": 576,
        "intermediate_size": 1536, "vocab_size": 49152, "num_attention_heads": 9, "num_key_value_heads": 3,
        "rms_norm_eps": 1e-5, "rope_theta": 100000, "max_position_embeddings": 8192, "tie_word_embeddings": true})"),
      make_preset("llama-3.2-1b", R"({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 16, "hidden_size": 2048,
        "intermediate_size": 8192, "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8,
        "head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 500000, "max_position_embeddings": 131072,
        "tie_word_embeddings": true, "rope_scaling": {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}})"),
      make_preset("mistral-7b", R"({
        "model_type": "mistral", "architectures": ["MistralForCausalLM"], "num_hidden_layers": 32, "hidden_size": 4096,
        "intermediate_size": 14336, "vocab_size": 32000, "num_attention_heads": 32, "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5, "rope_theta": 10000, "max_position_embeddings": 32768, "sliding_window": 4096})"),
      make_preset("qwen2.5-0.5b", R"({
        "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "num_hidden_layers": 24, "hidden_size": 896,
        "intermediate_size": 4864, "vocab_size": 151936, "num_attention_heads": 14, "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6, "rope_theta": 1000000, "max_position_embeddings": 32768, "tie_word_embeddings": true})"),
      make_preset("qwen3-0.6b", R"({
        "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 28, "hidden_size": 1024,
        "intermediate_size": 3072, "vocab_size": 151936, "num_attention_heads": 16, "num_key_value_heads": 8,
        "head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 1000000, "max_position_embeddings": 40960,
        "tie_word_embeddings": true})"),
      make_preset("gemma-2-2b", R"({
        "model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "num_hidden_layers": 26, "hidden_size": 2304,
        "intermediate_size": 9216, "vocab_size": 256000, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "rms_norm_eps": 1e-6, "rope_theta": 10000, "max_position_embeddings": 8192,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0, "hidden_activation": "gelu_pytorch_tanh"})"),
  };
}

std::vector<CaseRecipe> list_cases() {
  return {
      {"llama-small", "llama-3.2-1b", 2, 24, kLlamaSmall},
      {"llama-biased-fp16", "smollm2-135m", 1, 12, kLlamaBiased},
      {"mistral-small", "mistral-7b", 1, 16, kMistralSmall},
      {"qwen2-small", "qwen2.5-0.5b", 2, 12, kQwen2Small},
      {"qwen3-small", "qwen3-0.6b", 1, 12, kQwen3Small},
      {"gemma2-small", "gemma-2-2b", 2, 20, kGemma2Small},
      {"gemma2-fp16", "gemma-2-2b", 1, 12, kGemma2Small, {.dtype = Format::fp16}},
  };
}

std::vector<FaultExample> list_fault_examples() {
  return {
      {"rope-scaling-ignored", "llama-small", "rope.angle"},
      {"rope-base-default", "llama-small", "rope.angle"},
      {"rope-neighbors-paired", "llama-small", "layers.0.attn.q_rope"},
      {"kv-heads-tiled", "llama-small", "layers.0.attn.qk"},
      {"gate-and-up-swapped", "llama-small", "layers.0.mlp.act"},
      {"window-one-long", "mistral-small", "layers.0.attn.probs"},
      {"bias-missing", "qwen2-small", "layers.0.attn.q"},
      {"window-ignored", "qwen2-small", "layers.1.attn.probs"},
      {"qk-norm-missing", "qwen3-small", "layers.0.attn.q_norm"},
      {"embedding-scale-missing", "gemma2-small", "embed"},
      {"embedding-scale-in-fp32", "gemma2-small", "embed"},
      {"gain-offset-missing", "gemma2-small", "layers.0.attn.norm"},
      {"gain-offset-narrowed", "gemma2-small", "layers.0.attn.norm"},
      {"scale-by-head-size", "gemma2-small", "layers.0.attn.scores"},
      {"tanh-softcap-missing", "gemma2-small", "layers.0.attn.scores"},
      {"tanh-softcap-unscaled", "gemma2-small", "logits", "layers.0.attn.scores"},
      {"gelu-by-erf", "gemma2-fp16", "layers.0.mlp.act"},
  };
}

}  // namespace ulpgate::llama
