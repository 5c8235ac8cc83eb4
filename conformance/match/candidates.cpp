#include "conformance/match/candidates.h"

#include <cmath>
#include <ranges>

#include "core/layout.h"
#include "core/random.h"

namespace ulpgate::match {
namespace {

constexpr Index kFingerprintSize = 64;

double get_mean_magnitude(std::span<const float> values) {
  double sum = 0;
  for (const float value : values) sum += std::isfinite(value) ? std::abs(value) : 0;
  return sum / static_cast<double>(values.size());
}

// A value that only one has finite counts as the mean magnitude, so a few NaN do not hide a match.
double compute_distance(std::span<const float> actual, std::span<const float> expected) {
  double sum = 0;
  double non_finite_count = 0;
  for (const auto& [a, e] : std::views::zip(actual, expected)) {
    if (std::isfinite(a) && std::isfinite(e)) sum += std::abs(double{a} - e);
    if (std::isfinite(a) != std::isfinite(e)) ++non_finite_count;
  }
  return ((sum == 0 ? 0 : sum / get_mean_magnitude(expected)) + non_finite_count) /
         static_cast<double>(actual.size());
}

double compute_dissimilarity(std::span<const float> actual, std::span<const float> expected) {
  const double ratio = get_mean_magnitude(actual) / get_mean_magnitude(expected);
  std::vector<float> scaled(actual.size());
  std::ranges::transform(actual, scaled.begin(),
                         [&](float value) { return static_cast<float>(value / ratio); });
  // Zeros and NaN have no magnitude, and are common faults.
  return ratio > 0 && std::isfinite(ratio)
             ? std::min(std::abs(std::log(ratio)), compute_distance(scaled, expected))
             : 0;
}

// The columns of a row, among those of `rows`, that a reader could use: neither masked keys nor padding.
std::vector<Range> list_used_columns(const Model& model, const Stage& stage, Range rows, Index row,
                                     Index width) {
  if (!stage.formula->has_key_axis())
    return {{0, width - (stage.tags.has_vocabulary_axis ? model.padding_row_count : 0)}};
  const Range keys = stage.formula->get_attention(rows).keys();
  std::vector<Range> runs;
  for (Index first = 0; first < width; first += keys.size())
    runs.push_back(stage.formula->get_attention({row, row + 1}).keys().shifted(first - keys.begin));
  return runs;
}

}  // namespace

CandidateIndex::CandidateIndex(const Model& model, const Tensors& tensors, const Prompt& prompt)
    : model_(model), tensors_(tensors), prompt_(prompt) {}

Range CandidateIndex::get_sampled_rows(const Stage& stage) const {
  constexpr Index kMinValueCount = 256;
  const Index end = prompt_.kept.size();
  const Index count =
      stage.tags.is_head ? 1 : std::clamp<Index>(kMinValueCount / stage.formula->width, 2, 32);
  return {stage.formula->is_summary() ? 0 : std::max<Index>(0, end - count), end};
}

Matrix CandidateIndex::read(const Stage& stage, const Candidate& candidate, Range rows) const {
  std::vector<Matrix> parts;
  parts.reserve(candidate.parts.size() + 1);
  for (const Reading* reading : candidate.parts)
    parts.push_back(
        reading->read(stage.formula->is_summary() ? Range{0, 1} : rows.shifted(prompt_.kept.begin)));
  if (stage.formula->has_key_axis())
    return remap_key_range(parts[0], {0, std::ssize(prompt_.tokens)},
                           stage.formula->get_attention(rows).keys().shifted(prompt_.kept.begin));
  if (stage.tags.has_vocabulary_axis)
    parts.push_back(Matrix::zeros(parts[0].format(), rows.size(), stage.formula->width - parts[0].cols()));
  return parts.size() == 1 ? parts[0] : concat_cols(parts);
}

double CandidateIndex::measure_distance(const Stage& stage, const Candidate& candidate,
                                        const Matrix& expected) const {
  const Range rows = get_sampled_rows(stage);
  const Matrix actual = read(stage, candidate, rows);
  std::array<std::vector<float>, 2> values;
  for (Index r = 0; r < expected.rows(); ++r) {
    for (const Range cols : list_used_columns(model_, stage, rows, rows.begin + r, expected.cols())) {
      const std::size_t size = values[0].size();
      for (std::vector<float>& list : values) list.resize(size + cols.size());
      actual.read(r, cols, &values[0][size]);
      expected.read(r, cols, &values[1][size]);
    }
  }
  return compute_distance(values[0], values[1]);
}

auto CandidateIndex::get_group(const Target& target, std::size_t part_index) -> const Group& {
  const Stage& stage = *target.stage;
  const Node& node = *stage.formula;
  const auto [entry, is_new] = groups_.try_emplace(
      {stage.role, part_index, target.get_width(), node.has_key_axis() ? node.band.window : 0});
  Group& group = entry->second;
  if (!is_new) return group;
  const Index token_count = std::ssize(prompt_.tokens);
  const Range rows = node.is_summary() ? Range{0, 1} : get_sampled_rows(stage);
  const Range keys = node.has_key_axis() ? node.get_attention(rows).keys() : Range{};
  for (Random random(0); std::ssize(group.cells) < kFingerprintSize;) {
    const Index row = random.below(rows.size());
    const std::vector<Range> runs =
        list_used_columns(model_, stage, rows, rows.begin + row,
                          node.has_key_axis() ? target.head_count * keys.size() : target.get_width());
    group.cells.emplace_back(row, random.run_in(runs[random.below(std::ssize(runs))], 1).begin);
  }
  const Index first_row = node.is_summary() ? 0 : prompt_.kept.begin + rows.begin;
  group.readings = match::list_readings(model_, target, token_count, tensors_);
  std::erase_if(group.readings, [&](const Reading& reading) { return !reading.rows.contains(first_row); });
  for (const Reading& reading : group.readings) {
    std::vector<Index> indices;
    for (auto [row, col] : group.cells) {
      if (node.has_key_axis())
        col = col / keys.size() * token_count + prompt_.kept.begin + keys.begin + col % keys.size();
      indices.push_back(reading.locate(first_row + row, col));
    }
    const auto [first, last] = std::ranges::minmax(indices);
    const Matrix values = reading.tensor.read_rows({first, last + 1}, 1);
    std::vector<float>& fingerprint = group.fingerprints.emplace_back();
    for (const Index index : indices) fingerprint.push_back(static_cast<float>(values.get(index - first, 0)));
  }
  return group;
}

bool CandidateIndex::has_readings(const Stage& stage) {
  const std::vector<Target> targets = list_targets(stage, std::ssize(prompt_.tokens));
  return !get_group(targets[0], 0).readings.empty() ||
         (targets.size() > 1 && !get_group(targets[1], 1).readings.empty());
}

const std::vector<Reading>& CandidateIndex::list_readings(const Stage& stage) {
  return get_group(list_targets(stage, std::ssize(prompt_.tokens))[0], 0).readings;
}

std::vector<Candidate> CandidateIndex::rank(
    const Target& target, std::size_t part_index, const Matrix& expected, std::size_t count,
    const std::function<double(std::span<const float>, std::span<const float>)>& score) {
  const Group& group = get_group(target, part_index);
  std::vector<float> fingerprint;
  fingerprint.reserve(kFingerprintSize);
  for (const auto& [row, col] : group.cells)
    fingerprint.push_back(static_cast<float>(expected.get(row, col)));
  std::vector<std::pair<double, const Reading*>> scores;
  for (const auto& [reading, values] : std::views::zip(group.readings, group.fingerprints))
    scores.emplace_back(score(values, fingerprint), &reading);
  std::ranges::make_heap(scores, std::greater());
  std::vector<Candidate> candidates;
  for (; candidates.size() < count && !scores.empty(); scores.pop_back()) {
    std::ranges::pop_heap(scores, std::greater());
    const auto [value, reading] = scores.back();
    if (value == 0 || !is_taken({{reading}})) candidates.push_back({{reading}, value});
  }
  return candidates;
}

std::vector<Candidate> CandidateIndex::find_nearest(const Stage& stage, const Matrix& expected,
                                                    std::size_t count, double max_distance) {
  const std::vector<Target> targets = list_targets(stage, std::ssize(prompt_.tokens));
  std::vector<Candidate> candidates = rank(targets[0], 0, expected, count, compute_distance);
  if (targets.size() == 1 && !candidates.empty() && candidates[0].distance > 8 * max_distance) return {};
  Candidate joined;
  for (Index i = 1, first = 0; i < std::ssize(targets); first += targets[i++].get_width()) {
    for (const Candidate& part :
         rank(targets[i], i, expected.slice_cols({first, first + targets[i].get_width()}), 1,
              compute_distance))
      joined.parts.append_range(part.parts);
  }
  const auto has_first_format = [&](const Reading* part) {
    return part->tensor.format() == joined.parts[0]->tensor.format();
  };
  if (targets.size() > 1 && joined.parts.size() + 1 == targets.size() &&
      std::ranges::all_of(joined.parts, has_first_format))
    candidates.push_back(joined);
  // The fingerprint's estimate will do for those that cannot be the nearest.
  const double limit = candidates.empty() ? 0 : 4 * candidates[0].distance + get_ulp(model_.dtype, 1);
  for (Candidate& candidate : candidates) {
    if (candidate.distance <= limit || candidate.parts.size() > 1)
      candidate.distance = measure_distance(stage, candidate, expected);
  }
  std::erase_if(candidates,
                [&](const Candidate& candidate) { return candidate.distance > 0 && is_taken(candidate); });
  std::ranges::stable_sort(candidates, {}, [&](const Candidate& candidate) {
    return std::tuple(candidate.distance, is_taken(candidate), !candidate.parts[0]->is_usual,
                      -candidate.parts[0]->rows.size());
  });
  candidates.resize(std::min(count, candidates.size()));
  return candidates;
}

std::vector<Candidate> CandidateIndex::find_similar(const Stage& stage, const Matrix& expected,
                                                    std::size_t count) {
  std::vector<Candidate> candidates =
      rank(list_targets(stage, std::ssize(prompt_.tokens))[0], 0, expected, count, compute_dissimilarity);
  for (Candidate& candidate : candidates) candidate.distance = kInfinity;
  return candidates;
}

void CandidateIndex::take(const Candidate& candidate) {
  for (const Reading* reading : candidate.parts) taken_.emplace(reading->tensor.name, reading->offset);
}

}  // namespace ulpgate::match
