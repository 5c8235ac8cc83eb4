// The gate, on real families.

#include "conformance/gate/gate.h"

#include <nlohmann/json.hpp>
#include <set>

#include "conformance/faults/faulty_backend.h"
#include "conformance/gate/checks.h"
#include "core/text.h"
#include "reports/gate_report.h"
#include "tools/testing/testing.h"

namespace ulpgate::testing {
namespace {

TEST(Gate, PassesOnEachFixture) {
  for (const char* name :
       {"limite-a", "limite-b", "limite-relu2", "rwkv6-a", "rwkv6-exports", "rwkv6-overflow"}) {
    const GateResult result = run_gate({.test_case = Fixture(name).make_case()});
    EXPECT_EQ(result.get_outcome(), Outcome::pass) << name << to_terminal(to_document(result));
  }
}

CheckResult run_sampled_check(const Case& test_case, const Backends& backends) {
  Checks checks;
  add_sampled_model_check(checks, test_case.name, make_fixed_source(test_case));
  CheckRun run(backends, 0);
  checks[0].run(run);
  return run.result;
}

TEST(Gate, SamplesEveryStageOfALongRun) {
  for (const auto& [name, token_count] : {std::pair("limite-small", 1030), {"rwkv6-small", 520}}) {
    Case test_case = make_builtin_case(name);
    test_case.tokens = make_seeded_prompt(test_case.load_model(), token_count, 0);
    const CheckResult result = run_sampled_check(test_case, {std::make_shared<Kernels>()});
    EXPECT_EQ(result.failure, "");
    EXPECT_THAT(result.summary,
                HasSubstr(format_text("sample of all {} stages", test_case.load_model().stages.size())));
  }
}

// Each stage in turn is negated, which a sample detects only if it has a nonzero value of that stage.
TEST(Gate, SampleDetectsAFaultInAnyStage) {
  const Kernels kernels;
  for (const char* name : {"limite-small", "rwkv6-small"}) {
    const Case test_case = make_builtin_case(name);
    std::set<std::string> roles;
    for (const Stage& stage : test_case.load_model().stages) {
      if (stage.formula->is_summary() || !roles.insert(stage.role).second) continue;
      const Fault fault{"negated", "", Verdict::wrong, [&](const FormulaSite& site) {
                          return site.stage->index == stage.index ? -site.formula : Expr();
                        }};
      const CheckResult result =
          run_sampled_check(test_case, {std::make_shared<FaultyBackend>(kernels, fault)});
      EXPECT_EQ(result.mismatch.value_or(Mismatch{}).stage, stage.name);
    }
  }
}

TEST(Gate, NamesTheFirstStageWhoseDigestChanged) {
  const Fixture fixture("limite-a");
  const DigestFile golden =
      parse_digests(to_text({{kUserCase, record_digests(fixture.make_case())}}), "digests");
  const auto gate = [&](const Checkpoint& checkpoint) {
    return run_gate({.test_case = Case{"", checkpoint, {}, {1}}, .digests = golden, .filters = {"golden"}});
  };
  EXPECT_EQ(gate(fixture.checkpoint).get_outcome(), Outcome::pass);
  EXPECT_THAT(gate(patch_config(fixture.checkpoint, R"({"ve_gate_scale": 1.5})")).checks[0].failure,
              AllOf(HasSubstr("layers.1.attn.v is the first"), HasSubstr("weights are the same")));
  Checkpoint changed = fixture.checkpoint;
  scale_tensor(changed, "model.layers.3.mlp.up_proj.weight", 1);
  EXPECT_THAT(gate(changed).checks[0].failure,
              AllOf(HasSubstr("layers.3.mlp.up is the first"), HasSubstr("not those recorded")));
}

TEST(Gate, ShowsAMismatchAndHowToReplayIt) {
  const Backends kernels = {std::make_shared<Kernels>(Path::portable)};
  const Fixture fixture("limite-a");
  CheckRun run(kernels, 0, ignore_progress);
  run.record(
      find_first_mismatch(fixture.model, fixture.read_trace("contract"), fixture.read_trace("pytorch-eager")),
      1, kernels[0].get());
  run.result.name = "model/a b";
  const GateResult result{{}, {run.result}, "ulpgate gate --seed 4"};
  EXPECT_THAT(to_terminal(to_document(result)),
              ::testing::ContainsRegex(
                  "stage +embed_norm\n +index +\\[10, [0-9]+\\].*\n +expected +0x.*\n +actual +0x.*\n"
                  " +replay +ulpgate gate --seed 4 --filter 'model/a b' --path portable\n$"));
  EXPECT_THAT(to_junit(to_document(result)), HasSubstr("failures=\"1\""));
  EXPECT_EQ(Json::parse(to_json(result))["verdict"], "fail");
}

}  // namespace
}  // namespace ulpgate::testing
