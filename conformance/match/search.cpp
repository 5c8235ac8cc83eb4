#include "conformance/match/search.h"

#include <ranges>

#include "conformance/judge/context.h"
#include "core/evaluator.h"
#include "core/layout.h"

namespace ulpgate::match {
namespace {

constexpr std::size_t kNearestCount = 8;
constexpr std::size_t kNearCount = 4;       // candidates of each input that are tried together
constexpr std::size_t kSimilarCount = 128;  // of one input, when none is near
constexpr double kSmallDistance = 0.05;     // rounding over a span can reach it
constexpr double kMaxDistance = 0.5;
constexpr double kMaxOutputDistance = 1;  // that of zeros
constexpr double kMinGain = 3;            // by which an input must bring its reader nearer

class Search final : public StageSource {
 public:
  Search(const Model& model, std::span<const Index> tokens, CandidateIndex& index, const Progress& progress)
      : model_(model),
        tokens_(tokens),
        index_(index),
        progress_(progress),
        rounding_distance_(get_ulp(model.dtype, 1)),
        readers_(model.stages.size()) {
    for (const Stage& stage : model.stages) {
      for (const Index input : list_stage_inputs(stage.formula)) readers_[input].push_back(stage.index);
    }
  }

  // Each pass after the first also takes, where nothing fits better, the tensors that the last found nearest.
  SearchResult run(const std::map<Index, Candidate>& pinned) {
    constexpr int kMaxPassCount = 3;
    std::map<Index, Candidate> fallbacks;
    for (int pass = 0; pass < kMaxPassCount; ++pass) {
      run_pass(pinned, fallbacks);
      const std::map<Index, Candidate> found = list_fallbacks();
      if (found.empty()) break;
      fallbacks.insert_range(found);
    }
    return collect_result();
  }

  Matrix read(const Node& leaf, Range rows) override {
    const Stage& stage = model_.get_stage(leaf);
    Slot& slot = slots_[stage.index];
    if (slot.match) {
      const Matrix values =
          judge::narrow_if_exact(kernels_, index_.read(stage, *slot.match, rows), leaf.format);
      return values.format() == Format::fp64 ? kernels_.cast(Format::fp32, values) : values;
    }
    if (slot.computed.empty()) return evaluate(stage, rows);
    return slot.computed.slice_rows(rows);
  }

 private:
  struct Slot {
    std::optional<Candidate> match;
    double distance = kInfinity;  // of the match from the expected values
    Matrix expected;              // on the sampled rows, while the stage has readers to come
    std::vector<Candidate> nearest;
    Matrix computed;  // every row of an unmatched stage, for as long; not kept for a key axis
  };

  Matrix evaluate(const Stage& stage, Range rows) {
    stop_if_interrupted();
    return Evaluator(kernels_, *this, tokens_).evaluate(stage.formula, rows);
  }

  void run_pass(const std::map<Index, Candidate>& pinned, const std::map<Index, Candidate>& fallbacks) {
    const Index logits_index = model_.get_logits().index;
    index_.release_all();
    least_distances_.clear();
    slots_.assign(model_.stages.size(), {});
    for (const Candidate& candidate : pinned | std::views::values) index_.take(candidate);
    for (const Stage& stage : model_.stages) {
      progress_("matching " + stage.name,
                static_cast<double>(stage.index) / static_cast<double>(model_.stages.size()));
      const std::optional<Candidate>& logits = slots_[logits_index].match;
      if (stage.formula->is<op::Loss>() &&
          !(logits && logits->parts[0]->rows.begin == 0 && tokens_.size() > 1))
        continue;
      Slot& slot = slots_[stage.index];
      if (pinned.contains(stage.index)) {
        slot.match = pinned.at(stage.index);
        slot.distance = slot.match->distance =
            index_.measure_distance(stage, *slot.match, evaluate(stage, index_.get_sampled_rows(stage)));
      } else if (index_.has_readings(stage)) {
        find_match(stage);
        if (!slot.match && fallbacks.contains(stage.index) && !index_.is_taken(fallbacks.at(stage.index)))
          accept(stage.index, fallbacks.at(stage.index));
      }
      if (!slot.match && !stage.formula->has_key_axis() && !stage.tags.is_head &&
          !readers_[stage.index].empty())
        slot.computed = evaluate_whole(stage);
      for (const Index input : list_unmatched_inputs(stage, /*includes_matched=*/true)) {
        if (find_last_reader(input) == stage.index) slots_[input].computed = slots_[input].expected = {};
      }
    }
  }

  Matrix evaluate_whole(const Stage& stage) {
    constexpr Index kBlockRowCount = 256;
    Evaluator evaluator(kernels_, *this, tokens_);
    std::vector<Matrix> blocks;
    for_each_block({0, std::ssize(tokens_)}, kBlockRowCount,
                   [&](Range rows) { blocks.push_back(evaluator.evaluate(stage.formula, rows)); });
    return stack_rows(blocks);
  }

  // A stage that is not kept is computed again for each of its own readers.
  [[nodiscard]] Index find_last_reader(Index index) const {
    Index last = index;
    for (const Index reader : readers_[index]) {
      const Stage& stage = model_.stages[reader];
      last = std::max(
          last, stage.formula->has_key_axis() || stage.tags.is_head ? find_last_reader(reader) : reader);
    }
    return last;
  }

  // Also through the unmatched stages that are not kept.
  [[nodiscard]] std::set<Index> list_unmatched_inputs(const Stage& stage,
                                                      bool includes_matched = false) const {
    std::set<Index> inputs;
    for (const Index input : list_stage_inputs(stage.formula)) {
      if (slots_[input].match && !includes_matched) continue;
      inputs.insert(input);
      const Stage& source = model_.stages[input];
      if (source.formula->has_key_axis() || source.tags.is_head)
        inputs.merge(list_unmatched_inputs(source, includes_matched));
    }
    return inputs;
  }

  void accept(Index stage_index, Candidate candidate) {
    Slot& slot = slots_[stage_index];
    slot.distance = candidate.distance =
        index_.measure_distance(model_.stages[stage_index], candidate, slot.expected);
    index_.take(candidate);
    slot.match = std::move(candidate);
  }

  // Some unmatched stages with a tensor for each, and the reader that follows from them.
  struct Hypothesis {
    std::map<Index, Candidate> inputs;
    Matrix expected;
    std::vector<Candidate> nearest;

    [[nodiscard]] double get_distance() const { return nearest.empty() ? kInfinity : nearest[0].distance; }
  };

  Hypothesis test_inputs(const Stage& stage, const std::map<Index, Candidate>& inputs) {
    for (const auto& [input, candidate] : inputs) slots_[input].match = candidate;
    const Matrix expected = evaluate(stage, index_.get_sampled_rows(stage));
    for (const Index input : inputs | std::views::keys) slots_[input].match.reset();
    std::vector<Candidate> nearest =
        index_.find_nearest(stage, expected, kNearestCount, inputs.empty() ? kInfinity : kSmallDistance);
    // A residual sum of which one term is zero equals the other, and that is no evidence.
    std::erase_if(nearest, [&](const Candidate& candidate) {
      return !inputs.empty() &&
             (index_.is_taken(candidate) || std::ranges::any_of(inputs, [&](const auto& input) {
                return input.second.get_key() == candidate.get_key();
              }));
    });
    return {inputs, expected, std::move(nearest)};
  }

  // A faulty stage is far from its expected values, but its readers follow from it. So a tensor is an
  // unmatched input if this stage, computed from that tensor, is in the dump.
  void find_match(const Stage& stage) {
    const Hypothesis plain = test_inputs(stage, {});
    Hypothesis best = plain;
    const auto try_inputs = [&](const std::map<Index, Candidate>& inputs) {
      if (best.get_distance() == 0) return;
      Hypothesis other = test_inputs(stage, inputs);
      const double limit = stage.formula->is<op::Context>() ? kSmallDistance : rounding_distance_;
      const bool is_small = std::ranges::all_of(
          inputs, [](const auto& input) { return input.second.distance <= kSmallDistance; });
      const bool has_gain = other.get_distance() < plain.get_distance() / kMinGain ||
                            (is_small && other.get_distance() <= rounding_distance_ &&
                             rounding_distance_ < plain.get_distance());
      // Any zeros follow from any others.
      if (has_gain && other.get_distance() < std::min(limit, best.get_distance()) &&
          get_max_magnitude(other.expected) != 0)
        best = std::move(other);
    };
    const auto is_usable = [&](const Candidate& candidate) {
      return !index_.is_taken(candidate) && candidate.parts[0]->rows.begin == 0;
    };
    const auto list_near = [&](Index input) {
      return slots_[input].nearest | std::views::filter(is_usable) | std::views::take(kNearCount);
    };
    const std::set<Index> inputs = list_unmatched_inputs(stage);
    for (const Index first : inputs) {
      for (const Candidate& a : list_near(first)) try_inputs({{first, a}});
    }
    for (const auto& [first, second] : std::views::cartesian_product(inputs, inputs)) {
      if (first >= second || !is_frontier(first) || !is_frontier(second) ||
          best.get_distance() <= rounding_distance_ / 4)
        continue;
      for (const auto& [a, b] : std::views::cartesian_product(list_near(first), list_near(second)))
        try_inputs({{first, a}, {second, b}});
    }
    for (const Index input : inputs) {
      if (best.get_distance() <= (best.inputs.empty() ? rounding_distance_ : kSmallDistance) ||
          !is_frontier(input) || slots_[input].expected.empty())
        continue;
      for (const Candidate& candidate :
           index_.find_similar(model_.stages[input], slots_[input].expected, kSimilarCount)) {
        if (is_usable(candidate)) try_inputs({{input, candidate}});
      }
    }
    for (const auto& [input, candidate] : best.inputs) accept(input, candidate);
    Slot& slot = slots_[stage.index];
    slot.expected = best.expected;
    slot.nearest = best.nearest;
    for (const Candidate& candidate : slot.nearest) {
      double& least = least_distances_.try_emplace(candidate.get_key(), kInfinity).first->second;
      least = std::min(least, candidate.distance);
    }
    if (best.get_distance() <= rounding_distance_ || !best.inputs.empty())
      accept(stage.index, best.nearest[0]);
  }

  // True if the judge could recompute it from the matched stages, so that it is where a fault would first
  // show.
  [[nodiscard]] bool is_frontier(Index index) const {
    return std::ranges::all_of(list_unmatched_inputs(model_.stages[index]), [&](Index input) {
      const Stage& source = model_.stages[input];
      return source.formula->has_key_axis() || source.formula->is<op::Slice>() ||
             (source.layer == kNoLayer && !source.tags.is_head);
    });
  }

  // An unmatched stage takes its nearest tensor if no stage is nearer to that. But a stage that the dump
  // lacks may have some intermediate result nearby, so a large distance must show in the readers too.
  [[nodiscard]] std::map<Index, Candidate> list_fallbacks() const {
    std::map<Index, Candidate> fallbacks;
    std::vector<double> distances(slots_.size());  // of each stage, or else the least of its readers'
    for (Index i = std::ssize(slots_) - 1; i >= 0; --i) {
      const Slot& slot = slots_[i];
      distances[i] = kInfinity;
      for (const Index reader : readers_[i]) distances[i] = std::min(distances[i], distances[reader]);
      // A single number is near too many others. A layer's output is what a sparse dump has, so it is
      // preferred.
      const Stage& stage = model_.stages[i];
      const double limit = stage.formula->is<op::Loss>()
                               ? 0
                               : std::clamp(4 * distances[i], kSmallDistance,
                                            stage.tags.is_layer_output ? kMaxOutputDistance : kMaxDistance);
      if (slot.match) {
        distances[i] = slot.distance;
      } else if (!slot.nearest.empty() && !index_.is_taken(slot.nearest[0]) &&
                 slot.nearest[0].distance <=
                     std::min(limit, (stage.tags.is_layer_output ? 2 : 1) *
                                         least_distances_.at(slot.nearest[0].get_key()))) {
        fallbacks[i] = slot.nearest[0];
        distances[i] = slot.nearest[0].distance;
      }
    }
    return fallbacks;
  }

  SearchResult collect_result() {
    SearchResult result;
    for (const auto& [i, slot] : std::views::enumerate(slots_)) {
      // The run's last output is judged however far off it is.
      if (!slot.match && is_logits(model_.stages[i]) && !slot.nearest.empty()) slot.match = slot.nearest[0];
      if (slot.match) result.matches[i] = *slot.match;
      const bool is_equal = slot.match && slot.match->distance <= rounding_distance_;
      result.equal_count += is_equal ? 1 : 0;
      if (slot.match && slot.match->distance <= kSmallDistance) result.first_lost.reset();
      if (!slot.match && !result.first_lost && !slot.nearest.empty() &&
          !model_.stages[i].formula->is_summary())
        result.first_lost = {i, slot.nearest[0]};
    }
    return result;
  }

  const Model& model_;
  std::span<const Index> tokens_;
  CandidateIndex& index_;
  const Progress& progress_;
  const Kernels kernels_;
  const double rounding_distance_;
  std::vector<std::vector<Index>> readers_;
  std::vector<Slot> slots_;
  std::map<Candidate::Key, double> least_distances_;  // from any stage
};

}  // namespace

SearchResult search_stages(const Model& model, std::span<const Index> tokens, CandidateIndex& index,
                           const std::map<Index, Candidate>& pinned, const Progress& progress) {
  return Search(model, tokens, index, progress).run(pinned);
}

}  // namespace ulpgate::match
