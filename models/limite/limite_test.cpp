#include "models/limite/limite.h"

#include <nlohmann/json.hpp>

#include "conformance/synthetic.h"
#include "core/forward.h"
#include "tools/testing/testing.h"
#include "ulpgate/backends.h"

namespace ulpgate::testing {
namespace {

TEST(Limite, HasThePublishedRopeValues) {
  const Kernels kernels;
  const Matrix frequencies = evaluate_fixed(kernels, limite::make_rope_frequencies(1024, 32));
  for (const auto& [p, bits] :
       {std::pair(18, 0x3c926096U), {22, 0x3bef641cU}, {26, 0x3b43c132U}, {30, 0x3aa01286U}}) {
    EXPECT_EQ(encode(Format::fp32, frequencies.get(0, p)), bits);
  }
  const Model model = load_model(make_synthetic_checkpoint("limite", make_preset_config("limite-1b", 1), 0));
  EXPECT_EQ(
      evaluate_fixed(kernels, inline_stages(model, model.get_stage("rope.cos").formula, select_all_stages),
                     {4338, 4339})
          .get(0, 10),
      -0.1640625);
  EXPECT_EQ(evaluate_fixed(kernels, limite::make_rope_frequencies(1024, 1)).get(0, 0), 1);
}

TEST(Limite, NamesTheFieldOfEachInvalidConfig) {
  expect_rejections(Fixture("limite-a").checkpoint, {{"model_type", R"("gpt2")"},
                                                     {"hidden_size", "130"},
                                                     {"hidden_size", R"("128")"},
                                                     {"num_hidden_layers", "1025"},
                                                     {"intermediate_size", "1048577"},
                                                     {"vocab_size", "16777217"},
                                                     {"num_key_value_heads", "3"},
                                                     {"padded_vocab_size", "257"},
                                                     {"mlp_type", R"("gelu")"},
                                                     {"mlp_formula", R"("x")"},
                                                     {"sliding_window", "-1"},
                                                     {"global_layers", "[5]"},
                                                     {"global_nope", "false"},
                                                     {"rms_norm_has_weight", "true"},
                                                     {"global_window", "64"},
                                                     {"tie_word_embeddings", "false"},
                                                     {"rope_n_pairs", "17"},
                                                     {"rope_n_pairs", "0"},
                                                     {"attn_gate_channels", "129"},
                                                     {"attn_gate_scale", "1"},
                                                     {"attn_gate_applied", R"("x")"},
                                                     {"ve_dim", "33"},
                                                     {"ve_stored_heads", "3"},
                                                     {"ve_gate_channels", "129"},
                                                     {"ve_applied_before_qk_norm", "false"},
                                                     {"mudd_tap_idx", R"({"2": [0, 1, 3]})"},
                                                     {"mudd_tap_idx", R"({"2": [0, 1]})"},
                                                     {"mudd_tap_idx", R"({"3": [0, 1, 2]})"},
                                                     {"mudd_r_site", R"("x")"},
                                                     {"softcap_logits", R"({"kind": "tanh"})"},
                                                     {"softcap_logits", R"({"c": null})"},
                                                     {"final_softcap", "30"},
                                                     {"lm_head_precision_mode", R"("bf16")"},
                                                     {"lm_head_compute_dtype", R"("float32")"},
                                                     {"rope_style", R"("halves")"},
                                                     {"layer_types", R"(["full_attention"])"},
                                                     {"checkpoint_step", "null"},
                                                     {"torch_dtype", "null"},
                                                     {"attention_softmax_scale", "1e39"}});
  expect_rejections(
      Fixture("limite-relu2").checkpoint,
      {{"mlp_ratio", "3"}, {"xsa_layers", "[0]"}, {"mudd_layers", "[1]"}, {"mudd_mlp", "true"}});
}

TEST(Limite, AcceptsWhatTransformersSaves) {
  const Fixture fixture("limite-a");
  const Checkpoint saved = patch_config(
      fixture.checkpoint,
      R"({"torch_dtype": null, "dtype": "bfloat16", "attention_dropout": 0.0, "mudd_r_site": null,
    "layer_types": ["sliding_attention", "sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]})");
  EXPECT_TRUE(has_same_stages(fixture.read_trace("contract"),
                              run_to_tensors(load_model(saved), fixture.tokens, Kernels())));
}

TEST(Limite, RunsInFp16WithTheSameFp32Stages) {
  const Model model = Fixture("limite-a", {.dtype = Format::fp16}).model;
  for (const Stage& stage : Fixture("limite-a").model.stages) {
    EXPECT_EQ(model.get_stage(stage.name).format(),
              stage.format() == Format::fp32 ? Format::fp32 : Format::fp16)
        << stage.name;
  }
}

TEST(Limite, PrintsEveryRounding) {
  const Model model = make_builtin_case("limite-small").load_model();
  EXPECT_EQ(to_text(model.get_stage("logits").formula), "f(23 * f(sigmoid(f(f(head.raw + 5) / 7.5))))");
  EXPECT_EQ(to_text(model.get_stage("layers.0.attn.probs").formula),
            "b(f(softmax(layers.0.attn.scores, 9 keys)))");
}

}  // namespace
}  // namespace ulpgate::testing
