#include "conformance/gate/gate.h"

#include "conformance/faults/fault.h"
#include "conformance/faults/faulty_backend.h"
#include "conformance/gate/checks.h"
#include "conformance/range_tracker.h"
#include "core/text.h"
#include "reports/gate_report.h"
#include "tools/testing/testing.h"

namespace ulpgate::testing {
namespace {

TEST(Gate, Passes) {
  const GateResult result = run_gate({});
  EXPECT_EQ(result.get_outcome(), Outcome::pass) << to_terminal(to_document(result));
}

TEST(Gate, SelfTestDetectsEveryFault) {
  const GateResult result = run_gate({.self_test = true});
  EXPECT_EQ(result.get_outcome(), Outcome::pass) << to_terminal(to_document(result));
  for (const Family* family : list_families()) {
    for (const Fault* fault : list_faults(family->list_model_types().front()))
      EXPECT_TRUE(std::ranges::contains(result.checks, "fault/" + fault->name, &CheckResult::name))
          << fault->name;
  }
}

TEST(Gate, NamesTheBackendThatFails) {
  const auto correct = std::make_shared<Kernels>();
  const auto faulty = std::make_shared<FaultyBackend>(*correct, get_fault("", "ties-away"));
  const GateResult result =
      run_gate({.backends = {correct, faulty}, .filters = {"operator/linear/bf16/ties"}});
  EXPECT_EQ(result.get_outcome(), Outcome::fail);
  EXPECT_THAT(to_terminal(to_document(result)), HasSubstr(faulty->get_name()));
}

TEST(Gate, RejectsEmptySelection) {
  EXPECT_THAT(get_error_message([] { run_gate({.filters = {"operator/rpoe/bf16/ties"}}); }),
              HasSubstr("did you mean operator/rope/bf16/ties?"));
  EXPECT_THAT(
      get_error_message([] { run_gate({.filters = {"operator/rope/bf16/ties"}, .shard = 2, .shards = 2}); }),
      HasSubstr("nothing to check"));
}

TEST(Gate, UsesBuiltinDigestsForCasesThatAFileLacks) {
  const std::vector<std::string> names = list_builtin_cases();
  DigestFile file = {{names[0], get_builtin_digests().at(names[0])}};
  const auto get_outcome = [&](const std::string& name) {
    return run_gate({.digests = file, .filters = {"golden/" + name}}).get_outcome();
  };
  file.at(names[0]).stages.begin()->second = "0";
  EXPECT_EQ(get_outcome(names[0]), Outcome::fail);
  EXPECT_EQ(get_outcome(names[1]), Outcome::pass);
}

TEST(Gate, ShardsCoverEachCheckOnceFromZeroOrOne) {
  for (const Index first : {0, 1}) {
    std::multiset<std::string> names;
    for (Index shard = first; shard < first + 3; ++shard) {
      for (const Check& check : select_checks({.shard = shard, .shards = 3})) names.insert(check.name);
    }
    EXPECT_EQ(names.size(), select_checks({}).size());
    EXPECT_EQ(std::adjacent_find(names.begin(), names.end()), names.end());
  }
}

TEST(Gate, ListsEachOperatorThatFails) {
  GateResult result;
  for (int i = 0; i <= 20; ++i) {
    CheckResult& check = result.checks.emplace_back();
    check.name = format_text("operator/{}/{}", i < 20 ? "linear" : "rope", i % 20);
    check.failure = "wrong";
  }
  EXPECT_THAT(to_terminal(to_document(result)),
              HasSubstr("Other failures\n  operator/rope/0: wrong\n  20 in all;"));
}

TEST(Ranges, CountEachKindOfValue) {
  const Expr x = token_rows("x", make_row(Format::fp16, {0, 0x1p-13, 0x1p-8, 3, 256, kNaN}));
  Model model{"test", Format::fp16, 1};
  model.add_stage(kNoLayer, "square", Rounding{Format::fp16}(square(x)));
  const StageRange range = track_ranges(model, std::vector<Index>(1), Kernels()).stages[0];
  EXPECT_EQ(std::tuple(range.largest, range.underflows, range.subnormals, range.infinities, range.nans),
            std::tuple(9.0, 1, 1, 1, 1));
}

}  // namespace
}  // namespace ulpgate::testing
