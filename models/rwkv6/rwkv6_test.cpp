#include <nlohmann/json.hpp>

#include "conformance/gate/gate.h"
#include "files/quantized/bitsandbytes.h"
#include "files/safetensors.h"
#include "models/rwkv6/rescaling.h"
#include "tools/testing/testing.h"

namespace ulpgate::testing {
namespace {

using namespace rwkv6;

TEST(Rwkv6, NamesTheFieldOfEachInvalidConfig) {
  expect_rejections(Fixture("rwkv6-a").checkpoint, {{"head_size", "48"},
                                                    {"attention_hidden_size", "64"},
                                                    {"rescale_every", "1.5"},
                                                    {"layer_norm_epsilon", "-1"},
                                                    {"tie_word_embeddings", "true"},
                                                    {"architectures", R"(["RWKV6ForCausalLM"])"}});
}

TEST(Rwkv6, RejectsHalvingPastTheFp32Range) {
  const Checkpoint deep =
      patch_config(Fixture("rwkv6-a").checkpoint, R"({"num_hidden_layers": 128, "rescale_every": 1})");
  EXPECT_THAT(get_error_message([&] { read_config(deep); }), HasSubstr("would halve more than 127 times"));
}

TEST(Rwkv6, TreatsAnIntervalThatNeverHalvesAsOff) {
  const auto logits = [](Index n) {
    const Fixture fixture("rwkv6-exports", with_rescale_every({}, n));
    return run_to_tensors(fixture.model, fixture.tokens, Kernels(), {.selected = is_logits});
  };
  EXPECT_TRUE(has_same_stages(logits(0), logits(-3)));
  EXPECT_TRUE(has_same_stages(logits(0), logits(6)));
  EXPECT_FALSE(has_same_stages(logits(0), logits(1)));
}

TEST(Rwkv6, GivesTheSourcesBitsFromEveryFormat) {
  const Fixture source("rwkv6-exports");
  for (const auto& [name, options] : {std::pair("sharded-bin", RunOptions{}),
                                      {"sharded-bin/pytorch_model-00002-of-00003.bin", {}},
                                      {"model-f16.gguf", {}},
                                      {"native.pth", with_rescale_every({.dtype = Format::fp16}, 2)}}) {
    const Model model = load_model(open_checkpoint(source.directory / "exports" / name), options);
    EXPECT_TRUE(
        has_same_stages(source.read_trace("contract"), run_to_tensors(model, source.tokens, Kernels())))
        << name;
  }
}

TEST(Ranges, ReproduceTheKnownOverflow) {
  const Json expected = read_json_file(get_fixture_path("rwkv6-overflow/expected.json"));
  const Fixture off("rwkv6-overflow", with_rescale_every({}, 0));
  const Overflow first = track_ranges(off.model, off.tokens, Kernels()).first_overflow().value_or(Overflow{});
  const Json& known = expected["rescale_off"]["first_overflow"];
  EXPECT_EQ(std::tuple(first.stage, first.token, first.channel, first.value),
            std::tuple(known["stage"].get<std::string>(), known["token"].get<Index>(),
                       known["channel"].get<Index>(), kInfinity));

  const Fixture on("rwkv6-overflow");
  const Ranges ranges = track_ranges(on.model, on.tokens, Kernels());
  EXPECT_FALSE(ranges.first_overflow());
  EXPECT_EQ(ranges.tightest().name,
            expected["rescale_on"]["largest_fp16_magnitude"]["stage"].get<std::string>());
  EXPECT_EQ(ranges.tightest().largest, expected["rescale_on"]["largest_fp16_magnitude"]["value"]);
}

TEST(Rescaling, ForecastsExactlyWhichSettingsOverflow) {
  const Fixture fixture("rwkv6-overflow");
  const RescaleForecast forecast(fixture.make_case(), Kernels());
  for (Index n = -1; n <= 34; ++n) {
    const bool overflows =
        track_ranges(load_model(fixture.checkpoint, with_rescale_every({}, n)), fixture.tokens, Kernels())
            .first_overflow()
            .has_value();
    EXPECT_EQ(forecast.predict_headroom(n) <= 0, overflows) << n;
  }
}

TEST(Rescaling, CannotPreventOverflowOfTheActivation) {
  Case test_case = Fixture("rwkv6-a").make_case();
  scale_tensor(test_case.checkpoint, "rwkv.blocks.4.feed_forward.key.weight", 6);
  EXPECT_THAT(RescaleForecast(test_case, Kernels()).get_advice(),
              HasSubstr("no value of rescale_every can cure the overflow of layers.4.ffn.act"));
}

TEST(Rescaling, IsEpsilonAloneInBf16ButNotInFp16) {
  const Fixture fixture("rwkv6-a");
  const RescaleEffects fp32_call =
      measure_rescale_effects(fixture.make_case({.dtype = Format::bf16}), Kernels());
  EXPECT_EQ(fp32_call.weights.largest + fp32_call.activations.largest, 0);
  EXPECT_NEAR(fp32_call.together.largest, 0.11, 0.005);
  const RescaleEffects narrow = measure_rescale_effects(fixture.make_case(), Kernels());
  EXPECT_GT(narrow.weights.largest, 0);
  EXPECT_NEAR(narrow.together.largest, 0.037, 0.0005);
  EXPECT_NEAR(narrow.together.equal_fraction(), 0.15, 0.005);
  const auto summary = [&](Format dtype) {
    return run_gate({.test_case = fixture.make_case({.dtype = dtype}), .filters = {"equivalence"}})
        .checks[0]
        .summary;
  };
  EXPECT_THAT(summary(Format::bf16), HasSubstr("every bit of all 134 stages"));
  EXPECT_THAT(summary(Format::fp16), HasSubstr("until layers.2.att.output underflows"));
}

class Bitsandbytes : public ::testing::Test {
 protected:
  static constexpr const char* kName = "rwkv.blocks.4.attention.output.weight";
  static Matrix decoded(const std::string& kind) {
    return open_checkpoint(get_fixture_path("rwkv6-exports/exports/" + kind)).tensors.at(kName).read();
  }
  [[nodiscard]] const Tensor& library(const std::string& prefix, const std::string& suffix = "") const {
    return expected_.at(prefix + "/" + kName + suffix);
  }
  [[nodiscard]] Matrix half(const Matrix& x) const { return kernels_.cast(Format::fp16, x); }

  Kernels kernels_;
  Tensors expected_ = read_safetensors(get_fixture_path("rwkv6-exports/exports/dequantized.safetensors"));
  Matrix source_ = Fixture("rwkv6-exports").checkpoint.tensors.at(kName).read();
};

TEST_F(Bitsandbytes, DecodesAsTheLibraryDoes) {
  EXPECT_TRUE(has_same_bits(library("int8").read(), decoded("int8")));
  EXPECT_TRUE(has_same_bits(library("nf4").read(), half(decoded("nf4"))));
  EXPECT_TRUE(has_same_bits(library("nf4-nested").read(), half(decoded("nf4-nested"))));
}

TEST_F(Bitsandbytes, EncodesAsTheLibraryDoes) {
  const std::vector<double> levels = library("nf4-rescaled-stored", ".nested_quant_map").read().values(0);
  const std::vector<float> scale_map(levels.begin(), levels.end());
  EXPECT_TRUE(has_same_bits(library("int8").read(), bitsandbytes::Int8Matrix::encode(source_).decode()));
  EXPECT_TRUE(has_same_bits(library("nf4").read(),
                            half(bitsandbytes::through_4_bits(source_, bitsandbytes::nf4_map(), {}))));
  EXPECT_TRUE(has_same_bits(library("nf4-nested").read(),
                            half(bitsandbytes::through_4_bits(source_, bitsandbytes::nf4_map(), scale_map))));
  for (std::size_t i = 1; i < levels.size(); ++i)
    EXPECT_NEAR(bitsandbytes::dynamic_map()[i], levels[i], 1e-6 * std::abs(levels[i]));

  // The official rescale: decode, divide by 2^2, and encode as FP4 with nested scales.
  const Matrix divided =
      kernels_.apply(Scalar::divide, Format::fp16, library("nf4").read(), Matrix::scalar(Format::fp32, 4));
  EXPECT_TRUE(has_same_bits(library("nf4-rescaled").read(),
                            half(bitsandbytes::through_4_bits(divided, bitsandbytes::fp4_map(), scale_map))));
}

}  // namespace
}  // namespace ulpgate::testing
