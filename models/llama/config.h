#pragma once

#include <optional>

#include "conformance/family.h"

namespace ulpgate::llama {

// Divides the frequencies by `factor`: all of them, or for llama3 those of long wavelengths.
struct RopeScaling {
  std::string type = "default";  // or "linear" or "llama3"
  double factor = 1;
  double low_frequency_factor = 0;
  double high_frequency_factor = 0;
  double original_context_length = 0;
  std::vector<double> divisors = {};  // further ones, for each pair of channels, as GGUF stores llama3's
};

// In the rope_scaling of a config that is derived from a GGUF file.
inline constexpr const char* kRopeDivisorsField = "rope_freqs";

// A config with Transformers' defaults for its model_type filled in.
struct Config {
  std::string model_type;
  Format dtype = Format::bf16;
  Index layer_count = 0;
  Index hidden_size = 0;
  Index intermediate_size = 0;
  Index vocabulary_size = 0;
  Index head_count = 0;
  Index kv_head_count = 0;
  Index head_size = 0;
  bool is_tied = false;
  bool has_qkv_bias = false;
  bool has_output_bias = false;
  bool has_mlp_bias = false;
  bool has_valid_shapes = false;  // the fields above determine the tensors, whatever other problems there are

  double epsilon = 0;
  std::string activation;
  double attention_scale = 0;
  std::vector<Index> windows;  // by layer: a query attends to this many earlier keys, and to its own
  double rope_base = 0;
  RopeScaling rope_scaling;
  std::optional<double> attention_softcap;
  std::optional<double> logit_softcap;
  bool has_gain_offset = false;  // each gain is stored less 1

  [[nodiscard]] bool has_qk_norm() const { return model_type == "qwen3"; }
  // Gemma scales its embedding, and also normalizes the output of each branch.
  [[nodiscard]] bool is_gemma() const { return model_type == "gemma2"; }
};

// Adds a problem for each broken rule, and for each option that changes the numbers and is not implemented.
Config read_config(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems);
// Fails on the first.
Config read_config(const Checkpoint& checkpoint, const RunOptions& options = {});

Json get_effective_config(const Checkpoint& checkpoint);

}  // namespace ulpgate::llama
