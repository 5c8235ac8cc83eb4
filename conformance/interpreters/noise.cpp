#include "conformance/interpreters/noise.h"

#include <numbers>
#include <ranges>

#include "core/random.h"
#include "kernels/rounding.h"

namespace ulpgate {
namespace {

constexpr double kUnitRoundoff = 0x1p-24;

// Writes values / scale, for a scale that leaves each with the 4 significant bits of an fp8 code; or returns
// 0.
double recover_fp8_codes(std::span<const double> values, std::span<float> codes) {
  constexpr ValueSet kCodes{4, -100, 100, 0x1p101};
  const double largest = std::abs(std::ranges::max(values, {}, [](double value) { return std::abs(value); }));
  const auto fits = [&](double scale) {
    for (const auto& [value, code] : std::views::zip(values, codes)) {
      code = static_cast<float>(kernels::round_nearest(kCodes, value / scale));
      if (!(std::abs(code * scale - value) <= 0x1p-20 * std::abs(value))) return false;
    }
    return true;
  };
  if (fits(1)) return 1;
  // The largest code is 448 if the scale was chosen for these values. A power of two changes nothing.
  for (const double code : {448, 480, 416, 384, 352, 320, 288, 256}) {
    if (fits(largest / code)) return largest / code;
  }
  return 0;
}

// The rows of an operand as fp8 codes, with a scale for each run between two promotions.
struct Fp8Rows {
  Fp8Rows(std::span<const double> values, Index depth, Index run_length) : codes(values.size()) {
    for_each_block({0, std::ssize(values)}, depth, [&](Range row) {
      for_each_block(row, run_length, [&](Range run) {
        scales.push_back(recover_fp8_codes(values.subspan(run.begin, run.size()),
                                           std::span(codes).subspan(run.begin, run.size())));
      });
    });
  }

  std::vector<float> codes;
  std::vector<double> scales;
};

// Replaces the products, if both operands are fp8 codes times scales.
void replay_fp8_products(const Accumulator& accumulator, std::span<const double> x,
                         std::span<const double> weight, Index depth, std::span<double> products) {
  constexpr int kMinExponent = -100;  // the scales hide which codes are subnormal
  const Index run_length = accumulator.promotion_interval > 0 ? accumulator.promotion_interval : depth;
  const Fp8Rows left(x, depth, run_length);
  const Fp8Rows right(weight, depth, run_length);
  if (std::ranges::contains(left.scales, 0.0) || std::ranges::contains(right.scales, 0.0)) return;
  const Index run_count = ceil_div(depth, run_length);
  const Index output_count = std::ssize(weight) / depth;
  for (Index i = 0; i < std::ssize(products); ++i) {
    const Index row = i / output_count;
    const Index col = i % output_count;
    products[i] = 0;
    for_each_block({0, depth}, run_length, [&](Range run) {
      const float sum = accumulator.add_products(
          std::span(left.codes).subspan(row * depth + run.begin, run.size()),
          std::span(right.codes).subspan(col * depth + run.begin, run.size()), kMinExponent, 0);
      products[i] += sum * left.scales[row * run_count + run.begin / run_length] *
                     right.scales[col * run_count + run.begin / run_length];
    });
  }
}

std::vector<double> square_all(std::vector<double> values) {
  for (double& value : values) value *= value;
  return values;
}

}  // namespace

Noise::Noise(const NoiseModel& model, std::uint64_t seed, double amplitude)
    : model_(model), key_(Random(seed).next()), amplitude_(amplitude) {}

double Noise::draw(double value, std::uint64_t stream) const {
  // Without the sign, so that x and -x err symmetrically.
  const std::uint64_t bits =
      Random((std::bit_cast<std::uint64_t>(std::abs(value)) ^ key_) + (stream << 56)).next();
  return std::copysign(amplitude_, value) * 0x1p-31 * static_cast<std::int32_t>(bits);
}

void Noise::add_rounding_errors(const ValueSet& target, Row& values) const {
  const double half_step = power_of_two(-target.precision);
  const double min_normal = power_of_two(target.min_exponent);
  for (double& value : values) {
    const double binade = std::bit_cast<double>(std::bit_cast<std::uint64_t>(value) & 0x7ffULL << 52);
    const double rounded = kernels::round_nearest(target, value);
    // Anything that is subnormal in fp32 may be flushed.
    const double error = std::max(std::max(binade, min_normal) * half_step, binade < 0x1p-126 ? 0x1p-126 : 0);
    if (rounded != value && std::isfinite(value)) value += error * draw(value, target.precision);
  }
}

double Noise::draw_sum_error(double sum, double term_norm, Index term_count) const {
  const auto n = static_cast<double>(term_count);
  const double key = sum + term_norm;
  const double normal = draw(key, 1) + draw(key, 2) + draw(key, 3);
  return std::isfinite(key) && term_count > 1
             ? normal * kUnitRoundoff * (std::sqrt(n) + n / 16) * (std::abs(sum) + term_norm)
             : 0;
}

Matrix Noise::elements(Format /*format*/, Index rows, Index cols) const { return {Format::fp64, rows, cols}; }

void Noise::write(const Matrix& y, Index row, Index first, const Row& values) const {
  std::ranges::copy(values, y.at<double>(row, first));
}

void Noise::round(Format format, Row& values) const {
  if (amplitude_ > 0 && format != Format::fp64) add_rounding_errors(get_value_set(format), values);
}

void Noise::round_step(const Step& step, const Row& operand, Row& values) const {
  using enum Scalar;
  constexpr std::array kExact = {negate, max, floor, rint, binade};
  if (amplitude_ == 0 || std::ranges::contains(kExact, step.op)) return;
  // The error of a function of 1 + erf or of 2·sigmoid - 1 is absolute, and exp often rounds x·log2(e) first.
  const bool is_gated = step.op == gelu || step.op == gelu_tanh;
  const bool is_exponential = step.op == exp || step.op == sigmoid || step.op == silu;
  const bool is_absolute =
      step.op == tanh || step.op == erf || step.op == sin || step.op == cos || step.op == log;
  if (is_16_bit(step.format) || step.op == cast) round(step.format, values);
  for (std::size_t i = 0; i < values.size() && step.op != cast; ++i) {
    const double argument = std::abs(operand[i]);
    // A power of two scales exactly. Noise there would move a quantizer's ties, which no implementation does.
    const bool has_same_fraction =
        (std::bit_cast<std::uint64_t>(values[i]) ^ std::bit_cast<std::uint64_t>(argument)) << 12 == 0;
    if ((step.op == multiply || step.op == divide) && has_same_fraction && std::abs(values[i]) >= 0x1p-120)
      continue;
    double magnitude = std::abs(values[i]);
    if (is_gated) magnitude += std::min(argument, 32.0);
    if (is_exponential && (step.op == exp || operand[i] < 0)) magnitude *= 1 + argument;
    if (is_absolute && operand[i] != 0) magnitude += 1;
    const double flushed = magnitude < 0x1p-120 && values[i] != 0 ? 0x1p-120 : 0;
    if (std::isfinite(magnitude))
      values[i] += (2 * std::numbers::sqrt3 * kUnitRoundoff * magnitude + flushed) * draw(values[i], 4);
  }
}

auto Noise::products(const Row& x, const Row& weight, Index depth, Format inputs) const -> Row {
  std::array operands = {x, weight};
  for (Row& operand : operands) {
    if (model_.operand_values && amplitude_ > 0) add_rounding_errors(*model_.operand_values, operand);
  }
  Row sums = PlainOperators::products(operands[0], operands[1], depth, inputs);
  if (model_.fp8_accumulator) replay_fp8_products(*model_.fp8_accumulator, x, weight, depth, sums);
  if (amplitude_ == 0) return sums;
  const Row squared = PlainOperators::products(square_all(std::move(operands[0])),
                                               square_all(std::move(operands[1])), depth, inputs);
  for (std::size_t i = 0; i < sums.size(); ++i)
    sums[i] += draw_sum_error(sums[i], std::sqrt(squared[i]), depth + 1);
  return sums;
}

Matrix Noise::sum(Format format, const Matrix& x, Index group) const {
  return map_groups(format, x, group, 1, [&](Row& values, Index, Index) {
    values = {total(values) + draw_sum_error(total(values), std::sqrt(squares(values)), group)};
  });
}

Matrix Noise::norm(Format format, const Matrix& x, const Norm& norm) const {
  return map_groups(format, x, norm.group, norm.group, [&](Row& values, Index, Index first) {
    const auto count = static_cast<double>(norm.group);
    const double sum =
        norm.centered ? total(values) + draw_sum_error(total(values), std::sqrt(squares(values)), norm.group)
                      : 0;
    const double mean = sum / count + get_nan_if_non_finite(values);
    for (double& value : values) value += 4 * kUnitRoundoff * std::abs(value) * draw(value, 5) - mean;
    const double squared = squares(values) + draw_sum_error(squares(values), 0, norm.group);
    const double scale = 1 / std::sqrt(squared / count + norm.epsilon);
    const Range cols{first, first + norm.group};
    const Row gain = norm.gain.empty() ? Row(norm.group, 1) : read(norm.gain, 0, cols);
    const Row bias = norm.bias.empty() ? Row(norm.group, 0) : read(norm.bias, 0, cols);
    for (Index i = 0; i < norm.group; ++i) values[i] = values[i] * scale * gain[i] + bias[i];
  });
}

Matrix Noise::softmax(Format format, const Matrix& scores, const Attention& attention) const {
  const Index key_count = attention.keys().size();
  const Matrix exact = PlainOperators::softmax(Format::fp64, scores, attention);
  return map_groups(format, exact, key_count, key_count, [&](Row& values, Index, Index) {
    const double factor = 1 + draw_sum_error(1, std::sqrt(squares(values)), key_count);
    // A probability p comes from an exponent of about log(p), which is rounded.
    for (double& value : values) {
      if (value > 0) value *= factor + 4 * kUnitRoundoff * (1 + std::abs(std::logb(value))) * draw(value, 6);
    }
  });
}

}  // namespace ulpgate
