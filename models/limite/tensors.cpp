#include <cmath>

#include "core/text.h"
#include "models/limite/limite.h"

namespace ulpgate::limite {

bool has_folded_scales(const Checkpoint& checkpoint) {
  const auto is_scale = [](const auto& entry) { return entry.first.ends_with("_scale"); };
  return !checkpoint.tensors.empty() && checkpoint.lost.empty() &&
         std::none_of(checkpoint.tensors.begin(), checkpoint.tensors.end(), is_scale);
}

Inventory read_inventory(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems) {
  const Config c = read_config(checkpoint, options, problems);
  const Format dtype = options.dtype.value_or(Format::bf16);
  if (!c.has_valid_shapes) return {{}, dtype};

  std::vector<TensorSpec> table;
  // Synthetic matrices turn inputs of unit size into outputs of size `gain`.
  const auto add_matrix = [&](const std::string& name, Shape shape, Format format, double gain,
                              bool is_required = true) {
    const double deviation = gain / std::sqrt(static_cast<double>(std::max<Index>(1, shape.back())));
    table.push_back({name, std::move(shape), format, 0, deviation, is_required});
  };
  const auto add_fp32 = [&](const std::string& name, Shape shape, double mean, double deviation,
                            bool is_required = true) {
    table.push_back({name, std::move(shape), Format::fp32, mean, deviation, is_required});
  };
  const bool has_scales = !has_folded_scales(checkpoint);
  const Index kv_width = c.kv_head_count * c.head_size;

  add_matrix(kEmbedding, {c.vocabulary_size, c.hidden_size}, Format::bf16, 10);
  add_matrix("lm_head.weight", {c.vocabulary_size, c.hidden_size}, Format::bf16, 10, false);
  table.back().tied_name = kEmbedding;
  table.push_back({"model.value_embeds.weight",
                   {c.vocabulary_size, c.ve_stored_head_count * c.ve_size},
                   Format::bf16,
                   0,
                   0.8});
  for (Index i = 0; i < c.layer_count; ++i) {
    const std::string layer = format_text("model.layers.{}.", i);
    const std::string attention = layer + "self_attn.";
    add_matrix(attention + "q_proj.weight", {c.hidden_size, c.hidden_size}, Format::bf16, 1);
    add_matrix(attention + "k_proj.weight", {kv_width, c.hidden_size}, Format::bf16, 1);
    add_matrix(attention + "v_proj.weight", {kv_width, c.hidden_size}, Format::bf16, 1);
    add_matrix(attention + "o_proj.weight", {c.hidden_size, c.hidden_size}, Format::bf16, 1.5);
    for (TensorSpec& spec : std::span(table).last(4))
      spec.scale_name = attention + (&spec == &table.back() ? "o_scale" : "qkv_scale");
    add_fp32(attention + "qkv_scale", {}, 1.4, 0.2, has_scales);
    add_fp32(attention + "o_scale", {}, 1.2, 0.2, has_scales);
    add_fp32(attention + "xsa_alpha", {c.head_count}, 0.2, 1, c.xsa_layers.contains(i));
    table.back().is_loaded_as_fp32 = true;
    add_matrix(attention + "ve_gate", {c.ve_stored_head_count, c.ve_gate_channel_count}, Format::fp32, 1.5,
               c.ve_layers.contains(i));
    add_matrix(attention + "attn_gate", {c.head_count, c.gate_channel_count}, Format::fp32, 1.5,
               c.gate_channel_count > 0);
    add_matrix(layer + "mlp.gate_proj.weight", {c.intermediate_size, c.hidden_size}, Format::bf16, 1.5,
               c.is_swiglu);
    add_matrix(layer + "mlp.up_proj.weight", {c.intermediate_size, c.hidden_size}, Format::bf16, 1);
    add_matrix(layer + "mlp.down_proj.weight", {c.hidden_size, c.intermediate_size}, Format::bf16, 1);
    for (const char* branch : {"attn", "mlp"}) {
      add_fp32(layer + "resid_lambda_" + branch, {}, 0.98, 0.05);
      add_fp32(layer + "post_lambda_" + branch, {}, 1, 0.2);
    }
  }
  add_matrix("model.mudd.dense1", {c.mudd_hidden_size, c.hidden_size}, Format::fp32, 1, c.has_mudd);
  for (const std::string suffix : {"", "_mlp"}) {
    const bool is_required = suffix.empty() ? c.has_mudd : c.has_mudd_mlp;
    add_matrix("model.mudd.dense2" + suffix, {c.layer_count, c.mudd_tap_count, c.mudd_hidden_size},
               Format::fp32, 0.3, is_required);
    add_fp32("model.mudd.bias" + suffix, {c.layer_count, c.mudd_tap_count}, 0.5, 0.2, is_required);
  }
  return {table, dtype};
}

}  // namespace ulpgate::limite
