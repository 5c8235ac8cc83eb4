// The small models of the gate, and where each fault shows in them.

#include "conformance/faults/fault.h"
#include "models/limite/limite.h"

namespace ulpgate::limite {
namespace {

constexpr const char* kLimiteSmall = R"({
  "hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "intermediate_size": 176, "rope_n_pairs": 8,
  "vocab_size": 256, "padded_vocab_size": 256, "tokenizer_vocab_size": 251, "sliding_window": 8,
  "attn_gate_channels": 32, "ve_dim": 32, "mudd_inter": 16})";

constexpr const char* kLimiteOdd = R"({
  "hidden_size": 66, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 22, "intermediate_size": 101,
  "vocab_size": 211, "padded_vocab_size": 211, "tokenizer_vocab_size": 211, "sliding_window": 5, "global_layers": [1],
  "rope_n_pairs": 5, "rope_base_local": 10000, "attention_softmax_scale": 0.3, "attn_gate_channels": 7,
  "ve_layers": [0, 2], "ve_dim": 14, "ve_stored_heads": 3, "ve_gate_channels": 5, "ve_gate_scale": 1.5,
  "xsa_layers": [0, 1], "xsa_normalize_eps": 5.7, "mudd_mlp": false, "mudd_inter": 9,
  "softcap_logits": {"a": 30, "b": 2.3, "c": 6.1}, "lm_head_precision_mode": "fp32_accumulate"})";

constexpr const char* kLimiteRelu2 = R"({
  "hidden_size": 24, "num_attention_heads": 2, "head_dim": 12, "intermediate_size": 96, "rope_n_pairs": 6,
  "mlp_type": "relu2", "mlp_formula": "relu(fc(h)) ** 2 @ down_proj", "vocab_size": 61, "padded_vocab_size": 61,
  "sliding_window": 3, "attn_gate_channels": 0, "ve_layers": [], "ve_dim": 12, "xsa": false, "xsa_layers": [],
  "mudd": false, "mudd_mlp": false, "mudd_layers": [], "mudd_tap_idx": {"1": null}})";

constexpr const char* kLimiteWide =
    R"({"vocab_size": 96, "padded_vocab_size": 96, "tokenizer_vocab_size": 90, "sliding_window": 6, "ve_layers": [0]})";
}  // namespace

std::vector<CaseRecipe> list_cases() {
  return {
      {"limite-small", "limite-1b", 4, 40, kLimiteSmall},
      {"limite-fp16", "limite-1b", 2, 24, kLimiteSmall, {.dtype = Format::fp16}},
      {"limite-odd", "limite-1b", 3, 70, kLimiteOdd},
      {"limite-relu2", "limite-1b", 2, 13, kLimiteRelu2},
      {"limite-wide", "limite-1b", 1, 10, kLimiteWide},
      // Keys and values so small that the norm's epsilon and XSA's clamp decide their size.
      {"limite-tiny-keys",
       "limite-1b",
       1,
       24,
       kLimiteSmall,
       {},
       {{"model.layers.0.self_attn.k_proj.weight", -31}, {"model.layers.0.self_attn.v_proj.weight", -16}}},
  };
}

std::vector<FaultExample> list_fault_examples() {
  return {
      {"truncation", "limite-small", "layers.0.attn.qkv", "embed_norm"},
      {"ties-away", "limite-small", "layers.0.mid", "layers.0.attn.q_rope"},
      {"negative-zero-lost", "limite-small", "rope.sin"},
      {"16-bit-accumulator", "limite-small", "layers.0.mlp.down", "layers.0.attn.qkv"},
      {"16-bit-split-k", "limite-small", "layers.0.attn.out", "layers.0.attn.qkv"},
      {"dropped-tail", "limite-small", "layers.0.mlp.down"},
      {"dropped-last-term", "limite-small", "layers.0.mlp.up", "layers.0.attn.qkv"},
      {"fp32-activations", "limite-small", "layers.0.mlp.act", "rope.cos"},
      {"norm-in-16-bit-steps", "limite-small", "layers.0.mlp.norm", "embed_norm"},
      {"gelu-by-tanh", "limite-small", "layers.2.mudd.act"},
      {"window-one-short", "limite-small", "layers.0.attn.probs"},
      {"window-one-long", "limite-small", "layers.0.attn.probs"},
      {"window-ignored", "limite-small", "layers.0.attn.probs"},
      {"head-unrounded", "limite-small", "head.raw"},
      {"head-rounded", "limite-odd", "head.raw"},
      {"softcap-missing", "limite-small", "logits"},
      {"softcap-doubled", "limite-small", "logits"},
      {"softcap-in-16-bits", "limite-small", "logits"},
      {"softcap-sigmoid-narrowed", "limite-small", "logits"},
      {"softcap-by-tanh", "limite-small", "logits"},
      {"softcap-by-reciprocal", "limite-small", "logits"},
      {"padding-masked", "limite-small", "logits"},
      {"loss-in-16-bits", "limite-small", "loss"},
      {"rope-phase-in-16-bits", "limite-small", "rope.angle"},
      {"rope-exponent-p-over-P", "limite-small", "rope.angle"},
      {"rope-exponent-by-division", "limite-wide", "rope.angle"},
      {"rope-position-off-by-one", "limite-small", "rope.angle"},
      {"rope-sign-lost", "limite-small", "rope.sin"},
      {"rope-halves-paired", "limite-small", "layers.0.attn.q_rope"},
      {"epsilon-of-bf16", "limite-small", "embed_norm"},
      {"scale-after-projection", "limite-small", "layers.0.attn.qkv"},
      {"scale-kept-in-fp32", "limite-small", "layers.0.attn.out", "layers.0.attn.qkv"},
      {"scale-not-applied", "limite-small", "layers.0.attn.qkv"},
      {"fp16-key-cache", "limite-tiny-keys", "layers.0.attn.qk"},
      {"query-scaled-first", "limite-small", "layers.0.attn.scores"},
      {"scale-by-head-size", "limite-small", "layers.0.attn.scores"},
      {"scale-narrowed", "limite-small", "layers.0.attn.scores"},
      {"values-cached-before-ve", "limite-small", "layers.1.attn.context"},
      {"xsa-length-plus-epsilon", "limite-small", "layers.0.attn.v_unit"},
      {"xsa-result-in-fp32", "limite-small", "layers.0.attn.xsa"},
      {"xsa-alpha-narrowed", "limite-small", "layers.0.attn.xsa"},
      {"xsa-tanh-missing", "limite-small", "layers.0.attn.xsa"},
      {"gate-from-attention-output", "limite-small", "layers.0.attn.gate_logit"},
      {"mudd-in-one-contraction", "limite-small", "layers.2.mudd.attn_mix"},
      {"gate-and-up-swapped", "limite-small", "layers.0.mlp.act"},
  };
}

}  // namespace ulpgate::limite
