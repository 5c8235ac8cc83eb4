#include <cmath>

#include "core/text.h"
#include "models/llama/config.h"
#include "models/llama/llama.h"

namespace ulpgate::llama {

Inventory read_inventory(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems) {
  const Config c = read_config(checkpoint, options, problems);
  if (!c.has_valid_shapes) return {{}, c.dtype};

  std::vector<TensorSpec> table;
  // A synthetic matrix turns inputs of unit size into outputs of size `gain`.
  const auto add_matrix = [&](const std::string& name, Index output_count, Index input_count, double gain) {
    table.push_back(
        {name, {output_count, input_count}, c.dtype, 0, gain / std::sqrt(static_cast<double>(input_count))});
  };
  const auto add_linear = [&](const std::string& name, Index output_count, Index input_count, double gain,
                              bool has_bias, const std::string& upstream) {
    add_matrix(name + ".weight", output_count, input_count, gain);
    if (!upstream.empty()) table.back().upstream_name = upstream + ".weight";
    if (has_bias) table.push_back({name + ".bias", {output_count}, c.dtype, 0, 0.3});
  };
  const auto add_norm = [&](const std::string& name, Index size) {
    table.push_back({name + ".weight", {size}, c.dtype, c.is_gemma() ? 0.0 : 1.0, 0.2});
    table.back().implicit_offset = c.has_gain_offset ? 1 : 0;
  };
  // Checkpoints from before 2024 store RoPE's frequencies, which loading ignores.
  const auto allow_frequencies = [&](const std::string& module) {
    table.push_back({module + "rotary_emb.inv_freq", {c.head_size / 2}, Format::fp32, 0, 0, false});
  };

  add_matrix(kEmbedding, c.vocabulary_size, c.hidden_size, 3);
  add_matrix(kHead, c.vocabulary_size, c.hidden_size, 3);
  table.back().is_required = !c.is_tied;
  if (c.is_tied) table.back().tied_name = kEmbedding;
  add_norm("model.norm", c.hidden_size);
  allow_frequencies("model.");
  for (Index i = 0; i < c.layer_count; ++i) {
    const std::string layer = format_text("model.layers.{}.", i);
    const std::string attention = layer + "self_attn.";
    const std::string norm = layer + "input_layernorm";
    const std::string mlp_norm =
        layer + (c.is_gemma() ? "pre_feedforward_layernorm" : "post_attention_layernorm");
    add_norm(norm, c.hidden_size);
    add_linear(attention + "q_proj", c.head_count * c.head_size, c.hidden_size, 1.5, c.has_qkv_bias, norm);
    add_linear(attention + "k_proj", c.kv_head_count * c.head_size, c.hidden_size, 1, c.has_qkv_bias, norm);
    add_linear(attention + "v_proj", c.kv_head_count * c.head_size, c.hidden_size, 1, c.has_qkv_bias, norm);
    add_linear(attention + "o_proj", c.hidden_size, c.head_count * c.head_size, 1, c.has_output_bias,
               c.head_count == c.kv_head_count ? attention + "v_proj" : "");
    allow_frequencies(attention);
    if (c.has_qk_norm()) {
      add_norm(attention + "q_norm", c.head_size);
      add_norm(attention + "k_norm", c.head_size);
    }
    add_norm(layer + "post_attention_layernorm", c.hidden_size);
    add_linear(layer + "mlp.gate_proj", c.intermediate_size, c.hidden_size, 1.5, c.has_mlp_bias, mlp_norm);
    add_linear(layer + "mlp.up_proj", c.intermediate_size, c.hidden_size, 1, c.has_mlp_bias, mlp_norm);
    add_linear(layer + "mlp.down_proj", c.hidden_size, c.intermediate_size, 1, c.has_mlp_bias,
               layer + "mlp.up_proj");
    if (c.is_gemma()) {
      add_norm(layer + "pre_feedforward_layernorm", c.hidden_size);
      add_norm(layer + "post_feedforward_layernorm", c.hidden_size);
    }
  }
  return {table, c.dtype};
}

}  // namespace ulpgate::llama
