#include "conformance/formula/screening.h"

#include <cmath>
#include <mutex>
#include <ranges>

#include "conformance/formula/sampling.h"
#include "conformance/interpreters/ideal.h"
#include "core/evaluator.h"
#include "core/parallel.h"
#include "core/progress.h"

namespace ulpgate::formula {
namespace {

double compute_finite_rms(std::span<const double> values) {
  double squared = 0;
  for (const double value : values) squared += std::isfinite(value) ? value * value : 0;
  return std::sqrt(squared / static_cast<double>(values.size()));
}

Shape count_blocks(const Shape& shape, const Shape& block_shape) {
  return std::views::zip_transform(ceil_div, shape, block_shape) | std::ranges::to<Shape>();
}

// Blocks of whole rows stay in the cache, unless they would repeat much of the work. Each step divides the
// axis that repeats the least.
Shape choose_block_shape(const Expr& formula) {
  constexpr double kBlockCost = 1 << 19;
  const double whole_cost = estimate_cost(formula);
  Shape block_shape = formula->shape;
  for (double block_cost = whole_cost; block_cost > kBlockCost;) {
    Shape best = block_shape;
    double best_total = 1.5 * whole_cost;
    for (Index axis = 0; axis < std::max<Index>(1, formula->rank() - 1); ++axis) {
      if (block_shape[axis] == 1) continue;
      Shape divided = block_shape;
      divided[axis] = ceil_div(divided[axis], 2);
      const double cost = estimate_cost(formula, divided);
      const double total = cost * static_cast<double>(count_elements(formula->shape)) /
                           static_cast<double>(count_elements(divided));
      if (total < best_total) std::tie(best, best_total, block_cost) = std::tuple(divided, total, cost);
    }
    if (best == block_shape) break;
    block_shape = best;
  }
  return block_shape;
}

}  // namespace

void compute_scores(const ValueSet& stored, std::span<const double> ideal, std::span<const double> actual,
                    std::span<float> scores) {
  const double row_step = get_step(stored, compute_finite_rms(ideal));
  for (std::size_t i = 0; i < ideal.size(); ++i) {
    const double score = std::abs(actual[i] - ideal[i]) / (get_step(stored, ideal[i]) + row_step);
    scores[i] = static_cast<float>(actual[i] == ideal[i] || std::isnan(ideal[i]) ? 0
                                   : std::isnan(score)                           ? kInfinity
                                                                                 : score);
  }
}

Screening screen_output(const Expr& formula, const Expr& actual, const ValueSet& stored, double threshold) {
  const Ideal ideal;
  const Shape block_shape = choose_block_shape(formula);
  const Shape block_counts = count_blocks(formula->shape, block_shape);
  // An fp32 sum's error is relative to its terms, and is then all that a value near zero has.
  const double row_slack = formula->is<op::MatMul>() ? 0x1p-8 : 0;
  const auto make_empty = [](const Shape& shape) {
    Screening screening;
    for (const Index extent : shape) screening.scores.emplace_back(extent);
    return screening;
  };
  Screening total = make_empty(formula->shape);
  std::mutex mutex;
  const auto screen_block = [&](Index block_index) {
    stop_if_interrupted();
    std::vector<AxisSelection> selections;
    for (const auto [axis, index] : std::views::enumerate(unravel_index(block_index, block_counts)))
      selections.push_back(
          select_range(axis, get_block(index, block_shape[axis]).within({0, formula->shape[axis]})));
    Restrictor restrictor;
    const Expr block = restrictor.apply(formula, selections);
    const Index width = block->shape.back();
    const Index row_count = count_elements(block->shape) / width;
    const Matrix expected = evaluate_fixed(ideal.operators(), block).reshaped(row_count, width);
    const Matrix values =
        evaluate_fixed(ideal.operators(), restrictor.apply(actual, selections)).reshaped(row_count, width);
    Screening part = make_empty(block->shape);
    std::vector<float> scores(width);
    for (Index row = 0; row < row_count; ++row) {
      const std::vector<double> y = expected.values(row);
      const std::vector<double> a = values.values(row);
      compute_scores(stored, y, a, scores);
      const double slack =
          part.is_rounded_ideal && row_slack > 0 ? row_slack * get_step(stored, compute_finite_rms(y)) : 0;
      for (Index i = 0; i < width && part.is_rounded_ideal; ++i)
        part.is_rounded_ideal =
            scores[i] == 0 || std::abs(a[i] - y[i]) <= (0.5 + 0x1p-10) * get_step(stored, y[i]) + slack;
      float largest = 0;
      for (Index i = 0; i < width; ++i) {
        largest = std::max(largest, scores[i]);
        part.scores.back()[i] = std::max(part.scores.back()[i], scores[i]);
        part.defined_count += std::isnan(y[i]) ? 0 : 1;
      }
      for (Index i = 0; i < width && largest > threshold; ++i) {
        part.high_count += scores[i] > threshold ? 1 : 0;
        part.zero_count += scores[i] > threshold && a[i] == 0 ? 1 : 0;
        part.non_finite_count += scores[i] > threshold && !std::isfinite(a[i]) ? 1 : 0;
      }
      const Shape index = unravel_index(row * width, block->shape);
      for (Index k = 0; k + 1 < block->rank(); ++k)
        part.scores[k][index[k]] = std::max(part.scores[k][index[k]], largest);
    }
    const std::lock_guard lock(mutex);
    for (Index k = 0; k < block->rank(); ++k) {
      for (const auto& [score, maximum] :
           std::views::zip(part.scores[k], total.scores[k] | std::views::drop(selections[k].indices.front())))
        maximum = std::max(maximum, score);
    }
    total.is_rounded_ideal = total.is_rounded_ideal && part.is_rounded_ideal;
    for (const auto count : {&Screening::defined_count, &Screening::high_count, &Screening::zero_count,
                             &Screening::non_finite_count})
      total.*count += part.*count;
  };
  // One block keeps the threads for its own operators.
  if (block_shape == formula->shape) {
    screen_block(0);
  } else {
    parallel_for_each(count_elements(block_counts), 1, screen_block);
  }
  return total;
}

}  // namespace ulpgate::formula
