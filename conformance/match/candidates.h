#pragma once

#include <map>
#include <set>

#include "conformance/judge/port_trace.h"
#include "conformance/match/reading.h"

namespace ulpgate::match {

// A stage as a dump may hold it: one reading, or one for each part, side by side.
struct Candidate {
  std::vector<const Reading*> parts;
  // Σ|actual - expected| / Σ|expected|, on the sampled rows.
  double distance = kInfinity;

  // The same for every layout of the same elements.
  using Key = std::pair<std::string_view, Index>;
  [[nodiscard]] Key get_key() const { return {parts[0]->tensor.name, parts[0]->offset}; }
};

// Finds the readings that are near a stage's expected values, by the last few tokens. Rows count from the
// first token that is not padding, and a key axis covers the keys of those rows alone.
class CandidateIndex {
 public:
  // All three must outlive it.
  CandidateIndex(const Model& model, const Tensors& tensors, const Prompt& prompt);

  [[nodiscard]] Range get_sampled_rows(const Stage& stage) const;
  [[nodiscard]] Matrix read(const Stage& stage, const Candidate& candidate, Range rows) const;
  [[nodiscard]] double measure_distance(const Stage& stage, const Candidate& candidate,
                                        const Matrix& expected) const;

  // Of the stage, or of its first part.
  bool has_readings(const Stage& stage);
  const std::vector<Reading>& list_readings(const Stage& stage);
  // From the nearest. The taken ones are left out, unless they equal `expected`.
  // None are returned if all are far beyond `max_distance`.
  std::vector<Candidate> find_nearest(const Stage& stage, const Matrix& expected, std::size_t count,
                                      double max_distance);
  // Those whose magnitude is the most alike, or that are a multiple of it: a wrong weight leaves no more.
  std::vector<Candidate> find_similar(const Stage& stage, const Matrix& expected, std::size_t count);

  void take(const Candidate& candidate);
  [[nodiscard]] bool is_taken(const Candidate& candidate) const {
    return taken_.contains(candidate.get_key());
  }
  void release_all() { taken_.clear(); }

 private:
  // The readings that fit targets of one kind, each with a few of its values.
  struct Group {
    std::vector<Reading> readings;
    std::vector<std::pair<Index, Index>> cells;  // rows and columns of the sample
    std::vector<std::vector<float>> fingerprints;
  };

  const Group& get_group(const Target& target, std::size_t part_index);
  std::vector<Candidate> rank(
      const Target& target, std::size_t part_index, const Matrix& expected, std::size_t count,
      const std::function<double(std::span<const float>, std::span<const float>)>& score);

  const Model& model_;
  const Tensors& tensors_;
  const Prompt& prompt_;
  std::map<std::tuple<std::string, std::size_t, Index, Index>, Group> groups_;
  std::set<Candidate::Key> taken_;
};

}  // namespace ulpgate::match
