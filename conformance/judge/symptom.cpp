// Where no cause fits, the report says what can be seen.

#include <cmath>
#include <map>
#include <numeric>
#include <ranges>

#include "conformance/judge/cause.h"
#include "core/text.h"

namespace ulpgate::judge {
namespace {

constexpr Index kMaxListedRangeCount = 4;
constexpr Index kMinRunLength = 8;  // fewer values fit some factor by chance

std::vector<std::string> describe_location(const StageContext& context, Range rows,
                                           std::span<const Element> elements) {
  const ResultAxes& axes = context.axes;
  std::vector<std::vector<bool>> is_wrong;
  for (const Index extent : axes.shape) is_wrong.emplace_back(extent);
  for (const auto [row, col] : elements) {
    for (auto&& [flags, index] : std::views::zip(is_wrong, context.get_axis_index(row, col)))
      flags[index] = true;
  }
  std::vector<std::string> phrases;
  for (std::size_t axis = 0; axis < axes.shape.size(); ++axis) {
    const auto indices = std::views::iota(Index{0}, axes.shape[axis]) |
                         std::views::filter([&](Index i) { return static_cast<bool>(is_wrong[axis][i]); }) |
                         std::ranges::to<std::vector>();
    const bool is_row_axis = axis == 0 && axes.shape[0] == context.rows.end;
    phrases.push_back(
        describe_indices(indices, is_row_axis ? rows : Range{0, axes.shape[axis]}, axes.names[axis]));
  }
  std::erase(phrases, "");
  return phrases;
}

// For a function of one input, the range of that input; otherwise empty.
std::string describe_inputs(const StageContext& context, Range rows, std::span<const Element> elements) {
  const std::vector<Expr> nodes = sort_topologically(context.site.formula);
  const auto is_input = [](const Expr& node) { return node->args.empty() && node->rank() > 0; };
  const auto is_local = [](const Expr& node) { return node->args.empty() || node->is<op::Elementwise>(); };
  if (std::ranges::count_if(nodes, is_input) != 1 || !std::ranges::all_of(nodes, is_local)) return "";
  const Matrix x =
      context.evaluate(context.ideal.operators(), *std::ranges::find_if(nodes, is_input), {rows});
  const auto get_input = [&](Element element) { return x.get(element.row - rows.begin, element.col); };
  const auto [low, high] = std::ranges::minmax(elements | std::views::transform(get_input));
  const auto [least, most] = std::ranges::minmax(
      elements | std::views::transform([&](Element e) { return std::abs(get_input(e)); }));
  return low < 0 && high > 0 ? format_text("for inputs of magnitude {:.4g} to {:.4g}", least, most)
                             : format_text("for inputs from {:.4g} to {:.4g}", low, high);
}

// The runs of `length` columns that hold these elements, by row within `rows` and index. Each has a factor
// of 1.
std::map<std::pair<Index, Index>, double> list_runs(Range rows, std::span<const Element> elements,
                                                    Index length) {
  std::map<std::pair<Index, Index>, double> runs;
  for (const auto [row, col] : elements) runs[{row - rows.begin, col / length}] = 1;
  return runs;
}

// Empty unless each wrong run of the last axis is the contract's times a factor of its own.
std::string describe_factors(const StageContext& context, Range rows, const Matrix& contract,
                             const Matrix& actual, std::span<const Element> elements) {
  const Index length = context.axes.shape.back();
  if (length < kMinRunLength || !find_node(context.site.formula, &Node::is_reduction)) return "";
  auto runs = list_runs(rows, elements, length);
  Interval factors{kInfinity, -kInfinity};
  for (auto& [key, factor] : runs) {
    const auto [row, run] = key;
    const std::vector<double> expected = contract.values(row, get_block(run, length));
    const std::vector<double> values = actual.values(row, get_block(run, length));
    factor = std::inner_product(expected.begin(), expected.end(), values.begin(), 0.0) /
             std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0);
    // Both results are rounded, and a sum that cancels keeps the error of its larger neighbors.
    const double floor =
        context.is_fused_attention() || context.site.formula->is_linear_map()
            ? get_max_magnitude(contract.slice_rows({row, row + 1}).slice_cols(get_block(run, length))) / 2
            : 0;
    const auto get_step = [&](double x) {
      return std::max(get_ulp(context.format, std::max(std::abs(x), floor)), 0x1p-18 * std::abs(x));
    };
    const auto is_scaled = [&](double x, double y) {
      return std::abs(y - factor * x) <= get_step(y) + std::abs(factor) * get_step(x);
    };
    if (!(std::abs(factor - 1) > 1e-5) || factor == 0 || !std::ranges::equal(expected, values, is_scaled))
      return "";
    factors = {std::min(factors.low, factor), std::max(factors.high, factor)};
  }
  // Within a few ULP, the factor must also say which way the values are off.
  const auto follows_factor = [&](Element element) {
    const double ratio = actual.get(element.row - rows.begin, element.col) /
                         contract.get(element.row - rows.begin, element.col);
    return (ratio > 1) == (runs.at({element.row - rows.begin, element.col / length}) > 1);
  };
  if (20 * std::ranges::count_if(elements, follows_factor) < 19 * std::ssize(elements)) return "";
  return runs.size() == 1 ? format_text("they are {:.5g} times the contract's", factors.low)
                          : format_text("each wrong row is right up to a factor, from {:.5g} to {:.5g}",
                                        factors.low, factors.high);
}

// Empty unless the formula is a norm, and each wrong group is gain·(a·z + b) + bias for its own a and b, with
// z the normalized value.
std::string describe_statistics(const StageContext& context, Range rows, const Matrix& actual,
                                std::span<const Element> elements) {
  const Expr& norm = context.site.formula;
  if (!norm->is<op::Norm>() || !norm->get<op::Norm>().is_centered || norm->shape.back() < kMinRunLength)
    return "";
  const auto evaluate = [&](const Expr& formula) {
    return context.evaluate(context.ideal.operators(), formula, {rows});
  };
  const Matrix z = evaluate(norm.with_args({norm->args[0]}));
  const Matrix gain = evaluate(expand(norm->args[1], norm->shape));
  const Matrix bias = evaluate(expand(norm->args[2], norm->shape));
  Interval factors{kInfinity, -kInfinity};
  double max_offset = 0;
  for (const auto& [row, group] : list_runs(rows, elements, norm->shape.back()) | std::views::keys) {
    const Range cols = get_block(group, norm->shape.back());
    // The normal equations of y - bias = a·(gain·z) + b·gain.
    double zz = 0, zg = 0, gg = 0, yz = 0, yg = 0;
    for (Index c = cols.begin; c < cols.end; ++c) {
      const double g = gain.get(row, c), gz = g * z.get(row, c), y = actual.get(row, c) - bias.get(row, c);
      zz += gz * gz, zg += gz * g, gg += g * g, yz += y * gz, yg += y * g;
    }
    const double factor = (yz * gg - yg * zg) / (zz * gg - zg * zg);
    const double offset = (yg - factor * zg) / gg;
    for (Index c = cols.begin; c < cols.end; ++c) {
      const double scaled = gain.get(row, c) * (factor * z.get(row, c) + offset);
      const double size =
          std::max({std::abs(scaled), std::abs(actual.get(row, c)), std::abs(gain.get(row, c))});
      if (!(std::abs(scaled + bias.get(row, c) - actual.get(row, c)) <= get_ulp(context.site.dtype, size)))
        return "";
    }
    factors = {std::min(factors.low, factor), std::max(factors.high, factor)};
    max_offset = std::max(max_offset, std::abs(offset));
  }
  // Less than that is what the rounding of the results does to the fit.
  const double resolution =
      2 * get_ulp(context.site.dtype, 1) / std::sqrt(static_cast<double>(norm->shape.back()));
  if (std::max({1 - factors.low, factors.high - 1, max_offset}) < resolution) return "";
  return format_text(
      "the statistics are off: the normalized values are right up to a factor from {:.5g} to {:.5g}{}",
      factors.low, factors.high,
      max_offset < resolution ? "" : format_text(" and an offset of up to {:.3g}", max_offset));
}

}  // namespace

std::string describe_indices(const std::vector<Index>& indices, Range all, const std::string& axis_name) {
  const Index count = std::ssize(indices);
  if (count == all.size()) return "";
  const auto is_gap = [](const auto& pair) { return std::get<1>(pair) != std::get<0>(pair) + 1; };
  const Index range_count = 1 + std::ranges::count_if(indices | std::views::pairwise, is_gap);
  if (range_count == 1 && count > 1 && indices.back() == all.end - 1)
    return format_text("from {} {} on", axis_name, indices.front());
  if (range_count <= kMaxListedRangeCount && 4 * count <= 3 * all.size())
    return format_text("at {} {}", axis_name, format_ranges(indices));
  const bool is_dense = 2 * count > all.end - indices.front();
  return is_dense && indices.front() >= 8 ? format_text("none before {} {}", axis_name, indices.front()) : "";
}

std::string describe_symptom(const StageContext& context, Range rows, const Matrix& contract,
                             const Matrix& actual, std::span<const Element> elements,
                             std::string_view bound_name) {
  const auto get_value = [&](const Matrix& values, Element element) {
    return values.get(element.row - rows.begin, element.col);
  };
  const auto non_finite =
      elements | std::views::filter([&](Element element) {
        return !std::isfinite(get_value(actual, element)) && std::isfinite(get_value(contract, element));
      }) |
      std::ranges::to<std::vector>();
  if (!non_finite.empty()) elements = non_finite;
  const bool are_zero =
      std::ranges::all_of(elements, [&](Element element) { return get_value(actual, element) == 0; });
  const bool hide_nan = std::ranges::none_of(
      elements, [&](Element element) { return std::isfinite(get_value(contract, element)); });
  std::vector<std::string> phrases = {format_text("{} {} {}", format_count(std::ssize(elements), "value"),
                                                  elements.size() == 1 ? "is" : "are",
                                                  !non_finite.empty() ? "NaN or infinite from finite inputs"
                                                  : hide_nan          ? "finite in place of NaN or infinity"
                                                  : are_zero ? "zero"
                                                             : format_text("outside {}", bound_name))};
  phrases.append_range(describe_location(context, rows, elements));
  phrases.push_back(describe_inputs(context, rows, elements));
  std::erase(phrases, "");
  std::string factors = describe_statistics(context, rows, actual, elements);
  if (factors.empty()) factors = describe_factors(context, rows, contract, actual, elements);
  return format_text("cause unknown: {}{}{}", join(phrases, ", "), factors.empty() ? "" : "; ", factors);
}

}  // namespace ulpgate::judge
