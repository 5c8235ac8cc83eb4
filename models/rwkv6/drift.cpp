// The section of a drift report on rescaling: the run with the other setting, and what causes the difference.

#include "conformance/drift/section.h"
#include "models/rwkv6/rescaling.h"

namespace ulpgate::rwkv6 {
namespace {

constexpr const char* kOtherRun = "other-rescaling";

Plot plot_residual_by_layer(const Drift& drift) {
  Plot plot{"Largest value of the residual stream", {"layer"}, {"magnitude", true}};
  for (const DriftRun& run : drift.runs) {
    if (!run.ranges || (run.name != kContractRun && run.name != kOtherRun)) continue;
    const std::vector<StageRange>& ranges = run.ranges->stages;
    add_if_measured(plot, drift.make_layer_series(run.label, [&](std::size_t i) {
      return ranges[i].first_overflow ? kNaN : ranges[i].largest;
    }));
  }
  if (drift.first_overflow()) {
    add_if_measured(plot, drift.make_layer_series("ideal", [&](std::size_t i) {
      return drift.runs[0].stages[i].accumulated.largest_ideal;
    }));
  }
  plot.series.push_back(drift.make_layer_series("fp16's limit, 65,504",
                                                [](std::size_t) { return get_max_finite(Format::fp16); }));
  plot.series.back().mark = Series::Mark::dashes;
  return plot;
}

class RescaleSection final : public DriftSection {
 public:
  // If the run has rescaling off, the other has it as the config does, or else as Mobius does.
  RescaleSection(const Case& test_case, const Operators& operators, const Progress& progress)
      : operators_(operators), tokens_(test_case.tokens) {
    const Config config = read_config(test_case.checkpoint, test_case.options);
    const bool is_on = config.rescale_every > 0;
    const Index configured = read_config(test_case.checkpoint).rescale_every;
    rescale_every_ = is_on ? config.rescale_every : configured > 0 ? configured : kDefaultRescaleEvery;
    Case rescaled = test_case;
    rescaled.options = with_rescale_every(test_case.options, rescale_every_);
    effects_ = measure_rescale_effects(rescaled, operators, progress);
    advice_ = RescaleForecast(test_case, operators, progress).get_advice();
    for (const Index layer : {Index{0}, config.layer_count / 2, config.layer_count - 1})
      state_magnitudes_[layer];

    const std::string on_label = format_text("rescale_every {}", rescale_every_);
    contract_label = is_on ? on_label : "rescaling off";
    variants = {{kOtherRun, is_on ? "with rescaling off" : "with " + on_label,
                 with_rescale_every(test_case.options, is_on ? 0 : rescale_every_), true}};
  }

  // The magnitude of the recurrent state at positions along the sequence, for a few layers.
  void observe(const DriftRun& run, const StageRows& rows, Forward& pass) override {
    constexpr Index kPointCount = 64;
    const auto magnitudes = state_magnitudes_.find(rows.stage->layer);
    if (run.name != kContractRun || !rows.stage->formula->is<op::WkvState>() ||
        magnitudes == state_magnitudes_.end())
      return;
    if (!evaluator_) evaluator_.emplace(operators_, pass, tokens_);
    for_each_block(rows.rows, ceil_div(std::ssize(tokens_), kPointCount), [&](Range block) {
      magnitudes->second.push_back(get_max_magnitude(evaluator_->evaluate(rows.stage->formula, block)));
      if (magnitudes->first == 0) state_positions_.push_back(static_cast<double>(block.end - 1));
    });
  }

  void finish(Drift& drift) override {
    ResultJson& json = drift.family_fields["rescale"] = {{"every", rescale_every_}, {"advice", advice_}};
    Table causes{{format_text("rescale_every {} against off", rescale_every_), "largest logit difference",
                  "RMS", "bit-equal", "logits finite in both"}};
    for (const auto& [key, label, distance] :
         {std::tuple("together", "all causes", effects_.together),
          {"epsilon", "epsilon alone", effects_.epsilon},
          {"subnormal_weights", "subnormal weights alone", effects_.weights},
          {"subnormal_activations", "subnormal activations alone", effects_.activations}}) {
      json[key] = {{"values", distance.count},
                   {"largest", distance.largest},
                   {"rms", distance.rms()},
                   {"equal_share", distance.equal_fraction()}};
      causes.rows.push_back({label, format_number(distance.largest), format_number(distance.rms()),
                             format_percent(distance.equal_fraction()), format_integer(distance.count)});
    }
    json.update({{"state_positions", state_positions_}, {"largest_state_by_layer", state_magnitudes_}});

    Plot states{"Largest value of the recurrent state (fp32)", {"position (tokens)"}, {"magnitude"}};
    for (const auto& [layer, magnitudes] : state_magnitudes_)
      add_if_measured(states, {format_text("layer {}", layer), state_positions_, magnitudes});
    drift.overflow_advice = advice_;
    drift.family_blocks = {{Heading{"Rescaling"}, Detail::verbose},
                           {plot_residual_by_layer(drift), Detail::page},
                           {states, Detail::page},
                           {causes, Detail::verbose}};
  }

 private:
  const Operators& operators_;
  std::span<const Index> tokens_;
  Index rescale_every_ = 0;  // of whichever run has rescaling on
  RescaleEffects effects_;
  std::string advice_;
  std::optional<Evaluator> evaluator_;
  std::vector<double> state_positions_;
  std::map<Index, std::vector<double>> state_magnitudes_;  // by layer, at those positions
};

}  // namespace

std::unique_ptr<DriftSection> make_drift_section(const Case& test_case, const Operators& operators,
                                                 const Progress& progress) {
  return std::make_unique<RescaleSection>(test_case, operators, progress);
}

}  // namespace ulpgate::rwkv6
