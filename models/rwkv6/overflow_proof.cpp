#include <set>

#include "conformance/gate/checks.h"
#include "core/text.h"
#include "models/rwkv6/rescaling.h"
#include "models/rwkv6/rwkv6.h"

namespace ulpgate::rwkv6 {
namespace {

// Runs the model with other settings of rescale_every, to see whether the forecast was right.
void check_forecast(CheckRun& run, const Case& test_case, const RescaleForecast& forecast,
                    const Ranges& configured_ranges, bool must_predict_overflow) {
  constexpr double kMargin = 0.25;  // bits; the forecast comes from a run in bf16
  constexpr Index kMaxRerunBytes = Index{1} << 30;
  const Config config = read_config(test_case.checkpoint, test_case.options);
  const bool is_large = test_case.load_model().count_weight_bytes() > kMaxRerunBytes;
  for (const Index n :
       std::set{config.rescale_every, Index{0}, Index{-1}, Index{1}, config.layer_count + 1}) {
    if (count_halvings(config.layer_count, n) > get_value_set(Format::fp32).max_exponent) continue;
    const double headroom = forecast.predict_headroom(n);
    run.add_metric(format_text("forecast headroom with rescale_every {}, in bits", n), headroom);
    if (is_large && n != config.rescale_every) continue;
    const Model model = load_model(test_case.checkpoint, with_rescale_every({config.dtype}, n));
    const bool overflows =
        (n == config.rescale_every ? configured_ranges
                                   : track_ranges(model, test_case.tokens, run.get_fastest()))
            .first_overflow()
            .has_value();
    run.expect(headroom < kMargin || !overflows,
               "rescale_every {} overflows, though {:.2f} bits of headroom were forecast", n, headroom);
    // Frequent halving inflates epsilon until the norms shrink everything, so it can hide an overflow.
    run.expect(!must_predict_overflow || headroom > -kMargin || overflows,
               "rescale_every {} was forecast to overflow, and does not", n);
  }
}

void check_overflow(CheckRun& run, const Case& test_case, bool must_predict_overflow = false) {
  track_overflow(run, test_case);
  const RescaleForecast forecast(test_case, run.get_fastest(), run.progress);
  run.result.summary += "; " + forecast.get_advice();
  check_forecast(run, test_case, forecast, run.result.ranges.value(), must_predict_overflow);
}

}  // namespace

void add_overflow_proof(Checks& checks, const std::string& name, const CaseSource& source) {
  checks.push_back(
      {"proof/overflow/" + name, [source](CheckRun& run) { check_overflow(run, source(run.seed)); }});
}

void add_known_overflow_proofs(Checks& checks) {
  const auto add = [&](const std::string& name, const std::string& stage, bool is_curable) {
    checks.push_back({"proof/overflow/" + name, [=](CheckRun& run) {
                        Case test_case = make_builtin_case(name);
                        const Ranges rescaled =
                            track_ranges(test_case.load_model(), test_case.tokens, run.get_fastest());
                        run.expect(rescaled.first_overflow().has_value() != is_curable,
                                   "with rescaling on, {}", describe(rescaled));
                        test_case.options = with_rescale_every(test_case.options, 0);
                        check_overflow(run, test_case, true);
                        const std::optional<Overflow> first =
                            run.result.ranges.value_or(Ranges{}).first_overflow();
                        run.expect(first && first->stage == stage,
                                   "with rescaling off, the first overflow is not in {}", stage);
                      }});
  };
  add("rwkv6-growing", "layers.6.ffn.value", true);
  add("rwkv6-overflowing", "layers.3.ffn.act", false);
}

}  // namespace ulpgate::rwkv6
