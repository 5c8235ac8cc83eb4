#include "models/llama/llama.h"

#include <nlohmann/json.hpp>

#include "conformance/synthetic.h"
#include "core/forward.h"
#include "models/llama/config.h"
#include "tools/testing/testing.h"
#include "ulpgate/backends.h"

namespace ulpgate::testing {
namespace {

using ::testing::ElementsAre;

llama::Config read_patched(const std::string& case_name, const std::string& patch) {
  return llama::read_config(patch_config(make_builtin_case(case_name).checkpoint, patch));
}

TEST(Llama, HasThePublishedParameterCounts) {
  for (const auto& [preset, expected] : {std::pair<const char*, Index>("smollm2-135m", 134'515'008),
                                         {"llama-3.2-1b", 1'235'814'400},
                                         {"mistral-7b", 7'241'732'096},
                                         {"qwen2.5-0.5b", 494'032'768},
                                         {"qwen3-0.6b", 596'049'920},
                                         {"gemma-2-2b", 2'614'341'888}}) {
    Index count = 0;
    for (const auto& [name, tensor] :
         make_synthetic_checkpoint(preset, make_preset_config(preset), 0).tensors)
      count += tensor.size();
    EXPECT_EQ(count, expected) << preset;
  }
}

TEST(Llama, RejectsUnimplementedOptionsByName) {
  expect_rejections(make_builtin_case("llama-small").checkpoint,
                    {{"rope_scaling", R"({"rope_type": "yarn"})"},
                     {"rope_scaling", R"({"rope_type": null, "type": "dynamic"})"},
                     {"rope_scaling", R"({"rope_type": "longrope"})"},
                     {"rope_scaling", R"({"partial_rotary_factor": 0.5})"},
                     {"rope_scaling", R"({"full_attention": {"rope_theta": 10}})"},
                     {"partial_rotary_factor", "0.5"},
                     {"rope_interleaved", "true"},
                     {"hidden_act", R"("relu2")"},
                     {"is_causal", "false"},
                     {"attention_chunk_size", "8"},
                     {"per_layer_config", R"({"1": {"intermediate_size": 8}})"},
                     {"auto_map", R"({"AutoModelForCausalLM": "modeling_other.Other"})"},
                     {"architectures", R"(["LlamaForSequenceClassification"])"},
                     {"quantization_config", R"({"quant_method": "hqq"})"},
                     {"layer_types", R"(["full_attention", "linear_attention"])"}});
  expect_rejections(make_builtin_case("gemma2-small").checkpoint,
                    {{"use_bidirectional_attention", "true"}, {"hidden_activation", R"("gelu_new")"}});
}

TEST(Llama, KeepsAChoiceThatIsTooLongForASmallString) {
  EXPECT_EQ(read_patched("gemma2-small", "{}").activation, "gelu_pytorch_tanh");
}

TEST(Llama, NamesTheFieldOfEachInvalidConfig) {
  expect_rejections(make_builtin_case("llama-small").checkpoint,
                    {{"num_key_value_heads", "3"},
                     {"head_dim", "15"},
                     {"hidden_size", R"("64")"},
                     {"rms_norm_eps", "-1"},
                     {"rope_theta", "0"},
                     {"rope_scaling", "8"},
                     {"rope_scaling", R"({"factor": null})"},
                     {"rope_scaling", R"({"high_freq_factor": 0.5})"},
                     {"tie_word_embeddings", "1"}});
  expect_rejections(
      make_builtin_case("gemma2-small").checkpoint,
      {{"sliding_window", "0"}, {"attn_logit_softcapping", "0"}, {"layer_types", R"(["full_attention"])"}});
  expect_rejections(make_builtin_case("qwen3-small").checkpoint,
                    {{"layer_types", R"(["sliding_attention"])"}});
}

TEST(Llama, ReadsWindowsAsTransformersDoes) {
  EXPECT_THAT(read_patched("llama-small", R"({"sliding_window": 4})").windows,
              ElementsAre(kNoWindow, kNoWindow));
  EXPECT_THAT(read_patched("mistral-small", R"({"sliding_window": null})").windows, ElementsAre(4095));
  EXPECT_THAT(read_patched("qwen2-small", "{}").windows, ElementsAre(kNoWindow, 4));
  EXPECT_THAT(read_patched("qwen2-small", R"({"use_sliding_window": false})").windows,
              ElementsAre(kNoWindow, kNoWindow));
  EXPECT_THAT(read_patched("gemma2-small", "{}").windows, ElementsAre(6, kNoWindow));
  EXPECT_THAT(
      read_patched("gemma2-small", R"({"layer_types": ["full_attention", "sliding_attention"]})").windows,
      ElementsAre(kNoWindow, 6));
}

TEST(Llama, RunsATiedModelFromEitherTensor) {
  const Case test_case = make_builtin_case("llama-small");
  Checkpoint renamed = test_case.checkpoint;
  renamed.tensors[llama::kHead] = renamed.tensors.extract(llama::kEmbedding).mapped();
  Problems problems;
  llama::get_family().convert_export(renamed, problems);
  EXPECT_TRUE(has_same_stages(run_to_tensors(test_case.load_model(), test_case.tokens, Kernels()),
                              run_to_tensors(load_model(renamed), test_case.tokens, Kernels())));
}

}  // namespace
}  // namespace ulpgate::testing
