#include <map>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "models/common/config_reader.h"
#include "models/rwkv6/rwkv6.h"

namespace ulpgate::rwkv6 {
namespace {

// The most common size of the axis that is not `hidden`, so that one bad tensor is the one blamed.
Index infer_inner_size(const Checkpoint& checkpoint, const Config& c, std::string_view name, Index fallback) {
  std::map<Index, Index> votes;
  for (Index layer = 0; layer < c.layer_count; ++layer) {
    const auto found = checkpoint.tensors.find(get_layer_tensor_name(layer, name));
    if (found == checkpoint.tensors.end() || found->second.shape.size() != 2) continue;
    const Index size = found->second.size() / c.hidden_size;
    if (size > 0 && size <= kMaxWidth) ++votes[size];
  }
  const auto by_votes = [](const auto& a, const auto& b) { return a.second < b.second; };
  return votes.empty() ? fallback : std::max_element(votes.begin(), votes.end(), by_votes)->first;
}

}  // namespace

std::string get_layer_tensor_name(Index layer, std::string_view name) {
  return format_text("rwkv.blocks.{}.{}", layer, name);
}

RunOptions with_rescale_every(RunOptions options, Index rescale_every) {
  options.overrides[kRescaleOption] = std::to_string(rescale_every);
  return options;
}

Config read_config(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems) {
  ConfigReader reader(checkpoint, problems);
  Config c{};
  const Json* classes = reader.find("architectures");
  reader.require(classes == nullptr || *classes != Json::array({"RWKV6ForCausalLM"}), "architectures",
                 "only the layout of Rwkv6ForCausalLM is supported, not that of fla", kUnsupportedRule);
  if (!reader.is_valid()) return c;

  c.layer_count = reader.read_integer("num_hidden_layers", 1, kMaxLayerCount, 24);
  c.hidden_size = reader.read_integer("hidden_size", 1, kMaxWidth, 768);
  c.head_size = reader.read_integer("head_size", 1, 1024, 64);
  c.vocabulary_size = reader.read_integer("vocab_size", 1, kMaxVocabularySize, 65536);
  if (reader.is_valid()) {
    reader.require(c.hidden_size % c.head_size == 0, "head_size", "must divide hidden_size");
    reader.require(reader.read_integer("attention_hidden_size", 1, kMaxWidth, c.hidden_size) == c.hidden_size,
                   "attention_hidden_size", "must equal hidden_size");
  }
  c.has_valid_shapes = reader.is_valid();
  const Index usual_mix_rank = c.hidden_size == 4096 ? 64 : 32;
  c.intermediate_size = infer_inner_size(checkpoint, c, "feed_forward.key.weight",
                                         std::max<Index>(32, 7 * c.hidden_size / 64 * 32));
  c.mix_rank = ceil_div(infer_inner_size(checkpoint, c, "attention.time_maa_w1", 5 * usual_mix_rank), 5);
  c.decay_rank = infer_inner_size(checkpoint, c, "attention.time_decay_w1", 2 * usual_mix_rank);

  c.epsilon = reader.read_number("layer_norm_epsilon", 1e-5);
  reader.require(c.epsilon >= 0, "layer_norm_epsilon", "must not be negative");
  const double divisor = reader.read_number("head_size_divisor", 8);
  c.group_epsilon = 1e-5 * (divisor * divisor);
  reader.require(c.group_epsilon <= get_max_finite(Format::fp32), "head_size_divisor",
                 "must leave the group norm's epsilon finite");
  c.rescale_every =
      std::max<Index>(0, reader.read_integer("rescale_every", -kNoWindow, kNoWindow, kDefaultRescaleEvery));
  c.stored_rescale_every = checkpoint.gguf ? c.rescale_every : 0;
  const Json* dtype = reader.find("dtype") != nullptr ? reader.find("dtype") : reader.find("torch_dtype");
  c.dtype = dtype != nullptr && *dtype == "bfloat16" ? Format::bf16 : Format::fp16;
  reader.require(!reader.read_flag("tie_word_embeddings", false), "tie_word_embeddings", "must be false");

  c.dtype = options.dtype.value_or(c.dtype);
  if (options.overrides.contains(kRescaleOption))
    c.rescale_every = std::max<Index>(0, std::stoll(options.overrides.at(kRescaleOption)));
  if (count_halvings(c.layer_count, c.rescale_every) > get_value_set(Format::fp32).max_exponent) {
    problems.push_back({"config-value", checkpoint.config_file, "rescale_every",
                        format_text("{} would halve more than 127 times", c.rescale_every)});
  }
  return c;
}

Config read_config(const Checkpoint& checkpoint, const RunOptions& options) {
  Problems problems;
  const Config c = read_config(checkpoint, options, problems);
  fail_on_first(problems);
  return c;
}

Json get_effective_config(const Checkpoint& checkpoint) {
  const Config c = read_config(checkpoint);
  return {{"num_hidden_layers", c.layer_count},
          {"hidden_size", c.hidden_size},
          {"vocab_size", c.vocabulary_size},
          {"head_size", c.head_size},
          {"head_size_divisor", checkpoint.config->value("head_size_divisor", Json()).is_null()
                                    ? Json(8)
                                    : checkpoint.config->at("head_size_divisor")},
          {"layer_norm_epsilon", static_cast<float>(c.epsilon)},
          {"rescale_every", c.rescale_every}};
}

Json make_published_config(Index layer_count) {
  return {{"architectures", {"Rwkv6ForCausalLM"}},
          {"model_type", "rwkv6"},
          {"torch_dtype", "float16"},
          {"num_hidden_layers", layer_count > 0 ? layer_count : 32},
          {"hidden_size", 5120},
          {"vocab_size", 65536},
          {"head_size", 64},
          {"head_size_divisor", 8},
          {"layer_norm_epsilon", 1e-5},
          {"rescale_every", 6},
          {"tie_word_embeddings", false}};
}

}  // namespace ulpgate::rwkv6
