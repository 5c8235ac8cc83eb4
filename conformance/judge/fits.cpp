#include "conformance/judge/fits.h"

#include <cmath>
#include <numeric>
#include <ranges>
#include <set>

#include "conformance/comparison.h"
#include "core/formulas.h"
#include "core/layout.h"
#include "core/text.h"

namespace ulpgate::judge {
namespace {

constexpr std::size_t kMaxFittedNodeCount = 12;

Fault make_fitted_fault(std::string name, std::string description, FaultRewrite rewrite) {
  return {std::move(name), std::move(description), Verdict::wrong, std::move(rewrite)};
}

// Faults are applied to a stage's formula after its absent inputs are inlined, so nodes keep their identity.
FaultRewrite at_node(const Expr& target, const Expr& replacement) {
  return at_nodes(
      [=](const FormulaSite&, const Expr& node) { return node == target ? replacement : Expr(); });
}

Fault make_scaled_result(double factor) {
  const double exponent = std::log2(factor);
  const bool is_power = exponent == std::round(exponent) && exponent != 0;
  return make_fitted_fault(
      is_power ? "off-by-a-power-of-two" : "scaled-result",
      format_text("the result is {} times what it should be",
                  is_power ? format_text("2^{}", exponent) : format_text("{:.5g}", factor)),
      [factor](const FormulaSite& site) {
        const Expr& formula = site.formula;
        return Rounding{formula->format}(
            (formula->is_rounded() ? formula.with_format(Format::fp32) : formula) * constant(factor));
      });
}

Fault make_other_epsilon(double epsilon, double original) {
  return make_fitted_fault("another-epsilon",
                           format_text("the norm's epsilon is near {:.3g}, not {:.3g}", epsilon, original),
                           at_kind<op::Norm>([epsilon](const FormulaSite&, const Expr& node) {
                             return node.with_kind(op::Norm{static_cast<float>(std::max(0.0, epsilon)),
                                                            node->get<op::Norm>().is_centered});
                           }));
}

std::string describe_step(const Expr& node) {
  constexpr std::size_t kMaxLength = 60;
  const std::string text = to_text(node);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

}  // namespace

std::optional<double> fit_parameter(const StageContext& context, const Region& sample, const Matrix& actual,
                                    const Matrix& scale, const std::function<Fault(double)>& make_fault,
                                    double initial) {
  constexpr int kMaxStepCount = 12;
  constexpr double kMinExplainedFraction = 0.05;
  const auto evaluate_at = [&](double parameter) {
    const Expr formula = context.apply_fault(make_fault(parameter));
    return context.evaluate(context.ideal.operators(), formula ? formula : context.site.formula, sample);
  };
  // Constants are fp32, so the finite difference is taken between two such numbers.
  double parameter = static_cast<float>(initial);
  for (int step_index = 0; step_index < kMaxStepCount; ++step_index) {
    const double neighbor = static_cast<float>(parameter == 0 ? 1e-9 : parameter * (1 + 0x1p-10));
    const Matrix here = evaluate_at(parameter);
    const Matrix there = evaluate_at(neighbor);
    double projection = 0;
    double signal = 0;
    double error = 0;
    for (Index r = 0; r < here.rows(); ++r) {
      for (Index c = 0; c < here.cols(); ++c) {
        const double e = (actual.get(r, c) - here.get(r, c)) / scale.get(r, c);
        const double d = (there.get(r, c) - here.get(r, c)) / scale.get(r, c);
        if (!std::isfinite(e + d)) continue;
        projection += e * d;
        signal += d * d;
        error += e * e;
      }
    }
    const double explained = projection * projection / (signal * error);
    if (step_index == 0 && !(explained > kMinExplainedFraction)) return std::nullopt;
    if (!(explained > 1e-4)) break;
    parameter = static_cast<float>(parameter + (neighbor - parameter) * projection / signal);
    if (!std::isfinite(parameter)) return std::nullopt;
  }
  return parameter;
}

std::vector<double> list_roundings(double value) {
  std::vector<double> values;
  for (const int digit_count : {1, 2, 3, 4, 9}) {
    const double unit = std::pow(10.0, std::floor(std::log10(std::abs(value))) + 1 - digit_count);
    values.push_back(value == 0 ? 0 : std::round(value / unit) * unit);
  }
  values.erase(std::ranges::unique(values).begin(), values.end());
  return values;
}

void add_constant_fits(const BlockMeasurement& block, std::vector<Fault>& fits) {
  const StageContext& context = block.context;
  const Expr& formula = context.site.formula;
  const Matrix scale = block.get_sample_scale();
  const auto add_fit = [&](const std::function<Fault(double)>& make_fault, double initial) {
    const std::optional<double> fitted =
        fit_parameter(context, block.sample, block.sampled_actual, scale, make_fault, initial);
    for (const double value : fitted ? list_roundings(*fitted) : std::vector<double>())
      fits.push_back(make_fault(value));
  };

  for (std::size_t fitted_count = 0; const Expr& node : sort_topologically(formula)) {
    const std::optional<double> original = match_constant(node);
    if (!original || *original == 0 || !std::isfinite(*original) || fitted_count++ >= kMaxFittedNodeCount)
      continue;
    add_fit(
        [&](double value) {
          return make_fitted_fault(
              "another-constant",
              format_text("the formula's constant {:.5g} is near {:.5g} instead", *original, value),
              at_node(node, constant(value)));
        },
        *original);
  }
  if (const int exponent = fit_exponent(block.sampled_contract, block.sampled_actual))
    fits.push_back(make_scaled_result(power_of_two(exponent)));
  add_fit(make_scaled_result, 1);

  // An epsilon is one number for all inputs, so one that is known is not fitted again.
  const Expr norm = find_node(formula, &Node::is<op::Norm>);
  if (!norm || context.search.known != nullptr) return;
  const double epsilon = norm->get<op::Norm>().epsilon;
  // The epsilons that people use, and the contract's own as a rescaled stream would see it.
  std::set<double> candidates = {0,    1e-12, 1e-8,    0x1p-23, 1e-6,   1e-5,
                                 1e-4, 64e-5, 0x1p-10, 1e-3,    0x1p-7, 1e-2};
  for (int k = -5; k <= 5; ++k) candidates.insert(std::ldexp(epsilon, 2 * k));
  for (const double candidate : candidates) fits.push_back(make_other_epsilon(candidate, epsilon));
  add_fit([&](double value) { return make_other_epsilon(value, epsilon); }, epsilon);
}

void add_narrowed_steps(const StageContext& context, std::vector<Fault>& fits) {
  const Format dtype = context.site.dtype;
  if (!is_16_bit(dtype)) return;
  const auto add = [&](std::string name, const std::string& subject, const Expr& node,
                       const Expr& replacement) {
    fits.push_back(make_fitted_fault(std::move(name),
                                     format_text("{} rounded to {}", subject, get_name(dtype)),
                                     at_node(node, replacement)));
  };
  // A step that has a name of its own goes before its operands.
  for (std::size_t step_count = 0;
       const Expr& node : sort_topologically(context.site.formula) | std::views::reverse) {
    if (match_rope_angles(node)) {
      const Expr positions = round_trip(dtype, node->args[0]);
      const Expr frequencies = round_trip(dtype, node->args[1]);
      const Expr both = node.with_args({positions, frequencies});
      add("rope-positions-in-16-bits", "RoPE's positions are", node, node.with_arg(0, positions));
      add("rope-frequencies-in-16-bits", "RoPE's frequencies are", node, node.with_arg(1, frequencies));
      add("rope-phase-in-16-bits", "RoPE's positions and frequencies are", node, both);
      add("rope-phase-in-16-bits", "RoPE's positions, frequencies and angles are", node,
          round_trip(dtype, both));
    } else if (node->format == Format::fp32 && !node->is_summary() &&
               (node->has_token_axis() || node->row_count == 1) && step_count++ < 2 * kMaxFittedNodeCount) {
      add("step-in-16-bits", describe_step(node) + " is", node, round_trip(dtype, node));
    }
  }
  const Expr& formula = context.site.formula;
  if (is_16_bit(formula->format) && formula->is_rounded()) {
    const Format other = formula->format == Format::bf16 ? Format::fp16 : Format::bf16;
    fits.push_back(make_fitted_fault(
        "through-another-format", format_text("the result is rounded to {} first", get_name(other)),
        at_node(formula, Rounding{formula->format}(formula.with_format(other)))));
  }
}

void add_channel_order(const BlockMeasurement& block, std::vector<Fault>& fits) {
  constexpr Index kMinRowCount = 8;  // with fewer, some channel fits by chance
  constexpr Index kMaxChannelCount = 1 << 15;
  constexpr double kMaxRelativeError = 0.05;
  const Index channel_count = block.actual.cols();
  if (!block.context.site.formula->is_linear_map() || block.rows.size() < kMinRowCount ||
      channel_count > kMaxChannelCount)
    return;
  const Range rows{std::max<Index>(0, block.rows.size() - 2 * kMinRowCount), block.rows.size()};
  const auto read_channels = [&](const Matrix& values) {
    return block.context.kernels.cast(Format::fp32, transpose_matrix(values.slice_rows(rows)));
  };
  const Matrix expected = read_channels(block.contract);
  const Matrix actual = read_channels(block.actual);
  std::vector<Index> sources;
  std::vector<bool> is_used(channel_count);
  for (Index channel = 0; channel < channel_count; ++channel) {
    const std::span values(actual.at<float>(channel), rows.size());
    double least = kMaxRelativeError * kMaxRelativeError *
                   std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    std::optional<Index> nearest;
    for (Index other = 0; other < channel_count; ++other) {
      double error = 0;
      for (Index r = 0; r < rows.size() && error <= least; ++r)
        error += std::pow(values[r] - *expected.at<float>(other, r), 2);
      if (!is_used[other] && (nearest ? error < least : error <= least))
        std::tie(least, nearest) = std::pair(error, other);
    }
    if (!nearest) return;
    is_used[*nearest] = true;
    sources.push_back(*nearest);
  }
  const auto moved = std::ranges::mismatch(sources, std::views::iota(Index{0})).in1;
  if (moved == sources.end()) return;
  fits.push_back(
      make_fitted_fault("weight-rows-permuted",
                        format_text("the weight's rows are permuted: channel {} has the values of channel {}",
                                    moved - sources.begin(), *moved),
                        [sources](const FormulaSite& site) {
                          return site.formula->is_linear_map() && site.formula->width == std::ssize(sources)
                                     ? select_columns(site.formula, sources)
                                     : Expr();
                        }));
}

void add_state_reset(const BlockMeasurement& block, const BoundViolations& violations,
                     std::vector<Fault>& fits) {
  const Expr recurrence = find_node(block.context.site.formula, &Node::is<op::Wkv>);
  if (!recurrence || violations.empty()) return;
  const Index length = std::ranges::min(violations.elements, {}, &Element::row).row;
  if (length == 0) return;
  // A chunk's last token leaves no state if its decay and its own contribution vanish. The latter still
  // reaches its output through the bonus, so a second recurrence with no memory supplies that.
  const Expr keeps = literal("keeps_state",
                             Matrix::generate(Format::fp32, block.context.rows.end, 1,
                                              [&](Index t, Index) { return (t + 1) % length == 0 ? 0 : 1; }),
                             {kTokenAxis, 1, 1});
  const Expr& key = recurrence->args[op::Wkv::key];
  const Expr within_chunk = recurrence.with_arg(op::Wkv::key, to_fp32(key * keeps))
                                .with_arg(op::Wkv::decay, to_fp32(recurrence->args[op::Wkv::decay] * keeps));
  const Expr lost_key = to_fp32(key * to_fp32(constant(1) - keeps));
  const Expr weight = to_fp32(sum(
      to_fp32(to_fp32(recurrence->args[op::Wkv::receptance] * recurrence->args[op::Wkv::bonus]) * lost_key)));
  fits.push_back(make_fitted_fault(
      "state-not-carried",
      format_text("the state starts from zero again after every {}", format_count(length, "token")),
      at_node(recurrence,
              to_fp32(within_chunk + to_fp32(unsqueeze(weight, -1) * recurrence->args[op::Wkv::value])))));
}

std::optional<Fault> find_decay_overflow(const BlockMeasurement& block) {
  const Expr recurrence = find_node(block.context.site.formula, &Node::is<op::Wkv>);
  // Extreme inputs can overflow in other ways, so they only confirm this cause.
  const bool is_evidence =
      block.context.search.known != nullptr || get_max_magnitude(block.contract) < 0x1p32;
  if (!recurrence || !is_evidence || std::isfinite(get_max_magnitude(block.actual))) return std::nullopt;
  const Matrix decay =
      block.context.evaluate(block.context.ideal.operators(), recurrence->args[op::Wkv::decay], {block.rows});
  const Index size = recurrence->shape[2];
  const auto explains = [&](Index chunk_length) {
    bool is_consistent = true;
    for (Index head = 0; head < recurrence->shape[1]; ++head) {
      const Range cols = get_block(head, size);
      bool has_overflowed = false;
      for_each_block({0, decay.rows()}, chunk_length, [&](Range chunk) {
        // The reciprocal of the cumulative decay times a key overflows between e^80 and e^89.
        double least_logarithm = 0;
        for (Index c = cols.begin; c < cols.end; ++c) {
          double logarithm = 0;
          for (Index t = chunk.begin; t + 1 < chunk.end; ++t) logarithm += std::log(decay.get(t, c));
          least_logarithm = std::min(least_logarithm, logarithm);
        }
        const auto is_finite = [&](const Matrix& x) {
          return std::isfinite(get_max_magnitude(x.slice_rows(chunk).slice_cols(cols)));
        };
        const bool overflows = !is_finite(block.actual);
        if (!has_overflowed && is_finite(block.contract))
          is_consistent = is_consistent && (overflows ? least_logarithm < -80 : least_logarithm > -89);
        has_overflowed = has_overflowed || overflows;
      });
    }
    return is_consistent;
  };
  const auto lengths = {16, 32, 64, 128};
  if (std::ranges::none_of(lengths, explains)) return std::nullopt;
  return make_fitted_fault(
      "chunk-decay-overflow",
      "the result is NaN or infinite in just those chunks where 1 / (the cumulative decay) overflows fp32",
      nullptr);
}

}  // namespace ulpgate::judge
