#include "conformance/judge/sparse_screen.h"

#include <atomic>
#include <numeric>
#include <ranges>

#include "conformance/interpreters/interval_arithmetic.h"
#include "core/evaluator.h"
#include "core/parallel.h"
#include "kernels/cpu/simd.h"
#include "kernels/rounding.h"

namespace ulpgate::judge {
namespace {

constexpr Index kScreenedWeightElements = 1 << 18;  // in one task

Index count_nonzero_elements(const Matrix& x, Index row) {
  return std::transform_reduce(x.at<std::uint16_t>(row), x.at<std::uint16_t>(row, x.cols()), 0, std::plus(),
                               [](std::uint16_t bits) { return (bits & 0x7fff) != 0 ? 1 : 0; });
}

}  // namespace

std::optional<std::vector<double>> screen_linear_map(const BlockMeasurement& block, const Expr& formula,
                                                     std::span<const Element> elements) {
  const StageContext& context = block.context;
  const Expr& weight = formula->args[1];
  const Format format = weight->format;
  if (!is_16_bit(format) || !weight->is_weight || weight->width > kernels::kMax16BitDepth)
    return std::nullopt;
  const Matrix x = context.evaluate_rows(context.kernels, formula->args[0], block.rows);
  if (x.format() != format || (formula->args.size() > 2 && !formula->args[2]->is_weight)) return std::nullopt;
  const std::vector<double> bias = formula->args.size() > 2
                                       ? evaluate_fixed(context.kernels, formula->args[2]).values(0)
                                       : std::vector<double>(formula->width);
  std::vector<Index> nonzero_counts(x.rows());
  parallel_for_each(x.rows(), choose_grain(x.cols(), 1 << 18),
                    [&](Index r) { nonzero_counts[r] = count_nonzero_elements(x, r); });

  const Index panel_size = choose_grain(x.cols(), kScreenedWeightElements);
  std::vector<std::vector<Index>> panels(ceil_div(formula->width, panel_size));
  for (const auto& [i, element] : std::views::enumerate(elements))
    panels[element.col / panel_size].push_back(i);
  const kernels::Simd& simd = *kernels::get_simd(context.kernels.path());
  std::vector<double> widths(elements.size());
  std::atomic<bool> are_inside = true;
  parallel_for_each(std::ssize(panels), 1, [&](Index panel) {
    if (panels[panel].empty() || !are_inside) return;
    const Range cols = get_block(panel, panel_size).within({0, formula->width});
    const Matrix w = Evaluator(context.kernels).evaluate(weight, cols);
    std::vector<Index> weight_counts(w.rows(), -1);
    for (const Index i : panels[panel]) {
      const Index r = elements[i].row - block.rows.begin;
      const Index n = elements[i].col - cols.begin;
      if (weight_counts[n] < 0) weight_counts[n] = count_nonzero_elements(w, n);
      const kernels::DotTotals totals = simd.dot_fp64(format, x.at(r), w.at(n), x.cols());
      // The 1% covers the rounding of these totals.
      const double center = totals.sum + bias[elements[i].col];
      const double radius = 0.99 * totals.magnitude *
                            kAnyFp32Accumulator.get_error_bound(
                                static_cast<double>(std::min(nonzero_counts[r], weight_counts[n])));
      const Interval allowed = round_interval({center - radius, center + radius}, formula->format, {});
      // Near overflow, the worst-case interval may bound nothing, and that has to be counted.
      const bool is_moderate =
          totals.magnitude < kMaxFp32 / 4 && std::abs(center) + radius < get_max_finite(formula->format) / 2;
      if (!is_moderate || !allowed.contains(block.actual.get(r, elements[i].col))) are_inside = false;
      widths[i] = allowed.high - allowed.low;
    }
  });
  return are_inside ? std::optional(std::move(widths)) : std::nullopt;
}

}  // namespace ulpgate::judge
