// The judge of traces, on every family.

#include <nlohmann/json.hpp>

#include "conformance/comparison.h"
#include "conformance/faults/fault.h"
#include "conformance/interpreters/ideal.h"
#include "conformance/judge/trace_judge.h"
#include "conformance/match/match.h"
#include "conformance/synthetic.h"
#include "core/forward.h"
#include "core/random.h"
#include "core/text.h"
#include "models/limite/limite.h"
#include "reports/check_report.h"
#include "tools/testing/testing.h"
#include "ulpgate/gtest.h"

namespace ulpgate::testing {
namespace {

Tensor make_token_tensor(const std::vector<Index>& tokens) {
  return Tensor::from_matrix("input_ids", {std::ssize(tokens)},
                             Matrix::of(Format::fp64, std::vector<double>(tokens.begin(), tokens.end())));
}

Judgement judge_dump(const Model& model, Tensors dump, const std::vector<Index>& tokens,
                     Verdict required = Verdict::wider) {
  dump["input_ids"] = make_token_tensor(tokens);
  return judge_trace(model, adapt_dump(model, dump, {}, "dump"), required);
}

// Under names that give away neither the stages nor their order.
Judgement judge_unnamed_dump(const Model& model, const Tensors& dump, const std::vector<Index>& tokens,
                             Verdict required = Verdict::wider) {
  Tensors unnamed = {{"input_ids", make_token_tensor(tokens)}};
  for (const auto& [name, tensor] : dump) unnamed[std::to_string(Random(0, name).next())] = tensor;
  return judge_traces(model, read_port_traces(model, {unnamed, true}, {}, "dump"), Kernels(), required);
}

::testing::AssertionResult passes(const Judgement& judgement) { return to_assertion(to_document(judgement)); }

Tensors drop_scores(Tensors dump) {
  std::erase_if(dump, [](const auto& entry) {
    return entry.first.ends_with(".qk") || entry.first.ends_with(".scores") ||
           entry.first.ends_with(".probs");
  });
  return dump;
}

// The model with these stages' 16-bit roundings left out.
Model widen_stages(Model model, const StageFilter& selected) {
  for (Stage& stage : model.stages) {
    if (selected(stage)) stage.formula = widen_to_fp32(stage.formula);
  }
  return model;
}

TEST(NoFalseAlarm, OnTheOfficialCode) {
  for (const char* name :
       {"limite-a", "limite-b", "limite-relu2", "rwkv6-a", "rwkv6-exports", "rwkv6-overflow"}) {
    const Fixture fixture(name);
    EXPECT_TRUE(passes(
        judge_dump(fixture.model, fixture.read_trace("pytorch-eager"), fixture.tokens, Verdict::conforming)))
        << name;
    EXPECT_TRUE(
        passes(judge_dump(fixture.model, fixture.read_trace("contract"), fixture.tokens, Verdict::exact)))
        << name;
    EXPECT_TRUE(passes(judge_unnamed_dump(fixture.model, fixture.read_trace("pytorch-eager"), fixture.tokens,
                                          Verdict::conforming)))
        << name;
  }
  const Fixture fused("limite-a");
  EXPECT_TRUE(passes(judge_unnamed_dump(fused.model, fused.read_trace("pytorch-sdpa"), fused.tokens)));
  EXPECT_TRUE(passes(judge_dump(fused.model, fused.read_trace("pytorch-sdpa"), fused.tokens)));
  EXPECT_EQ(judge_dump(fused.model, fused.read_trace("pytorch-sdpa"), fused.tokens, Verdict::conforming)
                .find_first_wrong()
                ->name,
            "layers.0.attn.context");
}

TEST(NoFalseAlarm, OnWholeModelsInConformingArithmetic) {
  std::uint64_t seed = 200;
  for (const std::string& name : list_builtin_cases()) {
    for (const Arithmetic& sum : {Arithmetic{Summation::sequential}, on_tensor_cores(kH100Accumulator)}) {
      const Case test_case = make_builtin_case(name, ++seed);
      const Model model = test_case.load_model();
      const Tensors dump = run_to_tensors(model, test_case.tokens, *emulate_in_fp32(sum));
      const Judgement judgement = judge_dump(model, dump, test_case.tokens, Verdict::conforming);
      if (name == "rwkv6-overflowing") {
        EXPECT_EQ(judgement.get_outcome(), Outcome::inconclusive);
        EXPECT_THAT(judgement.gaps,
                    ::testing::ElementsAre(HasSubstr("fp16 overflows first at layers.3.ffn.act")));
        continue;
      }
      EXPECT_TRUE(passes(judgement)) << name;
      EXPECT_TRUE(passes(judge_dump(model, drop_scores(dump), test_case.tokens))) << name;
      EXPECT_TRUE(passes(judge_unnamed_dump(model, drop_scores(dump), test_case.tokens))) << name;
    }
  }
}

TEST(NoFalseAlarm, OnPortsThatKeepFp32OrFp64Throughout) {
  for (const char* name : {"limite-a", "limite-b", "rwkv6-a"}) {
    const Fixture fixture(name,
                          std::string(name) == "limite-a"
                              ? RunOptions{.overrides = {{limite::kHeadModeOption, limite::kFp32Accumulate}}}
                              : RunOptions{});
    for (const Tensors& dump :
         {run_to_tensors(widen_stages(fixture.model, select_all_stages), fixture.tokens, *emulate_in_fp32()),
          run_to_tensors(fixture.model, fixture.tokens, Ideal().operators())}) {
      EXPECT_TRUE(passes(judge_dump(fixture.model, dump, fixture.tokens))) << name;
      EXPECT_TRUE(passes(judge_dump(fixture.model, drop_scores(dump), fixture.tokens))) << name;
      EXPECT_TRUE(passes(judge_unnamed_dump(fixture.model, dump, fixture.tokens))) << name;
      EXPECT_EQ(judge_dump(fixture.model, dump, fixture.tokens, Verdict::conforming).get_outcome(),
                Outcome::fail);
    }
  }
}

// A stage computed from `inputs` in fp32 arithmetic, with the fault if that is not null.
Tensor compute_stage(const Model& model, Stage stage, std::span<const Index> tokens, const Tensors& inputs,
                     const Fault* fault) {
  const Range rows{0, std::ssize(tokens)};
  const Shape shape =
      stage.get_traced_shape(rows.end);  // first: a rewrite can hide that the stage is a summary
  if (fault != nullptr) stage.formula = fault->rewrite({stage.formula, model.dtype, &model, &stage});
  TraceSource source(inputs, rows.end);
  const Matrix value =
      Evaluator(*emulate_in_fp32(fault != nullptr ? fault->arithmetic : Arithmetic{}), source, tokens)
          .evaluate(stage.formula, rows);
  return Tensor::from_matrix(stage.name, shape, to_traced_layout({&stage, rows, value}, rows.end));
}

StageFilter select_faulty_stages(const Model& model, const Fault& fault, const std::string& role) {
  return [&model, &fault, role](const Stage& stage) {
    return stage.role == role && fault.rewrite({stage.formula, model.dtype, &model, &stage});
  };
}

// The worst verdict on the stages of the example's role, when all of them have the fault.
StageVerdict judge_fault(const Case& test_case, const Model& model, const std::string& role,
                         const Fault& fault) {
  const StageFilter is_faulty = select_faulty_stages(model, fault, role);
  Tensors dump;
  Index changed_count = 0;
  for (const Stage& stage : model.stages) {
    Tensor values = compute_stage(model, stage, test_case.tokens, dump, nullptr);
    if (is_faulty(stage)) {
      const Tensor correct =
          std::exchange(values, compute_stage(model, stage, test_case.tokens, dump, &fault));
      changed_count += count_differences(correct.read(), values.read());
    }
    dump[stage.name] = values;
  }
  // Arithmetic in fp32 always rounds twice.
  EXPECT_TRUE(changed_count > 0 || fault.arithmetic.narrowing == Narrowing::through_fp32)
      << "the fault changed nothing";
  StageVerdict worst{.name = "", .verdict = Verdict::exact};
  for (const StageVerdict& stage : judge_dump(model, dump, test_case.tokens).stages) {
    EXPECT_TRUE(stage.verdict != Verdict::wrong || stage.role == role)
        << "spreads to " << stage.name << ": " << stage.detail;
    if (stage.role == role && stage.verdict > worst.verdict) worst = stage;
  }
  const Judgement matched = judge_unnamed_dump(model, dump, test_case.tokens);
  const auto first_wrong = std::ranges::find(matched.stages, Verdict::wrong, &StageVerdict::verdict);
  EXPECT_EQ(first_wrong == matched.stages.end() ? "" : first_wrong->name,
            worst.verdict == Verdict::wrong ? worst.name : "")
      << "with no names";
  return worst;
}

TEST(NoMiss, EveryFaultGetsItsExpectedVerdict) {
  double wrong_count = 0;
  double named_count = 0;
  for (const Family* family : list_families()) {
    for (const FaultExample& example : family->list_fault_examples()) {
      SCOPED_TRACE(example.fault_name + " in " + example.case_name);
      const Fault& fault = get_fault(family->list_model_types().front(), example.fault_name);
      const Case test_case = make_builtin_case(example.case_name);
      const Model model = test_case.load_model();
      const Stage& stage = model.get_stage(example.stage_name);
      const StageVerdict verdict = judge_fault(test_case, model, stage.role, fault);
      if (fault.expected_verdict != Verdict::wrong) {
        // A stage in fp32 has the error of ordinary arithmetic, which can also cover a harmless variant.
        const Verdict expected = std::max(fault.expected_verdict, Verdict::conforming);
        EXPECT_THAT(verdict.verdict,
                    ::testing::AnyOf(expected, is_16_bit(stage.format()) ? expected : Verdict::conforming))
            << verdict.detail;
        continue;
      }
      EXPECT_EQ(std::pair(verdict.verdict, verdict.name), std::pair(Verdict::wrong, example.stage_name));
      EXPECT_THAT(verdict.cause, ::testing::AnyOf(fault.name, ""));
      ++wrong_count;
      named_count += verdict.cause == fault.name ? 1 : 0;
    }
  }
  RecordProperty("causes_named", format_text("{} of {}", named_count, wrong_count));
  EXPECT_GE(named_count / wrong_count, 0.9);
}

// The built-in case's kind, at the real width, with a small vocabulary.
Case make_real_width_case(const std::string& name) {
  Case test_case = make_builtin_case(name);
  const bool is_limite = name.starts_with("limite");
  const std::string sizes =
      is_limite
          ? R"({"vocab_size": 512, "padded_vocab_size": 512, "tokenizer_vocab_size": 500, "sliding_window": 8, "intermediate_size": 3336})"
          : R"({"vocab_size": 512, "rescale_every": 1})";
  Json config = make_preset_config(is_limite ? "limite-1b" : "mobius-12b", 2);
  config.merge_patch(Json::parse(sizes));
  test_case.checkpoint = make_synthetic_checkpoint("", config, 9);
  for (auto& [key, tensor] : test_case.checkpoint.tensors)
    tensor = Tensor::from_matrix(key, tensor.shape, tensor.read());
  if (name == "limite-odd") test_case.options.overrides[limite::kHeadModeOption] = limite::kFp32Accumulate;
  if (name == "limite-tiny-keys")
    scale_tensor(test_case.checkpoint, "model.layers.0.self_attn.k_proj.weight", -31);
  if (name == "rwkv6-large-keys")
    scale_tensor(test_case.checkpoint, "rwkv.blocks.0.feed_forward.key.weight", 15);
  test_case.tokens.resize(is_limite ? std::min<std::size_t>(24, test_case.tokens.size()) : 4);
  return test_case;
}

// Each stage is judged from its own inputs, so one conforming trace serves every fault.
void expect_no_miss_at_real_width(const std::string& model_type) {
  std::map<std::string, std::vector<FaultExample>> by_case;
  for (const FaultExample& example : find_family(model_type)->list_fault_examples()) {
    if (get_fault(model_type, example.fault_name).expected_verdict == Verdict::wrong)
      by_case[example.case_name].push_back(example);
  }
  double wrong_count = 0;
  double named_count = 0;
  for (const auto& [name, examples] : by_case) {
    const Case test_case = make_real_width_case(name);
    const Model model = test_case.load_model();
    const Tensors conforming = run_to_tensors(model, test_case.tokens, Kernels());
    for (const FaultExample& example : examples) {
      const Fault& fault = get_fault(model_type, example.fault_name);
      const std::string role = make_builtin_case(name).load_model().get_stage(example.stage_name).role;
      const Stage* faulty = model.find_stage(select_faulty_stages(model, fault, role));
      ASSERT_NE(faulty, nullptr) << fault.name;
      Tensors dump = {{faulty->name, compute_stage(model, *faulty, test_case.tokens, conforming, &fault)}};
      for (const Stage& earlier : std::span(model.stages).first(faulty->index))
        dump[earlier.name] = conforming.at(earlier.name);
      const Judgement judgement = judge_dump(model, dump, test_case.tokens);
      const StageVerdict* first = judgement.find_first_wrong();
      EXPECT_EQ(first == nullptr ? "" : first->name, faulty->name) << fault.name;
      ++wrong_count;
      named_count += first != nullptr && first->cause == fault.name ? 1 : 0;
    }
  }
  ::testing::Test::RecordProperty("causes_named", format_text("{} of {}", named_count, wrong_count));
  EXPECT_GE(named_count / wrong_count, 0.9);
}

TEST(NoMiss, AtTheRealWidthOfLimite) { expect_no_miss_at_real_width("limite"); }

TEST(NoMiss, AtTheRealWidthOfMobius) { expect_no_miss_at_real_width("rwkv6"); }

TEST(Judge, NeverCallsASparseSpanConforming) {
  const Fixture fixture("limite-a");
  const auto keep_layer_outputs = [](Tensors dump) {
    std::erase_if(dump, [](const auto& entry) {
      return !entry.first.ends_with(".out") || entry.first.ends_with("attn.out");
    });
    return dump;
  };
  Tensors dump = keep_layer_outputs(fixture.read_trace("pytorch-sdpa"));
  const Judgement valid = judge_dump(fixture.model, dump, fixture.tokens);
  EXPECT_EQ(valid.get_outcome(), Outcome::inconclusive);
  EXPECT_THAT(valid.find_first_wrong()->missing, ::testing::Contains("layers.0.attn.qkv"));
  EXPECT_THAT(valid.unexercised, ::testing::ElementsAre("the head"));
  EXPECT_TRUE(passes(judge_dump(fixture.model, dump, fixture.tokens, Verdict::plausible)));
  EXPECT_TRUE(passes(judge_unnamed_dump(fixture.model, dump, fixture.tokens, Verdict::plausible)));

  Checkpoint changed = fixture.checkpoint;
  scale_tensor(changed, "model.layers.2.mlp.down_proj.weight", 1);
  dump = keep_layer_outputs(run_to_tensors(load_model(changed), fixture.tokens, *emulate_in_fp32()));
  for (const Judgement& faulty : {judge_dump(fixture.model, dump, fixture.tokens),
                                  judge_unnamed_dump(fixture.model, dump, fixture.tokens)}) {
    EXPECT_EQ(std::pair(faulty.get_outcome(), faulty.find_first_wrong()->name),
              std::pair(Outcome::fail, std::string("layers.2.out")))
        << to_terminal(to_document(faulty));
  }
}

TEST(Judge, ReportsAPromptShorterThanTheWindow) {
  Fixture fixture("limite-a");
  fixture.tokens.resize(9);
  EXPECT_THAT(
      judge_dump(fixture.model, run_to_tensors(fixture.model, fixture.tokens, Kernels()), fixture.tokens)
          .unexercised,
      ::testing::ElementsAre("the window's edge, which takes 10 tokens, not 9", HasSubstr("epsilon")));
}

}  // namespace
}  // namespace ulpgate::testing
