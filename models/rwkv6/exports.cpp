#include <nlohmann/json.hpp>

#include "core/text.h"
#include "files/gguf.h"
#include "files/quantized/quantization.h"
#include "files/strided.h"
#include "models/rwkv6/rwkv6.h"

// The two layouts of RWKV-6 that are not Hugging Face's.
namespace ulpgate::rwkv6 {
namespace {

using Renaming = std::vector<std::pair<std::string_view, std::string_view>>;

// Replaces the first prefix that fits. Empty if none does.
std::string replace_prefix(std::string_view name, const Renaming& prefixes) {
  for (const auto& [exported_name, standard_name] : prefixes) {
    if (name.starts_with(exported_name))
      return std::string(standard_name).append(name.substr(exported_name.size()));
  }
  return {};
}

// Splits "STACK.12.rest". The layer is -1 if the name is not of that form.
std::pair<Index, std::string_view> split_layer(std::string_view name, std::string_view stack) {
  const std::optional<LayerName> layer = split_layer_name(name);
  return layer && layer->stack == stack ? std::pair(layer->index, layer->rest) : std::pair(Index{-1}, name);
}

std::string map_native_name(const std::string& name) {
  const auto [layer, rest] = split_layer(name, "blocks");
  if (layer >= 0)
    return get_layer_tensor_name(
        layer, replace_prefix(
                   rest, {{"att.", "attention."}, {"ffn.", "feed_forward."}, {"ln0.", "pre_ln."}, {"", ""}}));
  return replace_prefix(name, {{"emb.", "rwkv.embeddings."}, {"ln_out.", "rwkv.ln_out."}, {"", ""}});
}

std::string map_gguf_name(const std::string& name) {
  const auto [layer, rest] = split_layer(name, "blk");
  if (layer < 0) {
    return replace_prefix(name, {{"token_embd.", "rwkv.embeddings."},
                                 {"token_embd_norm.", "rwkv.blocks.0.pre_ln."},
                                 {"output_norm.", "rwkv.ln_out."},
                                 {"output.", "head."},
                                 {"", ""}});
  }
  std::string standard_name = replace_prefix(rest, {{"attn_norm.", "ln1."},
                                                    {"attn_norm_2.", "ln2."},
                                                    {"time_mix_ln.", "attention.ln_x."},
                                                    {"time_mix_lerp_", "attention.time_maa_"},
                                                    {"time_mix_w", "attention.time_maa_w"},
                                                    {"time_mix_decay", "attention.time_decay"},
                                                    {"time_mix_first", "attention.time_faaaa"},
                                                    {"time_mix_", "attention."},
                                                    {"channel_mix_lerp_", "feed_forward.time_maa_"},
                                                    {"channel_mix_", "feed_forward."}});
  if (standard_name.find(".time_") != std::string::npos && standard_name.ends_with(".weight"))
    standard_name.resize(standard_name.size() - 7);
  return standard_name.empty() ? name : get_layer_tensor_name(layer, standard_name);
}

// Zero if the tensor is missing, or has fewer axes.
Index get_extent(const Checkpoint& checkpoint, const std::string& name, std::size_t axis) {
  const auto found = checkpoint.tensors.find(name);
  return found == checkpoint.tensors.end() || axis >= found->second.shape.size() ? 0
                                                                                 : found->second.shape[axis];
}

void convert_native(Checkpoint& checkpoint) {
  Index layer_count = 0;
  for (const auto& [name, tensor] : checkpoint.tensors)
    layer_count = std::max(layer_count, std::min(split_layer(name, "blocks").first, kNoWindow) + 1);
  rename_tensors(checkpoint, map_native_name);
  const std::string bonus = get_layer_tensor_name(0, "attention.time_faaaa");
  const Index vocabulary_size = get_extent(checkpoint, "rwkv.embeddings.weight", 0);
  Json config = {
      {"model_type", "rwkv6"},
      {"num_hidden_layers", layer_count},
      {"hidden_size", get_extent(checkpoint, get_layer_tensor_name(0, "attention.time_maa_x"), 2)},
      {"head_size", get_extent(checkpoint, bonus, 1)},
      {"vocab_size", vocabulary_size > 0 ? vocabulary_size : get_extent(checkpoint, "head.weight", 0)}};
  // A config that merely lies beside the file may be another export's. One that is named as the model
  // applies.
  if (checkpoint.config_file == checkpoint.path) config.merge_patch(*checkpoint.config);
  checkpoint.config = std::make_shared<Json>(std::move(config));
  checkpoint.config_file = checkpoint.path;
  checkpoint.config_is_derived = true;
}

// A transposed matrix has its blocks along the other axis, so its error is bounded only over the whole.
Tensor transpose_quantization(Tensor transposed, const Tensor& stored) {
  if (!stored.quantization) return transposed;
  Quantization quantization = *stored.quantization;
  quantization.row_length = std::max<Index>(1, stored.size());
  quantization.objective = Quantization::Objective::calibrated;
  transposed.quantization = std::make_shared<Quantization>(std::move(quantization));
  return transposed;
}

// GGUF transposes the low-rank matrices, flattens the vectors, and stacks five of them.
void reshape_gguf(Checkpoint& checkpoint) {
  constexpr std::string_view kFused = "fused";
  const auto get_mix_name = [&](const std::string& name, Index j) {
    return name.substr(0, name.size() - kFused.size()) + "wkvrg"[j];
  };
  Tensors unstacked;
  for (auto& [name, tensor] : checkpoint.tensors) {
    // ggml gives every tensor four axes.
    while (tensor.shape.size() > 2 && tensor.shape[0] == 1) tensor.shape.erase(tensor.shape.begin());
    if (!name.contains(".time_") || name.ends_with("time_faaaa") || !tensor.format()) continue;
    if (name.ends_with(kFused)) {
      const Index width = tensor.size() / 5;
      if (const Shape expected{5, 1, 1, width}; tensor.shape != expected) {
        checkpoint.loader_problems.push_back({"tensor-shape", tensor.file, tensor.name,
                                              format_text("has shape {}, but llama.cpp needs {}",
                                                          describe(tensor.shape), describe(expected))});
      }
      for (Index j = 0; j < 5; ++j)
        unstacked[get_mix_name(name, j)] =
            make_strided_view(tensor, tensor.name, tensor.dtype, {1, 1, width}, {0, 0, 1}, j * width);
    } else if ((name.ends_with("w1") || name.ends_with("w2")) && tensor.shape.size() >= 2) {
      Shape shape = tensor.shape;
      Shape strides = get_row_major_strides(shape);
      std::iter_swap(shape.end() - 1, shape.end() - 2);
      std::iter_swap(strides.end() - 1, strides.end() - 2);
      tensor = transpose_quantization(make_strided_view(tensor, tensor.name, tensor.dtype, shape, strides, 0),
                                      tensor);
    } else if (!tensor.shape.empty() && tensor.shape.back() == tensor.size()) {
      tensor.shape = {1, 1, tensor.size()};
    }
  }
  std::erase_if(checkpoint.tensors, [&](const auto& entry) { return entry.first.ends_with(kFused); });
  checkpoint.tensors.merge(unstacked);
  for (const std::string& name : auto(checkpoint.lost)) {
    for (Index j = 0; j < 5 && name.ends_with(kFused); ++j) checkpoint.lost.insert(get_mix_name(name, j));
  }
}

void convert_gguf(Checkpoint& checkpoint) {
  rename_tensors(checkpoint, map_gguf_name);
  reshape_gguf(checkpoint);
  const GgufHeader& header = *checkpoint.gguf;
  // llama.cpp fixes the group norm's epsilon at that of a divisor of 8.
  Json config = {{"model_type", "rwkv6"},
                 {"vocab_size", header.count_vocabulary_rows()},
                 {"head_size_divisor", 8},
                 {"head_size", header.get_parameter("wkv.head_size")},
                 {"rescale_every", header.get_parameter("rescale_every_n_layers")}};
  if (config["rescale_every"].is_null()) config["rescale_every"] = 0;
  config.update(translate_gguf_parameters(header));
  checkpoint.config = std::make_shared<Json>(std::move(config));
}

}  // namespace

void convert_export(Checkpoint& checkpoint, Problems& problems) {
  if (checkpoint.other_keys.contains("_strategy")) {
    problems.push_back({"converted-by-chatrwkv", checkpoint.path, "_strategy",
                        "marks weights that ChatRWKV has divided, transposed and folded"});
  }
  if (checkpoint.gguf && checkpoint.gguf->get_architecture() == "rwkv6") return convert_gguf(checkpoint);
  if (checkpoint.tensors.contains("blocks.0.att.time_maa_x") ||
      checkpoint.tensors.contains("blocks.0.att.time_maa_w1"))
    convert_native(checkpoint);
}

}  // namespace ulpgate::rwkv6
