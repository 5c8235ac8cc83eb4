#include "models/limite/config.h"

#include <nlohmann/json.hpp>

#include "core/text.h"
#include "models/common/config_reader.h"

namespace ulpgate::limite {
namespace {

constexpr const char* kSwigluFormula =
    "(silu(gate_proj(h)) * up_proj(h)) @ down_proj, no clamp on either factor";
constexpr const char* kRelu2Formula = "relu(fc(h)) ** 2 @ down_proj";
constexpr const char* kGatePlacement = "per_head_before_o_proj";

// Fields that state a convention, and have one valid text each.
constexpr auto kConventions = std::to_array<std::pair<const char*, const char*>>(
    {{"pos_mode", "rope"},
     {"qk_norm", "rms_pre_rope"},
     {"rms_norm_eps_mode", "torch_finfo_default"},
     {"rope_style", "interleaved_pairs_odd_lane_sign_flip"},
     {"rope_cos_sin_dtype", "bfloat16"},
     {"mudd_accumulation", "ordered_left_to_right"},
     {"ve_head_slice", "first_num_key_value_heads"},
     {"sliding_window_convention",
      "k >= q - sliding_window, inclusive of the query token (span = sliding_window + 1 keys)"}});

constexpr auto kFixedFlags =
    std::to_array<std::pair<const char*, bool>>({{"global_nope", true},
                                                 {"rms_norm_has_weight", false},
                                                 {"tie_word_embeddings", true},
                                                 {"ve_applied_before_qk_norm", true}});

std::set<Index> read_layer_set(ConfigReader& reader, std::string_view field, Index layer_count) {
  const std::vector<Index> list = reader.read_integers(field, 0, layer_count - 1);
  return {list.begin(), list.end()};
}

void check_fixed_fields(ConfigReader& reader) {
  for (const auto& [field, text] : kConventions) reader.read_choice(field, {text});
  for (const auto& [field, value] : kFixedFlags) {
    reader.require(reader.read_flag(field) == value, field, value ? "must be true" : "must be false");
  }
  for (const char* unused :
       {"architectures", "global_every", "rope_frac", "mudd_at", "mudd_hist_convention", "bos_token_id",
        "eos_token_id", "pad_token_id", "source_format", "checkpoint_step", "checkpoint_world_size"}) {
    reader.require_field(unused);
  }
  if (reader.find("dtype") == nullptr) reader.require_field("torch_dtype");
  reader.require(reader.read_number("global_window") == -1, "global_window", "must be -1");
}

void read_sizes(ConfigReader& reader, Config& c) {
  c.layer_count = reader.read_integer("num_hidden_layers", 1, kMaxLayerCount);
  c.hidden_size = reader.read_integer("hidden_size", 1, kMaxWidth);
  c.head_count = reader.read_integer("num_attention_heads", 1, kMaxWidth);
  c.kv_head_count = reader.read_integer("num_key_value_heads", 1, kMaxWidth);
  c.head_size = reader.read_integer("head_dim", 2, kMaxWidth);
  c.intermediate_size = reader.read_integer("intermediate_size", 1, kMaxWidth);
  c.vocabulary_size = reader.read_integer("vocab_size", 1, kMaxVocabularySize);
  const Index padded = reader.read_integer("padded_vocab_size", 1, kMaxVocabularySize);
  c.tokenizer_vocabulary_size =
      std::min(c.vocabulary_size, reader.read_integer("tokenizer_vocab_size", 0, kNoWindow));
  c.max_position_count = reader.read_integer("max_position_embeddings", 1, kNoWindow);
  c.rope_pair_count = reader.read_integer("rope_n_pairs", 1, kMaxWidth);
  c.gate_channel_count = reader.read_integer("attn_gate_channels", 0, kMaxWidth);
  c.ve_size = reader.read_integer("ve_dim", 1, kMaxWidth);
  c.ve_stored_head_count = reader.read_integer("ve_stored_heads", 1, kMaxWidth);
  c.ve_gate_channel_count = reader.read_integer("ve_gate_channels", 0, kMaxWidth);
  if (!reader.is_valid()) return;
  reader.require(c.hidden_size == c.head_count * c.head_size, "hidden_size",
                 "must be num_attention_heads times head_dim");
  reader.require(c.head_count % c.kv_head_count == 0, "num_key_value_heads",
                 "must divide num_attention_heads");
  reader.require(c.head_size % 2 == 0, "head_dim", "must be even");
  reader.require(padded == c.vocabulary_size, "padded_vocab_size", "must equal vocab_size");
  reader.require(2 * c.rope_pair_count <= c.head_size, "rope_n_pairs", "must be at most half of head_dim");
  reader.require(c.gate_channel_count <= c.hidden_size, "attn_gate_channels", "must be at most hidden_size");
  reader.require(c.ve_size <= c.head_size, "ve_dim", "must be at most head_dim");
  reader.require(c.ve_stored_head_count == c.head_count || c.ve_stored_head_count == c.kv_head_count,
                 "ve_stored_heads", "must equal num_attention_heads or num_key_value_heads");
  reader.require(c.ve_gate_channel_count <= c.hidden_size, "ve_gate_channels", "must be at most hidden_size");
}

void read_attention(ConfigReader& reader, Config& c, Index layer_count) {
  c.attention_scale = reader.read_number("attention_softmax_scale");
  c.window = reader.read_integer("sliding_window", 0, kNoWindow - 1);
  c.global_layers = read_layer_set(reader, "global_layers", layer_count);
  if (const Json* types = reader.find("layer_types")) {
    Json expected = Json::array();
    for (Index i = 0; i < c.layer_count; ++i)
      expected.push_back(c.global_layers.contains(i) ? "full_attention" : "sliding_attention");
    reader.require(*types == expected, "layer_types", "must agree with global_layers");
  }
  c.rope_base = reader.read_number("rope_base_local");
  reader.require(c.rope_base >= get_min_normal(Format::fp32), "rope_base_local", "must be positive");
  const bool bases_agree = reader.read_number("rope_base_global") == c.rope_base;
  reader.require(!reader.read_flag("rope_per_layer") || bases_agree, "rope_per_layer",
                 "needs rope_base_global to equal rope_base_local");

  const double gate_scale = reader.read_number("attn_gate_scale");
  reader.require_field("attn_gate_applied");
  if (c.gate_channel_count > 0) {
    reader.require(gate_scale == 2, "attn_gate_scale", "must be 2.0");
    reader.read_choice("attn_gate_applied", {kGatePlacement});
  }
  c.ve_layers = read_layer_set(reader, "ve_layers", layer_count);
  c.ve_gate_scale = reader.read_number("ve_gate_scale");
  reader.require(c.ve_layers.empty() || c.ve_gate_channel_count > 0, "ve_gate_channels",
                 "must be positive if there are ve_layers");
  c.xsa_layers = read_layer_set(reader, "xsa_layers", layer_count);
  reader.require(reader.read_flag("xsa") || reader.find("xsa") == nullptr || c.xsa_layers.empty(),
                 "xsa_layers", "must be empty when xsa is false");
  c.xsa_epsilon = reader.read_number("xsa_normalize_eps");
}

void read_mudd(ConfigReader& reader, Config& c, Index layer_count) {
  c.has_mudd = reader.read_flag("mudd") ||
               reader.find("mudd") == nullptr;  // if it is missing, that is the one problem
  c.has_mudd_mlp = reader.read_flag("mudd_mlp");
  c.mudd_tap_count = reader.read_integer("mudd_taps", c.has_mudd ? 1 : 0, kMaxLayerCount);
  c.mudd_hidden_size = reader.read_integer("mudd_inter", c.has_mudd ? 1 : 0, kMaxWidth);
  const std::set<Index> mudd_layers = read_layer_set(reader, "mudd_layers", layer_count);
  reader.require(c.has_mudd || mudd_layers.empty(), "mudd_layers", "must be empty when mudd is false");
  reader.require(c.has_mudd || !c.has_mudd_mlp, "mudd_mlp", "needs mudd");
  if (c.has_mudd_mlp && reader.find("mudd_r_site") != nullptr) reader.read_choice("mudd_r_site", {"resid"});
  const Json* taps = reader.require_field("mudd_tap_idx");
  reader.require(taps != nullptr && taps->is_object() && taps->size() == mudd_layers.size(), "mudd_tap_idx",
                 "must have one entry for each of mudd_layers");
  for (const Index layer : mudd_layers) {
    const std::string field = format_text("mudd_tap_idx.{}", layer);
    c.taps[layer] = reader.read_integers(field, 0, layer);
    reader.require(std::ssize(c.taps[layer]) == c.mudd_tap_count, field, "must hold mudd_taps taps");
  }
}

void read_head(ConfigReader& reader, Config& c) {
  if (reader.require_field("softcap_logits") != nullptr) {
    reader.read_choice("softcap_logits.kind", {"sigmoid"}, "softcap-kind");
    c.softcap = {reader.read_number("softcap_logits.a"), reader.read_number("softcap_logits.b"),
                 reader.read_number("softcap_logits.c")};
  }
  reader.require(reader.read_number("final_softcap") == 0, "final_softcap",
                 "must be 0: softcap_logits is the only softcap", "final-softcap");
  c.is_oracle_exact = reader.read_choice("lm_head_precision_mode", {kOracleExact, kFp32Accumulate},
                                         "head-mode") == kOracleExact;
  reader.require(reader.find("lm_head_compute_dtype") == nullptr, "lm_head_compute_dtype",
                 "is superseded: remove it, and set lm_head_precision_mode", "head-compute-dtype");
}

}  // namespace

Config read_config(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems) {
  ConfigReader reader(checkpoint, problems);
  Config c{};
  read_sizes(reader, c);
  const bool has_valid_sizes = reader.is_valid();
  c.is_swiglu = reader.read_choice("mlp_type", {"swiglu", "relu2"}) == "swiglu";
  reader.read_choice("mlp_formula", {c.is_swiglu ? kSwigluFormula : kRelu2Formula});
  const double implied_width = reader.read_number("mlp_ratio") * static_cast<double>(c.hidden_size);
  reader.require(c.is_swiglu || !has_valid_sizes || implied_width == static_cast<double>(c.intermediate_size),
                 "mlp_ratio", "times hidden_size must be intermediate_size");
  const Index layer_count = has_valid_sizes ? c.layer_count : kMaxLayerCount;
  read_attention(reader, c, layer_count);
  read_mudd(reader, c, layer_count);
  read_head(reader, c);
  check_fixed_fields(reader);
  if (options.overrides.contains(kHeadModeOption))
    c.is_oracle_exact = options.overrides.at(kHeadModeOption) == kOracleExact;
  const auto shapes_tensors = [](const Problem& problem) {
    return std::set<std::string>{"mlp_type", "mudd", "mudd_mlp", "mudd_taps", "mudd_inter"}.contains(
        problem.subject);
  };
  c.has_valid_shapes = has_valid_sizes && std::none_of(problems.begin(), problems.end(), shapes_tensors);
  return c;
}

Config read_config(const Checkpoint& checkpoint, const RunOptions& options) {
  Problems problems;
  Config config = read_config(checkpoint, options, problems);
  fail_on_first(problems);
  return config;
}

Json get_effective_config(const Checkpoint& checkpoint) {
  const Config c = read_config(checkpoint);
  Json fields = {{"global_layers", c.global_layers},
                 {"ve_layers", c.ve_layers},
                 {"xsa_layers", c.xsa_layers},
                 {"softcap_logits", {{"a", c.softcap.a}, {"b", c.softcap.b}, {"c", c.softcap.c}}}};
  for (const char* field : {"num_hidden_layers",
                            "hidden_size",
                            "num_attention_heads",
                            "num_key_value_heads",
                            "head_dim",
                            "intermediate_size",
                            "vocab_size",
                            "mlp_type",
                            "attention_softmax_scale",
                            "sliding_window",
                            "rope_n_pairs",
                            "rope_base_local",
                            "attn_gate_channels",
                            "ve_gate_scale",
                            "ve_dim",
                            "ve_gate_channels",
                            "xsa_normalize_eps",
                            "mudd_mlp",
                            "mudd_tap_idx",
                            "lm_head_precision_mode"}) {
    fields[field] = checkpoint.config->at(field);
  }
  return fields;
}

Json make_published_config(Index layer_count) {
  if (layer_count <= 0) layer_count = 48;
  const auto every = [&](Index first, Index step) {
    Json list = Json::array();
    for (Index i = first; i < layer_count; i += step) list.push_back(i);
    return list;
  };
  // The middle layer and the last one, whatever the depth.
  const Index middle = layer_count / 2;
  const Index last = layer_count - 1;
  Json taps;
  taps[std::to_string(middle)] = {0, middle / 2, middle};
  taps[std::to_string(last)] = {0, last / 2, last};
  const std::set<Index> mudd_layers = {middle, last};

  Json config = Json::parse(R"({
    "architectures": ["LimiteForCausalLM"], "model_type": "limite", "torch_dtype": "bfloat16",
    "hidden_size": 1280, "num_attention_heads": 10, "num_key_value_heads": 2, "head_dim": 128,
    "intermediate_size": 3328, "mlp_type": "swiglu", "mlp_ratio": 4,
    "vocab_size": 151680, "padded_vocab_size": 151680, "tokenizer_vocab_size": 151667,
    "bos_token_id": 151643, "eos_token_id": 151643, "pad_token_id": 151643,
    "attention_softmax_scale": 0.1, "sliding_window": 1024, "global_every": 4, "global_window": -1,
    "max_position_embeddings": 131072, "rope_n_pairs": 32, "rope_frac": 0.5, "rope_per_layer": false,
    "rope_base_local": 1024.0, "rope_base_global": 1024.0,
    "attn_gate_channels": 128, "attn_gate_scale": 2.0,
    "ve_dim": 128, "ve_stored_heads": 2, "ve_gate_channels": 12, "ve_gate_scale": 2.0,
    "xsa": true, "xsa_normalize_eps": 0.0001,
    "mudd": true, "mudd_mlp": true, "mudd_r_site": "resid", "mudd_taps": 3, "mudd_inter": 32,
    "mudd_hist_convention": "hist[0] = rms_norm(embedding); hist[j] = output of layer j-1",
    "softcap_logits": {"kind": "sigmoid", "a": 23.0, "b": 5.0, "c": 7.5}, "final_softcap": 0.0,
    "lm_head_precision_mode": "oracle_exact",
    "source_format": "ulpgate-synth", "checkpoint_step": -1, "checkpoint_world_size": 1})");
  for (const auto& [field, text] : kConventions) config[field] = text;
  for (const auto& [field, value] : kFixedFlags) config[field] = value;
  config.update({{"num_hidden_layers", layer_count},
                 {"mlp_formula", kSwigluFormula},
                 {"attn_gate_applied", kGatePlacement},
                 {"global_layers", every(3, 4)},
                 {"ve_layers", every(1, 3)},
                 {"xsa_layers", every(0, 1)},
                 {"mudd_layers", mudd_layers},
                 {"mudd_at", mudd_layers},
                 {"mudd_tap_idx", taps}});
  return config;
}

}  // namespace ulpgate::limite
