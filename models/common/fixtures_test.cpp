#include <nlohmann/json.hpp>
#include <numeric>

#include "conformance/synthetic.h"
#include "core/formulas.h"
#include "core/parallel.h"
#include "core/text.h"
#include "files/safetensors.h"
#include "files/trace.h"
#include "models/rwkv6/rwkv6.h"
#include "tools/testing/testing.h"
#include "ulpgate/backends.h"

namespace ulpgate::testing {
namespace {

struct Contract {
  std::string fixture;
  std::string trace = "contract";
  RunOptions options = {};
};

void PrintTo(const Contract& contract, std::ostream* out) {
  *out << contract.fixture << "/" << contract.trace;
}

class ContractTrace : public ::testing::TestWithParam<Contract> {
 protected:
  [[nodiscard]] ::testing::AssertionResult is_reproduced(const Operators& operators,
                                                         const ForwardOptions& options = {}) const {
    write_trace(directory_ / "trace.safetensors", fixture_.model, fixture_.tokens, operators, options);
    return has_same_stages(expected_, read_safetensors(directory_ / "trace.safetensors"));
  }

  TemporaryDirectory directory_;
  Fixture fixture_{GetParam().fixture, GetParam().options};
  Tensors expected_ = fixture_.read_trace(GetParam().trace);
};

TEST_P(ContractTrace, MatchesTheReference) { EXPECT_TRUE(is_reproduced(Reference())); }

TEST_P(ContractTrace, MatchesEveryPathThreadCountAndChunk) {
  for (const Path path : list_available_paths()) {
    const Kernels kernels(path);
    for (const int threads : {1, 2, 7}) {
      set_thread_count(threads);
      for (const Index chunk : {1, 3, 0}) {
        EXPECT_TRUE(is_reproduced(kernels, {.chunk = chunk}))
            << get_name(path) << ", " << threads << " threads, chunk " << chunk;
      }
    }
  }
  set_thread_count(0);
}

TEST_P(ContractTrace, HasTheSameLogitsWhenOnlyTheyAreSelected) {
  for (const Index chunk : {1, 3, 0}) {
    const Tensors logits =
        run_to_tensors(fixture_.model, fixture_.tokens, Kernels(), {.selected = is_logits, .chunk = chunk});
    EXPECT_EQ(logits.size(), 1U);
    EXPECT_TRUE(has_same_stages(logits, expected_));
  }
}

INSTANTIATE_TEST_SUITE_P(
    Fixtures, ContractTrace,
    ::testing::Values(Contract{"limite-a"}, Contract{"limite-b"}, Contract{"limite-relu2"},
                      Contract{"rwkv6-a"}, Contract{"rwkv6-a", "contract-bf16", {.dtype = Format::bf16}},
                      Contract{"rwkv6-exports"}, Contract{"rwkv6-overflow"},
                      Contract{"rwkv6-overflow", "contract-rescale-off", rwkv6::with_rescale_every({}, 0)}));

void expect_operator_edges(const Operators& operators) {
  const Tensors edges = read_safetensors(get_fixture_path("operator-edges.safetensors"));
  for (const Format format : {Format::bf16, Format::fp16}) {
    const auto edge = [&](std::string_view name) {
      return edges.at(format_text("{}.{}", get_name(format), name)).read();
    };
    const Matrix all(format, 1, 65536);
    std::iota(all.at<std::uint16_t>(0), all.at<std::uint16_t>(1), 0);
    for (const Scalar op : {Scalar::gelu, Scalar::sigmoid, Scalar::silu, Scalar::tanh}) {
      EXPECT_TRUE(has_same_bits(edge(get_name(op)), operators.apply(op, format, all))) << get_name(op);
    }
    if (format == Format::bf16) {
      EXPECT_TRUE(has_same_bits(edge("softcap"),
                                evaluate_fixed(operators, softcap(literal("raw", all), {23, 5, 7.5}))));
    }
    const Matrix products = operators.linear(format, edge("dot.a"), edge("dot.b"));
    const Matrix diagonal =
        Matrix::generate(format, 1, products.cols(), [&](Index, Index i) { return products.get(i, i); });
    EXPECT_TRUE(has_same_bits(edge("dot.result"), diagonal));
  }
}

TEST(OperatorEdges, MatchTheReference) { expect_operator_edges(Reference()); }

TEST(OperatorEdges, MatchEveryPath) {
  for (const Path path : list_available_paths()) {
    SCOPED_TRACE(get_name(path));
    expect_operator_edges(Kernels(path));
  }
}

Index count_bytes(const Checkpoint& checkpoint) {
  Index bytes = 0;
  for (const auto& [name, tensor] : checkpoint.tensors) bytes += tensor.bytes();
  return bytes;
}

TEST(Synth, HasThePublishedSizes) {
  const Checkpoint limite = make_synthetic_checkpoint("limite", make_preset_config("limite-1b"), 0);
  EXPECT_EQ(limite.tensors.size(), 743U);
  EXPECT_EQ(count_bytes(limite), 2'070'734'464);
  EXPECT_EQ(limite.config->at("mudd_tap_idx"), Json::parse(R"({"24": [0, 12, 24], "47": [0, 23, 47]})"));
  const Checkpoint mobius = make_synthetic_checkpoint("mobius", make_preset_config("mobius-12b"), 0);
  EXPECT_EQ(mobius.tensors.size(), 902U);
  EXPECT_EQ(count_bytes(mobius), 23'304'642'560);
}

TEST(Synth, IsIndependentOfTheRangeRead) {
  const Tensor tensor = make_synthetic_checkpoint("limite", make_preset_config("limite-1b", 1), 5)
                            .tensors.at("model.layers.0.mlp.up_proj.weight");
  EXPECT_TRUE(has_same_bits(tensor.read().slice_rows({1000, 1003}), tensor.read_rows({1000, 1003}, 1280)));
  const Tensor reseeded =
      make_synthetic_checkpoint("limite", make_preset_config("limite-1b", 1), 6).tensors.at(tensor.name);
  EXPECT_FALSE(has_same_bits(tensor.read_rows({0, 1}, 1280), reseeded.read_rows({0, 1}, 1280)));
}

}  // namespace
}  // namespace ulpgate::testing
