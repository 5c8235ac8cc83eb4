#include <cmath>

#include "core/graph.h"
#include "core/text.h"
#include "files/quantized/bitsandbytes.h"
#include "models/rwkv6/rescaling.h"
#include "models/rwkv6/rwkv6.h"

namespace ulpgate::rwkv6 {
namespace {

constexpr Index kProofTokens = 32;
constexpr Index kSampledRows = 256;  // of each weight matrix

Matrix scale_by_power(const Operators& operators, Format format, const Matrix& x, Index exponent) {
  return operators.apply(Scalar::multiply, format, x,
                         Matrix::scalar(Format::fp32, std::ldexp(1.0, static_cast<int>(exponent))));
}

// Whether a value is near enough to an end of the format's range for scaling to have changed its bits.
bool touches_limits(const Matrix& x, Format format, Index exponent) {
  const double safe = std::ldexp(get_min_normal(format), static_cast<int>(exponent) + 1);
  for (Index r = 0; r < x.rows(); ++r) {
    for (const double value : x.values(r)) {
      if (!std::isfinite(value) || (value != 0 && std::abs(value) < safe)) return true;
    }
  }
  return false;
}

// With the epsilons compensated, the run with rescaling must repeat the one without, bit for bit, until
// a scaled stage or a divided weight meets an end of the format's range.
void check_equivalence(CheckRun& run, const Case& test_case) {
  const Index n = read_config(test_case.checkpoint, test_case.options).rescale_every;
  const Backend& kernels = run.get_fastest();
  const Model off = load_model(test_case.checkpoint, with_rescale_every({test_case.options.dtype}, 0));
  const Model on = with_scaled_epsilons(test_case.load_model(), n, -1);

  Forward unscaled(off, test_case.tokens, kernels,
                   {.weights = make_streaming_cache(), .progress = run.progress});
  Forward rescaled(on, test_case.tokens, kernels, {.weights = make_streaming_cache()});
  while (const std::optional<StageRows> expected = unscaled.next()) {
    const Stage& stage = *expected->stage;
    const Index k = get_scale_exponent(stage, n);
    const Matrix other = rescaled.next().value().value;
    const auto mismatch =
        find_first_mismatch(stage.name, expected->value, scale_by_power(kernels, Format::fp32, other, k));
    run.result.compared += other.size();
    if (!mismatch) continue;

    bool is_explained = false;
    if (k > 0) {
      Evaluator parts(kernels, unscaled, test_case.tokens);
      for (const Expr& node : sort_topologically(stage.formula)) {
        const bool is_weight = stage.formula->is_linear_map() && node == stage.formula->args[1];
        if (is_explained || !(is_weight || (node->has_token_axis() && node->is_rounded()))) continue;
        is_explained = touches_limits(
            parts.evaluate(node, is_weight ? Range{0, node->row_count} : expected->rows), off.dtype, k);
      }
    }
    // An epsilon that leaves fp32's range cannot be compensated either.
    if (const auto* norm = std::get_if<op::Norm>(&on.stages[stage.index].formula->kind)) {
      is_explained = is_explained || (norm->epsilon < get_min_normal(Format::fp32) &&
                                      norm->epsilon != stage.formula->get<op::Norm>().epsilon);
    }
    if (!is_explained)
      run.record(mismatch, 0, &kernels,
                 "with rescaling on against off, though nothing underflows or overflows");
    run.add_count("stages that agree", stage.index);
    run.result.summary = format_text(
        "in {}, with epsilon compensated, on and off agree in every bit until {} underflows or overflows",
        get_name(off.dtype), stage.name);
    return;
  }
  run.add_count("stages that agree", std::ssize(off.stages));
  run.result.summary =
      format_text("in {}, with epsilon compensated, on and off agree in every bit of all {} stages",
                  get_name(off.dtype), off.stages.size());
}

void check_effects(CheckRun& run, const Case& test_case) {
  const RescaleEffects effects = measure_rescale_effects(test_case, run.get_fastest(), run.progress);
  for (const auto& [name, distance] : {std::pair("together", effects.together),
                                       {"epsilon alone", effects.epsilon},
                                       {"subnormal weights alone", effects.weights},
                                       {"subnormal activations alone", effects.activations}}) {
    run.add_metric(format_text("{}: largest logit difference", name), distance.largest);
    run.add_metric(format_text("{}: share of logits bit-equal", name), distance.equal_fraction());
  }
  // Where the subnormals change nothing, epsilon must account for all of the difference.
  const bool only_epsilon = effects.weights.largest == 0 && effects.activations.largest == 0;
  const bool is_in_range = test_case.load_model().dtype == Format::bf16;
  run.expect(!only_epsilon || !is_in_range || effects.together.squared_error == effects.epsilon.squared_error,
             "rescaling changes the logits by more than epsilon and the subnormals explain");
  run.result.summary = effects.together.count == 0
                           ? "no logit is finite both with rescaling on and with it off"
                           : format_text(
                                 "on against off moves logits by up to {:.2g}: epsilon alone {:.2g}, "
                                 "subnormal weights {:.2g}, subnormal activations {:.2g}",
                                 effects.together.largest, effects.epsilon.largest, effects.weights.largest,
                                 effects.activations.largest);
}

// The first rows of a matrix that rescaling divides, as loaded.
Matrix load_first_rows(const Case& test_case, Index layer, std::string_view name, Format dtype,
                       const Backend& kernels) {
  const Tensor& tensor = test_case.checkpoint.tensors.at(get_layer_tensor_name(layer, name));
  return kernels.cast(dtype, tensor.read_rows({0, std::min(kSampledRows, tensor.shape[0])}, tensor.shape[1]));
}

// Inference divides the weights in place, and training multiplies them back.
void check_round_trip(CheckRun& run, const Case& test_case) {
  const Config config = read_config(test_case.checkpoint, test_case.options);
  const Backend& kernels = run.get_fastest();
  Distance loss;
  Index zeroed = 0;
  for (Index layer = 0; layer < config.layer_count; ++layer) {
    const Index k = count_halvings(layer, config.rescale_every);
    for (const std::string_view name : kRescaledMatrices) {
      const Matrix stored = load_first_rows(test_case, layer, name, config.dtype, kernels);
      const Matrix divided = scale_by_power(kernels, config.dtype, stored, -k);
      const Matrix restored = scale_by_power(kernels, config.dtype, divided, k);
      run.record(find_first_mismatch(get_layer_tensor_name(layer, name), divided,
                                     scale_by_power(kernels, config.dtype, restored, -k)),
                 divided.size(), &kernels, "when divided a second time");
      for_each_difference(stored, restored, [&](Index r, Index c) {
        zeroed += restored.get(r, c) == 0 ? 1 : 0;
        run.expect(std::abs(stored.get(r, c)) < std::ldexp(get_min_normal(config.dtype), static_cast<int>(k)),
                   "a weight of {} lost bits without becoming subnormal", stored.get(r, c));
      });
      if (k > 0) loss.add(stored, restored);
    }
  }
  run.add_count("divided weights examined", loss.count);
  run.add_count("weights that lose bits", loss.count - loss.equal);
  run.add_count("weights that become zero", zeroed);
  if (loss.count > 0) run.add_metric("relative RMS error", loss.relative_rms());
}

void check_quantized(CheckRun& run, const Case& test_case) {
  namespace bnb = bitsandbytes;
  const Config config = read_config(test_case.checkpoint, test_case.options);
  const Backend& kernels = run.get_fastest();
  const Index k = count_halvings(config.layer_count - 1, config.rescale_every);
  const Matrix weights =
      load_first_rows(test_case, config.layer_count - 1, kRescaledMatrices[0], Format::fp16, kernels);
  const auto report = [&](std::string_view name, const Matrix& decoded, Index exponent) {
    Distance error;
    error.add(weights, scale_by_power(kernels, Format::fp32, decoded, exponent));
    run.add_metric(format_text("{}: relative RMS weight error", name), error.relative_rms());
  };

  bnb::Int8Matrix int8 = bnb::Int8Matrix::encode(weights);
  const Matrix before = int8.decode();
  for (float& scale : int8.row_scales) scale = std::ldexp(scale, -static_cast<int>(k));
  run.record(
      find_first_mismatch("Int8 weights", before, scale_by_power(kernels, Format::fp32, int8.decode(), k)),
      before.size(), &kernels, "after SCB is divided");
  report("Int8", before, 0);
  report("Int8, rescaled", int8.decode(), k);

  const Matrix nf4 = kernels.cast(Format::fp16, bnb::through_4_bits(weights, bnb::nf4_map(), {}));
  const Matrix divided = scale_by_power(kernels, Format::fp16, nf4, -k);
  report("NF4", nf4, 0);
  report("NF4 with nested scales", bnb::through_4_bits(weights, bnb::nf4_map(), bnb::dynamic_map()), 0);
  report("NF4, rescaled and encoded as NF4 again", bnb::through_4_bits(divided, bnb::nf4_map(), {}), k);
  report("NF4, rescaled as the official code does, into nested FP4",
         bnb::through_4_bits(divided, bnb::fp4_map(), bnb::dynamic_map()), k);
}

}  // namespace

void add_rescale_proof(Checks& checks, const std::string& name, const CaseSource& source) {
  for (const auto& [part, check] : {std::pair("equivalence", &check_equivalence),
                                    {"effects", &check_effects},
                                    {"round-trip", &check_round_trip},
                                    {"quantized", &check_quantized}}) {
    checks.push_back({format_text("proof/rescale/{}/{}", part, name), [source, check = check](CheckRun& run) {
                        check(run, truncate_prompt(source(run.seed), kProofTokens));
                      }});
  }
}

}  // namespace ulpgate::rwkv6
