#pragma once

#include "conformance/drift/drift.h"
#include "conformance/interpreters/emulation.h"
#include "conformance/range_tracker.h"
#include "core/random.h"
#include "ulpgate/backends.h"

// The ways of computing a model that drift measures. Each follows the ideal, stage by stage and chunk by
// chunk, so nothing is held whole.
namespace ulpgate::drift_runs {

// What all runs share.
struct Setting {
  std::span<const Index> tokens;
  const Ideal& ideal;
  Sampling sampling;
  Index chunk;

  [[nodiscard]] Index count() const { return std::ssize(tokens); }
  // Several passes are open at once, so each streams its weights.
  [[nodiscard]] ForwardOptions streaming(StageFilter selected, Progress progress = ignore_progress) const {
    return {std::move(selected), chunk, make_streaming_cache(), std::move(progress)};
  }
};

// A whole forward pass. With `is_comparable`, its stages mean the same as the ideal's, and each is
// measured; otherwise the logits alone are.
class ModelRun {
 public:
  ModelRun(const Setting& setting, DriftRun& result, Model model, const Operators& operators,
           bool is_comparable, bool tracks_ranges)
      : setting_(setting),
        result_(result),
        model_(std::move(model)),
        operators_(operators),
        is_comparable_(is_comparable),
        selected_(tracks_ranges ? select_all_stages : is_logits),
        pass_(model_, setting.tokens, operators, setting.streaming(selected_)),
        stage_ideal_(setting.ideal.operators(), pass_, setting.tokens) {
    if (tracks_ranges) tracker_.emplace(model_, setting.tokens, pass_);
    result.stages.resize(model_.stages.size());
  }

  // Returns this run's rows of the same stage, if it yields them.
  std::optional<StageRows> follow(const StageRows& ideal_values);

  // If this run differs from `other` only in the head, and yields only its logits, it takes the head's inputs
  // from that run's pass. It must then follow each stage after that run.
  void share_layers(ModelRun& other);

  void finish() {
    if (tracker_) result_.ranges = tracker_->ranges();
  }
  [[nodiscard]] const DriftRun& get_result() const { return result_; }
  Forward& pass() { return pass_; }

 private:
  const Setting& setting_;
  DriftRun& result_;
  Model model_;
  const Operators& operators_;
  bool is_comparable_;
  StageFilter selected_;
  Forward pass_;
  Evaluator stage_ideal_;
  std::optional<RangeTracker> tracker_;
  // With shared layers: the first stage that differs, and the logits as a formula of its inputs.
  Index first_own_index_ = 0;
  Expr head_;
  std::optional<Evaluator> head_evaluator_;
  Matrix logits_;
};

// Tensor cores are slow to model, so a seeded sample of each stage is run, on the contract's inputs.
class SampledRun {
 public:
  SampledRun(const Setting& setting, DriftRun& result, Accumulator accumulator, Forward& contract,
             std::uint64_t seed)
      : result_(result),
        operators_(emulate_in_fp32(on_tensor_cores(accumulator))),
        emulated_(*operators_, contract, setting.tokens),
        exact_(setting.ideal.operators(), contract, setting.tokens),
        random_(seed, "drift") {}

  void follow(const StageRows& contract);

 private:
  DriftRun& result_;
  std::unique_ptr<Operators> operators_;
  Evaluator emulated_;
  Evaluator exact_;
  Random random_;
  std::map<Index, Expr> heads_;
};

// Someone's trace, as far as it goes.
class PortRun {
 public:
  PortRun(const Setting& setting, DriftRun& result, const Model& model, const PortTrace& trace)
      : setting_(setting), result_(result), model_(model), trace_(trace) {}

  void follow(const StageRows& ideal_values);

 private:
  const Setting& setting_;
  DriftRun& result_;
  const Model& model_;
  const PortTrace& trace_;
};

}  // namespace ulpgate::drift_runs
