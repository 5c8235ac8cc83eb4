#include "conformance/judge/trace_judge.h"

#include <ranges>

#include "conformance/comparison.h"
#include "conformance/judge/stage_judge.h"
#include "conformance/judge/trace_context.h"
#include "conformance/provenance.h"
#include "core/float_environment.h"

namespace ulpgate {
namespace {

constexpr const char* kWindowFeature = "the sliding window";

// What a port can get wrong in this stage and in no other kind; empty if there is nothing.
std::string get_feature(const Stage& stage) {
  if (is_logits(stage)) return "the head";
  if (!stage.formula->is<op::Context>()) return stage.tags.feature;
  return stage.formula->band.window == kNoWindow ? "a global attention layer" : kWindowFeature;
}

std::vector<std::string> list_unexercised(const Model& model, Index token_count,
                                          const std::vector<StageVerdict>& verdicts) {
  std::vector<std::string> features;
  for (const Stage& stage : model.stages) {
    std::string feature = get_feature(stage);
    if (!feature.empty() && !std::ranges::contains(features, feature)) features.push_back(std::move(feature));
  }
  for (const Stage& stage : model.stages) {
    if (verdicts[stage.index].verdict == Verdict::unjudged) continue;
    std::erase(features, get_feature(stage));
    // A span exercises its missing stages too.
    for (const std::string& name : verdicts[stage.index].missing)
      std::erase(features, get_feature(model.get_stage(name)));
  }

  if (token_count == 1) features.insert(features.begin(), "anything that one token passes to the next");
  const Stage* local =
      model.find_stage([](const Stage& stage) { return get_feature(stage) == kWindowFeature; });
  if (local != nullptr && token_count < local->formula->band.window + 2) {
    std::erase(features, kWindowFeature);
    features.insert(features.begin(), format_text("the window's edge, which takes {} tokens, not {}",
                                                  local->formula->band.window + 2, token_count));
  }
  return features;
}

// True if eight times the norm's epsilon changes enough values for a replay to show it.
bool exercises_epsilon(const judge::TraceContext& context) {
  constexpr Index kMinChangedCount = 20;
  constexpr Index kRowCount = 64;
  const Expr changed = at_kind<op::Norm>([](const FormulaSite&, const Expr& node) {
    return node.with_kind(op::Norm{8 * node->get<op::Norm>().epsilon, node->get<op::Norm>().is_centered});
  })(context.site);
  const judge::Region region{context.rows.within({context.rows.end - kRowCount, context.rows.end})};
  return count_differences(context.evaluate(context.kernels, context.site.formula, region),
                           context.evaluate(context.kernels, changed, region)) >= kMinChangedCount;
}

// A pass is a claim about the whole model, on all that the trace holds.
std::vector<std::string> list_gaps(const Model& model, const PortTrace& trace, const Judgement& judgement) {
  std::vector<std::string> gaps;
  const std::vector<StageVerdict>& verdicts = judgement.stages;
  const auto overflow =
      std::ranges::find_if(verdicts, [](const StageVerdict& stage) { return stage.overflowed > 0; });
  if (overflow != verdicts.end()) {
    gaps.push_back(format_text("{} overflows first at {} {}, and what follows from that is not judged",
                               get_name(model.stages[overflow - verdicts.begin()].format()), overflow->name,
                               describe(overflow->first_overflow)));
  }
  const auto unknown = std::ranges::find(trace.unknown, true, &UnknownName::is_meant_as_stage);
  if (unknown != trace.unknown.end())
    gaps.push_back(
        format_text("{} is not judged, and seems meant as a stage or part of one; rename it, dump the other "
                    "parts, or map it to null",
                    unknown->name));
  if (trace.matching && !trace.matching->other_output.empty())
    gaps.push_back(
        format_text("{} has the size of {} and other values, so it may be the run's output; give the output "
                    "that name, or map this to null",
                    trace.matching->other_output, model.get_logits().name));
  for (const Index index : trace.stages | std::views::keys) {
    const StageVerdict& stage = verdicts[index];
    if (stage.verdict == Verdict::unjudged)
      gaps.push_back(format_text("{} is not judged: it {}", stage.name, stage.detail));
    if (overflow == verdicts.end() && 2 * stage.bounded < stage.elements && gaps.empty())
      gaps.push_back(
          format_text("only {} of the {} of {} have a bound; the others follow from values that are not "
                      "finite or overflow fp32",
                      format_integer(stage.bounded), format_count(stage.elements, "value"), stage.name));
  }
  // Whoever accepts spans may leave out the head.
  const auto is_final = [&](const Stage& stage) {
    const bool is_last_output =
        stage.tags.is_head || (stage.tags.is_layer_output && stage.layer == model.layer_count - 1);
    return trace.stages.contains(stage.index) &&
           (is_logits(stage) || (judgement.required == Verdict::plausible && is_last_output));
  };
  if (model.find_stage(is_final) == nullptr) {
    gaps.push_back(format_text("the trace ends at {}, so it says nothing of the later stages; dump {} too",
                               model.stages[trace.stages.rbegin()->first].name, model.get_logits().name));
  }
  return gaps;
}

Judgement judge_stages(const Model& model, PortTrace trace, Verdict required, const Progress& progress) {
  Judgement judgement;
  judgement.provenance.digests = {{"tokens", compute_digest(trace.tokens)}};
  judgement.required = required;
  judgement.unknown = trace.unknown;
  judgement.matching = trace.matching;
  std::optional<bool> is_epsilon_exercised;
  judge::StageJudge stage_judge;
  for (const Stage& stage : model.stages) {
    progress(stage.name, static_cast<double>(stage.index) / static_cast<double>(model.stages.size()));
    if (stage.tags.is_layer_output) judgement.layer_output_role = stage.role;
    StageVerdict& verdict = judgement.stages.emplace_back(StageVerdict{stage.name, stage.role, stage.layer});
    if (!trace.stages.contains(stage.index)) continue;
    verdict = stage_judge.judge(model, trace, stage);
    // The later stages are computed from the reading that is kept, so a port that really exchanges the axes
    // fails there.
    DumpedStage& dumped = trace.stages.at(stage.index);
    if (verdict.verdict == Verdict::wrong && dumped.heads_first) {
      std::swap(dumped.tensor, *dumped.heads_first);
      StageVerdict other = stage_judge.judge(model, trace, stage);
      if (other.verdict != Verdict::wrong || (verdict.cause.empty() && !other.cause.empty())) {
        verdict = std::move(other);
      } else {
        std::swap(dumped.tensor, *dumped.heads_first);
      }
    }
    if (is_epsilon_exercised == true || !find_node(stage.formula, &Node::is<op::Norm>)) continue;
    const judge::TraceContext context(model, trace, stage);
    if (context.site.formula) is_epsilon_exercised = exercises_epsilon(context);
  }
  if (std::ranges::count(judgement.stages, Verdict::unjudged, &StageVerdict::verdict) ==
      std::ssize(model.stages))
    fail("the trace has nothing to judge: {} lacks its inputs",
         model.stages[trace.stages.begin()->first].name);
  judgement.unexercised = list_unexercised(model, std::ssize(trace.tokens), judgement.stages);
  if (is_epsilon_exercised == false)
    judgement.unexercised.emplace_back("the norms' epsilon, which is too small beside their inputs");
  judgement.gaps = list_gaps(model, trace, judgement);
  return judgement;
}

}  // namespace

Judgement judge_trace(const Model& model, const PortTrace& trace, Verdict required,
                      const Progress& progress) {
  const DefaultFloatEnvironment environment;
  const auto count_wrong = [](const Judgement& judgement) {
    return std::ranges::count(judgement.stages, Verdict::wrong, &StageVerdict::verdict);
  };
  std::optional<Judgement> best;
  for (const Index first_position : trace.first_positions) {
    if (best && count_wrong(*best) == 0) break;
    Judgement judgement = judge_stages(shift_positions(model, first_position), trace, required, progress);
    if (!best || count_wrong(judgement) < count_wrong(*best)) best = std::move(judgement);
  }
  return best.value();
}

Judgement judge_traces(const Model& model, std::span<const PortTrace> traces, const Backend& backend,
                       Verdict required, const Progress& progress) {
  const auto rank = [](const Judgement& judgement) {
    return std::pair(judgement.get_outcome() == Outcome::fail,
                     judgement.get_outcome() == Outcome::inconclusive);
  };
  std::optional<Judgement> worst;
  for (PortTrace trace : traces) {
    trace.backend = &backend;
    Judgement judgement = judge_trace(model, trace, required, progress);
    if (!worst || rank(judgement) > rank(*worst)) worst = std::move(judgement);
  }
  record_backend(worst.value().provenance, backend);
  return worst.value();
}

Verdict parse_required_verdict(const std::string& name) {
  const std::vector<std::string> names(kVerdictNames.begin(),
                                       kVerdictNames.begin() + std::to_underlying(Verdict::wrong));
  return static_cast<Verdict>(find_name_index("level", name, names));
}

}  // namespace ulpgate
