#include "models/rwkv6/rescaling.h"

#include <cmath>

#include "core/text.h"
#include "models/rwkv6/rwkv6.h"

namespace ulpgate::rwkv6 {
namespace {

Model load_rescaled(const Case& test_case, Index rescale_every) {
  return load_model(test_case.checkpoint, with_rescale_every(test_case.options, rescale_every));
}

// The model with `change(weight, 2^k)` for each of the matrices that rescaling divides.
Model with_rescaled_weights(Model model, const Model& undivided, Index rescale_every,
                            const std::function<Expr(const Expr&, const Expr&)>& change) {
  for (Stage& stage : model.stages) {
    const Index k = get_scale_exponent(stage, rescale_every);
    if (!stage.formula->is_linear_map() || k == 0) continue;
    const Expr weight =
        change(undivided.stages[stage.index].formula->args[1], constant(power_of_two(static_cast<int>(k))));
    stage.formula = Rounding{stage.format()}(linear(stage.formula->args[0], weight));
  }
  return model;
}

}  // namespace

bool is_scaled_role(std::string_view role) {
  return role == "att.output" || role == "att.residual" || role == "ffn.value" || role == "out";
}

Index get_scale_exponent(const Stage& stage, Index rescale_every) {
  return is_scaled_role(stage.role)
             ? count_halvings(stage.layer + (stage.role == "out" ? 1 : 0), rescale_every)
             : 0;
}

Model with_scaled_epsilons(Model model, Index rescale_every, int sign) {
  for (Stage& stage : model.stages) {
    if (stage.role != "att.ln" && stage.role != "ffn.ln" && stage.role != "final_norm") continue;
    const auto k = static_cast<int>(
        count_halvings(stage.layer == kNoLayer ? model.layer_count : stage.layer, rescale_every));
    const double epsilon = stage.formula->get<op::Norm>().epsilon;
    stage.formula = stage.formula.with_kind(op::Norm{
        static_cast<float>(std::min(std::ldexp(epsilon, 2 * sign * k), get_max_finite(Format::fp32))), true});
  }
  return model;
}

RescaleEffects measure_rescale_effects(const Case& test_case, const Operators& operators,
                                       const Progress& progress) {
  const Index n = read_config(test_case.checkpoint, test_case.options).rescale_every;
  const Model off = load_rescaled(test_case, 0);
  const Model on = load_rescaled(test_case, n);
  const Rounding p{off.dtype};
  const Rounding f{Format::fp32};
  const std::array variants = {
      off, on, with_scaled_epsilons(off, n, +1),
      with_rescaled_weights(off, off, n,
                            [&](const Expr& w, const Expr& scale) { return p(p(w / scale) * scale); }),
      with_rescaled_weights(with_scaled_epsilons(on, n, -1), off, n,
                            [&](const Expr& w, const Expr& scale) { return f(w / scale); })};

  // In step, so that no variant's logits are held whole; each streams its weights.
  std::vector<std::unique_ptr<Forward>> passes;
  passes.reserve(variants.size());
  for (const Model& variant : variants) {
    passes.push_back(std::make_unique<Forward>(
        variant, test_case.tokens, operators,
        ForwardOptions{.selected = is_logits, .weights = make_streaming_cache(), .progress = progress}));
  }
  std::array<Distance, 4> distances;
  while (const std::optional<StageRows> ideal_values = passes[0]->next()) {
    for (std::size_t i = 0; i < distances.size(); ++i)
      distances[i].add(ideal_values->value, passes[i + 1]->next().value().value);
  }
  return {distances[0], distances[1], distances[2], distances[3]};
}

// bf16 has fp32's range, so with rescaling off it shows every stage at its true size.
RescaleForecast::RescaleForecast(const Case& test_case, const Operators& operators,
                                 const Progress& progress) {
  const Config config = read_config(test_case.checkpoint, test_case.options);
  const Model model = load_model(test_case.checkpoint, with_rescale_every({Format::bf16}, 0));
  unscaled_ = track_ranges(model, test_case.tokens, operators, progress);
  layer_count_ = config.layer_count;
  limit_ = get_max_finite(config.dtype);
}

// A layer's output is formed before it is halved, so all four scaled stages stand at 2^-k(layer).
double RescaleForecast::get_stage_headroom(const StageRange& stage, Index rescale_every) const {
  if (stage.first_overflow) return -kInfinity;
  const Index k = is_scaled_role(stage.role) ? count_halvings(stage.layer, rescale_every) : 0;
  return is_16_bit(stage.format) ? std::log2(limit_ / stage.largest) + static_cast<double>(k) : kInfinity;
}

double RescaleForecast::predict_headroom(Index rescale_every) const {
  double min_headroom = kInfinity;
  for (const StageRange& stage : unscaled_.stages)
    min_headroom = std::min(min_headroom, get_stage_headroom(stage, rescale_every));
  return min_headroom;
}

// A smaller setting halves at least as often, so the safe ones are a run that starts at 1.
std::string RescaleForecast::get_advice() const {
  if (predict_headroom(0) > 0)
    return "every value of rescale_every is safe for this prompt, and so is turning it off";
  for (const StageRange& stage : unscaled_.stages) {
    if (get_stage_headroom(stage, 1) <= 0)
      return format_text("no value of rescale_every can cure the overflow of {}", stage.name);
  }
  Index last = 1;
  while (last < layer_count_ && predict_headroom(last + 1) > 0) ++last;
  return format_text("for this prompt, rescale_every must be {}",
                     last == 1 ? "1" : format_text("from 1 to {}", last));
}

}  // namespace ulpgate::rwkv6
