#include <cmath>

#include "models/rwkv6/rwkv6.h"

namespace ulpgate::rwkv6 {

Inventory read_inventory(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems) {
  const Config c = read_config(checkpoint, options, problems);
  if (!c.has_valid_shapes) return {{}, c.dtype};

  const Index d = c.hidden_size;
  std::vector<TensorSpec> table;
  const auto add = [&](const std::string& name, Shape shape, double mean, double deviation) {
    table.push_back({name, std::move(shape), Format::bf16, mean, deviation});
  };
  // Synthetic matrices turn `inputs` numbers of unit size into outputs of size `gain`.
  const auto add_matrix = [&](const std::string& name, Shape shape, Index input_count, double gain) {
    add(name, std::move(shape), 0, gain / std::sqrt(static_cast<double>(input_count)));
  };
  const auto add_norm = [&](const std::string& name) {
    add(name + ".weight", {d}, 1, 0.25);
    add(name + ".bias", {d}, 0, 0.1);
  };

  const auto mark_rescaled = [&](Index layer) {
    table.back().halving_count = static_cast<int>(count_halvings(layer, c.rescale_every));
    table.back().stored_halving_count = static_cast<int>(count_halvings(layer, c.stored_rescale_every));
  };

  add("rwkv.embeddings.weight", {c.vocabulary_size, d}, 0, 0.02);
  add_norm(get_layer_tensor_name(0, "pre_ln"));
  for (Index i = 0; i < c.layer_count; ++i) {
    const std::string att = get_layer_tensor_name(i, "attention.");
    const std::string ffn = get_layer_tensor_name(i, "feed_forward.");
    add_norm(get_layer_tensor_name(i, "ln1"));
    add_norm(get_layer_tensor_name(i, "ln2"));
    add_norm(att + "ln_x");
    for (const char* mix : {"x", "w", "k", "v", "r", "g"}) add(att + "time_maa_" + mix, {1, 1, d}, 0.5, 0.25);
    add_matrix(att + "time_maa_w1", {d, 5 * c.mix_rank}, d, 1);
    add_matrix(att + "time_maa_w2", {5, c.mix_rank, d}, c.mix_rank, 0.3);
    add(att + "time_decay", {1, 1, d}, -2.5, 1.5);
    table.back().is_loaded_as_fp32 = c.dtype == Format::fp16;
    add_matrix(att + "time_decay_w1", {d, c.decay_rank}, d, 1);
    add_matrix(att + "time_decay_w2", {c.decay_rank, d}, c.decay_rank, 1);
    add(att + "time_faaaa", {d / c.head_size, c.head_size}, 0.4, 0.5);
    add_matrix(att + "receptance.weight", {d, d}, d, 0.8);
    add_matrix(att + "key.weight", {d, d}, d, 0.5);
    add_matrix(att + "value.weight", {d, d}, d, 0.9);
    add_matrix(att + "gate.weight", {d, d}, d, 1.5);
    add_matrix(att + "output.weight", {d, d}, d, 0.7);
    mark_rescaled(i);
    for (const char* mix : {"k", "r"}) add(ffn + "time_maa_" + mix, {1, 1, d}, 0.5, 0.25);
    add_matrix(ffn + "key.weight", {c.intermediate_size, d}, d, 1.1);
    add_matrix(ffn + "receptance.weight", {d, d}, d, 1.5);
    add_matrix(ffn + "value.weight", {d, c.intermediate_size}, c.intermediate_size, 0.7);
    mark_rescaled(i);
  }
  add_norm("rwkv.ln_out");
  add_matrix("head.weight", {c.vocabulary_size, d}, d, 2.2);
  return {table, c.dtype};
}

}  // namespace ulpgate::rwkv6
