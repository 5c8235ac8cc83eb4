#include "conformance/validate/difference.h"

#include <cmath>
#include <numeric>
#include <set>

#include "conformance/validate/approximation.h"
#include "conformance/validate/relation.h"
#include "core/parallel.h"
#include "core/progress.h"
#include "core/random.h"
#include "core/text.h"
#include "files/quantized/quantization.h"
#include "files/strided.h"
#include "kernels/rounding.h"

namespace ulpgate {
namespace {

Index get_width(const Tensor& tensor) {
  return std::max<Index>(1, tensor.shape.empty() ? 1 : tensor.shape.back());
}

struct Survey {
  // Over the pairs that are finite.
  double count = 0;
  double error_sum = 0;
  double squared_error = 0;
  double squared_source = 0;
  double product = 0;
  // Over the values that are further from the source's than the format allows.
  Index differing_count = 0;
  Index zero_count = 0;
  Index first = -1;
  std::vector<Index> rows = {};
  // Of the values, whatever their order.
  std::uint64_t digest = 0;
  std::uint64_t source_digest = 0;
};

Survey survey_values(const Tensor& exported, const Tensor& source) {
  const Quantization* quantization = exported.quantization.get();
  const Index unit = quantization != nullptr ? quantization->row_length : 1;
  const Format format = std::min(*exported.format(), Format::fp32);
  const Index width = get_width(exported);
  Survey survey;
  for_each_block({0, exported.size()}, choose_grain(unit, 1 << 17) * unit, [&](Range elements) {
    stop_if_interrupted();
    const std::vector<float> actual = read_floats(exported, elements);
    const std::vector<float> expected = read_floats(source, elements);
    std::vector<float> limits(expected.size());
    if (quantization != nullptr) quantization->bound_errors(elements.begin, expected, limits);
    for (Index i = 0; i < elements.size(); ++i) {
      const double rounded = kernels::round_nearest(format, expected[i]);
      const double error = static_cast<double>(actual[i]) - expected[i];
      survey.digest += Random(std::bit_cast<std::uint64_t>(static_cast<double>(actual[i]))).next();
      survey.source_digest += Random(std::bit_cast<std::uint64_t>(rounded)).next();
      if (std::isfinite(error)) {
        ++survey.count;
        survey.error_sum += error;
        survey.squared_error += error * error;
        survey.squared_source += static_cast<double>(expected[i]) * expected[i];
        survey.product += static_cast<double>(actual[i]) * expected[i];
      }
      if (quantization != nullptr ? std::abs(error) <= limits[i] : is_same_value(actual[i], rounded))
        continue;
      if (survey.differing_count++ == 0) survey.first = elements.begin + i;
      survey.zero_count += actual[i] == 0 ? 1 : 0;
      const Index row = (elements.begin + i) / width;
      if (survey.rows.empty() || survey.rows.back() != row) survey.rows.push_back(row);
    }
  });
  return survey;
}

// For each of the listed rows of `exported`, the nearest row of the source, and their relative distance.
std::vector<std::pair<double, Index>> find_nearest_rows(const Tensor& exported, const Tensor& source,
                                                        const std::vector<Index>& rows) {
  const Index width = get_width(exported);
  std::vector<std::pair<double, Index>> nearest(rows.size(), {kInfinity, -1});
  parallel_for_each(std::ssize(rows), 1, [&](Index k) {
    const std::vector<float> row = read_floats(exported, get_block(rows[k], width));
    const double norm = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    for_each_block({0, source.size() / width}, choose_grain(width, 1 << 17), [&](Range candidates) {
      const std::vector<float> values =
          read_floats(source, {candidates.begin * width, candidates.end * width});
      for (Index r = 0; r < candidates.size(); ++r) {
        const float distance =
            std::transform_reduce(row.begin(), row.end(), values.begin() + r * width, 0.0F, std::plus(),
                                  [](float a, float b) { return (a - b) * (a - b); });
        nearest[k] = std::min(nearest[k], {std::sqrt(distance / norm), candidates.begin + r});
      }
    });
  });
  return nearest;
}

// Unrelated rows are about 1.4 apart. Quantized values have no digest to compare, so a sample of rows
// decides.
std::string describe_moved_rows(const Tensor& exported, const Tensor& source, const Survey& survey) {
  constexpr Index kSampleCount = 8;
  constexpr double kMaxDistance = 0.5;
  if (exported.shape.size() < 2 || survey.rows.size() < 2) return "";
  std::vector<Index> sample;
  const Index count = std::min(kSampleCount, std::ssize(survey.rows));
  sample.reserve(count);
  for (Index k = 0; k < count; ++k) sample.push_back(survey.rows[k * std::ssize(survey.rows) / count]);
  const auto nearest = find_nearest_rows(exported, source, sample);
  std::set<Index> origins;
  for (Index k = 0; k < count; ++k) {
    if (!(nearest[k].first < (exported.quantization ? kMaxDistance : 0x1p-7)) ||
        nearest[k].second == sample[k] || !origins.insert(nearest[k].second).second)
      return "";
  }
  return format_text("row {} is the source's row {}", sample[0], nearest[0].second);
}

// Empty if there is none.
std::string find_transformation(const Tensor& exported, const Tensor& source, const Survey& survey) {
  const auto explains = [&](const Tensor& expected) {
    return measure_approximation(exported, expected).has_value();
  };
  if (source.shape.size() == 2) {
    // Each block of a transposed view reads all of its source.
    const Tensor stored = source.quantization ? Tensor::from_matrix("", source.shape, source.read()) : source;
    if (explains(make_strided_view(stored, "", stored.dtype, {source.shape[1], source.shape[0]},
                                   {1, source.shape[1]}, 0)))
      return "has the source's values in another order: it is transposed";
  }
  const bool has_same_values = !exported.quantization && survey.digest == survey.source_digest;
  const std::string moved_rows =
      has_same_values || exported.quantization ? describe_moved_rows(exported, source, survey) : "";
  if (has_same_values)
    return "has the source's values in another order" + (moved_rows.empty() ? "" : ": " + moved_rows);
  if (!moved_rows.empty())
    return "has rows of the source in another order, in each of a sample of those that differ: " + moved_rows;

  // One value fits any factor or offset.
  if (exported.size() < 4) return "";
  const int digit_count = exported.quantization ? 3 : 4;
  const auto factor = static_cast<float>(survey.product / survey.squared_source);
  const auto offset = static_cast<float>(survey.error_sum / survey.count);
  // A transformation must explain far more than rounding does, or the fit is to noise.
  const auto explains_most = [&](const Tensor& expected) {
    const std::optional<double> error = measure_approximation(exported, expected);
    return error && *error * *error < 0.5 * survey.squared_error / survey.squared_source *
                                          std::max(1.0, 1.0 / (factor * factor));
  };
  if (explains_most(transform_tensor(source, [=](Index, float value) { return factor * value; })))
    return format_text("is the source's tensor times {:.{}g}", factor, digit_count);
  if (explains_most(transform_tensor(source, [=](Index, float value) { return offset + value; })))
    return format_text("is the source's tensor {} {:.{}g}", offset < 0 ? "minus" : "plus", std::abs(offset),
                       digit_count);
  return "";
}

}  // namespace

Difference describe_difference(const Tensor& exported, const Tensor& source, bool seeks_transformation) {
  constexpr std::size_t kMaxListedLength = 40;
  const Survey survey = survey_values(exported, source);
  const double error =
      survey.squared_error == 0 ? 0 : std::sqrt(survey.squared_error / survey.squared_source);
  const bool is_zeroed = survey.zero_count == survey.differing_count;
  if (seeks_transformation && !is_zeroed) {
    if (std::string found = find_transformation(exported, source, survey); !found.empty())
      return {std::move(found), error, true};
  }
  std::string text = format_text(
      "{} of {} values {}", survey.differing_count, exported.size(),
      is_zeroed               ? "are zero, unlike the source's"
      : exported.quantization ? format_text("differ by more than {} allows", exported.quantization->name)
                              : "differ");
  if (const std::string rows = format_ranges(survey.rows);
      exported.shape.size() > 1 && rows.size() <= kMaxListedLength &&
      std::ssize(survey.rows) < exported.size() / get_width(exported))
    text += format_text(", in row{} {}", survey.rows.size() > 1 ? "s" : "", rows);
  if (error > 0 && std::isfinite(error))
    text += format_text("; the RMS error is {:.2g} of the source's RMS", error);
  if (survey.first >= 0) {
    text += format_text("; the first, at {}, is {:.9g} where the source has {:.9g}",
                        describe(unravel_index(survey.first, exported.shape)),
                        read_floats(exported, get_block(survey.first, 1))[0],
                        read_floats(source, get_block(survey.first, 1))[0]);
  }
  return {text, error};
}

}  // namespace ulpgate
