// Faults of a linear map's sums. With the prefix sums of some elements, trying a slice length or a number
// of missing terms costs little.

#include <cmath>
#include <ranges>
#include <set>

#include "conformance/comparison.h"
#include "conformance/judge/fits.h"
#include "core/evaluator.h"
#include "core/text.h"
#include "kernels/rounding.h"

namespace ulpgate::judge {
namespace {

constexpr std::size_t kFittedElementCount = 48;
constexpr Index kMaxSliceCount = 256;

struct SampledSum {
  std::vector<double> prefixes;  // K + 1, from the empty sum
  double bias;
  double actual;
};

// Sampled elements that differ from the contract, evenly spread. Empty unless the formula is a linear map.
std::vector<SampledSum> sample_sums(const BlockMeasurement& block) {
  const StageContext& context = block.context;
  if (!context.site.formula->is_linear_map()) return {};
  const Expr formula = select_columns(context.site.formula, block.sample.cols);
  const auto evaluate_arg = [&](std::size_t index, Range rows) {
    return context.evaluate_rows(context.kernels, formula->args[index], rows);
  };
  const Matrix x = evaluate_arg(0, block.sample.rows);
  const Matrix weight = evaluate_arg(1, {0, std::ssize(block.sample.cols)});
  const Matrix bias =
      formula->args.size() > 2 ? evaluate_arg(2, {0, 1}) : Matrix::zeros(Format::fp32, 1, weight.rows());

  std::vector<Element> elements;
  for_each_difference(block.sampled_contract, block.sampled_actual, [&](Index r, Index c) {
    if (std::isfinite(block.sampled_contract.get(r, c) + block.sampled_actual.get(r, c)))
      elements.push_back({r, c});
  });
  std::vector<SampledSum> sums;
  for (const auto [r, c] : elements | std::views::stride(1 + elements.size() / kFittedElementCount)) {
    SampledSum& sum =
        sums.emplace_back(std::vector<double>(1), bias.get(0, c), block.sampled_actual.get(r, c));
    for (const auto [a, b] : std::views::zip(x.values(r), weight.values(c)))
      sum.prefixes.push_back(sum.prefixes.back() + a * b);
  }
  return sums;
}

// The runs of terms of each slice, which are added in fp32.
using Slices = std::vector<std::vector<Range>>;

struct Slicing {
  Slices slices;
  bool rounds_slices;
  bool rounds_total;  // after each slice
};

// `count` slices, of which slice i ends at get_end(i + 1).
Slices make_contiguous_slices(Index depth, Index count, const std::function<Index(Index)>& get_end) {
  Slices slices;
  for (Index i = 0, begin = 0; begin < depth; ++i) {
    const Index end = i + 1 == count ? depth : std::min(depth, get_end(i + 1));
    if (end > begin) slices.push_back({{std::exchange(begin, end), end}});
  }
  return slices;
}

// Equal lengths with a shorter last one; and in units of a tile, the usual ways to balance or to interleave.
void for_each_partition(Index depth, const std::function<void(const Slices&)>& visit) {
  constexpr Index kMaxBalancedCount = 32;
  std::set<Index> lengths;
  for (Index count = 2; count <= kMaxSliceCount; ++count) lengths.insert(ceil_div(depth, count));
  for (Index length = ceil_div(depth, 8 * kMaxSliceCount) * 8; length < depth; length += 8)
    lengths.insert(length);
  for (const Index length : lengths | std::views::reverse)
    visit(make_contiguous_slices(depth, ceil_div(depth, length), [=](Index i) { return i * length; }));

  for (const Index tile : {1, 16, 32, 64, 128, 256}) {
    const Index tile_count = ceil_div(depth, tile);
    for (Index count = 2; count <= std::min(kMaxBalancedCount, tile_count - 1); ++count) {
      const auto [quotient, remainder] = std::div(tile_count, count);
      if (remainder > 0) {
        visit(make_contiguous_slices(
            depth, count, [&](Index i) { return (i * quotient + std::min(i, remainder)) * tile; }));
        visit(make_contiguous_slices(depth, count, [&](Index i) { return i * tile_count / count * tile; }));
        visit(make_contiguous_slices(depth, count, [&](Index i) { return i * quotient * tile; }));
      }
      if (tile == 1) continue;
      Slices interleaved(count);
      for (Index i = 0; i < tile_count; ++i)
        interleaved[i % count].push_back(get_block(i, tile).within({0, depth}));
      visit(interleaved);
    }
  }
}

double replay_slices(const SampledSum& sum, const Slices& slices, bool rounds_slices, bool rounds_total,
                     Format format) {
  double total = 0;
  for (const std::vector<Range>& runs : slices) {
    double partial = 0;
    for (const Range terms : runs) partial += sum.prefixes[terms.end] - sum.prefixes[terms.begin];
    total += rounds_slices ? kernels::round_nearest(format, partial) : partial;
    if (rounds_total) total = kernels::round_nearest(format, total);
  }
  return kernels::round_nearest(format, total + sum.bias);
}

// Without the bias.
Expr select_terms(const Expr& formula, std::span<const Range> runs) {
  const auto select_runs = [&](const Expr& operand) {
    return concat(runs | std::views::transform([&](Range terms) { return slice(operand, -1, terms); }) |
                      std::ranges::to<std::vector>(),
                  -1);
  };
  return formula.with_args({select_runs(formula->args[0]), select_runs(formula->args[1])});
}

Expr build_sliced_sum(const Expr& formula, const Slicing& slicing) {
  const Rounding b{formula->format};
  std::vector<Expr> parts;
  for (const std::vector<Range>& runs : slicing.slices) {
    const Expr part =
        select_terms(formula, runs).with_format(slicing.rounds_slices ? b.format : Format::fp32);
    if (slicing.rounds_total) {
      parts = {parts.empty() ? b(part) : b(parts[0] + part)};
    } else {
      parts.push_back(unsqueeze(part, -1));
    }
  }
  const Expr total = slicing.rounds_total ? parts[0] : to_fp32(sum(concat(parts, -1)));
  return formula->args.size() > 2 ? b(total + formula->args[2]) : b(total);
}

// Libraries split a sum into a few long slices. A total that is rounded more often is a 16-bit accumulator.
Fault make_sliced_fault(const Slicing& slicing, Index depth) {
  const Index count = std::ssize(slicing.slices);
  const Index length = slicing.slices[0].size() == 1 ? slicing.slices[0][0].size() : ceil_div(depth, count);
  const FaultRewrite rewrite = [slicing](const FormulaSite& site) {
    return build_sliced_sum(site.formula, slicing);
  };
  if (slicing.rounds_total && (count > 16 || length < 128)) {
    return {length == 1 ? "16-bit-accumulator" : "16-bit-block-accumulator",
            format_text("the running sum is rounded to 16 bits after every {}", format_count(length, "term")),
            Verdict::wrong, rewrite};
  }
  return {.name = "16-bit-split-k",
          .description = format_text(
              "the {} rounded to 16 bits, in {} slices",
              slicing.rounds_total ? "running sum of split-K is" : "partial sums of split-K are", count),
          .expected_verdict = Verdict::narrower,
          .rewrite = rewrite,
          .advice = "in PyTorch, allow_bf16_reduced_precision_reduction and the same for fp16 turn it off"};
}

}  // namespace

std::vector<Fault> fit_partial_sums(const BlockMeasurement& block) {
  constexpr std::size_t kMaxFitCount = 4;
  const Format format = block.context.format;
  const std::vector<SampledSum> sums = is_16_bit(format) ? sample_sums(block) : std::vector<SampledSum>();
  if (sums.empty()) return {};
  const Index depth = std::ssize(sums[0].prefixes) - 1;
  std::vector<std::pair<Index, Slicing>> matches;  // with the number of sums that each misses
  const Index max_miss_count = std::ssize(sums) / 3;
  for_each_partition(depth, [&](const Slices& slices) {
    for (const auto& [rounds_slices, rounds_total] : {std::pair(true, false), {false, true}, {true, true}}) {
      Index miss_count = 0;
      for (auto sum = sums.begin(); sum != sums.end() && miss_count <= max_miss_count; ++sum)
        miss_count += replay_slices(*sum, slices, rounds_slices, rounds_total, format) == sum->actual ? 0 : 1;
      if (miss_count <= max_miss_count && slices.size() > 1)
        matches.emplace_back(miss_count, Slicing{slices, rounds_slices, rounds_total});
    }
  });
  std::ranges::stable_sort(matches, {}, &std::pair<Index, Slicing>::first);
  std::vector<Fault> fits;
  for (const Slicing& slicing : matches | std::views::values | std::views::take(kMaxFitCount))
    fits.push_back(make_sliced_fault(slicing, depth));
  return fits;
}

std::optional<Fault> fit_dropped_terms(const BlockMeasurement& block) {
  const std::vector<SampledSum> sums = sample_sums(block);
  if (sums.empty()) return std::nullopt;
  const Index depth = std::ssize(sums[0].prefixes) - 1;
  std::vector<double> errors(depth + 1);  // by the number of terms that are kept
  for (const SampledSum& sum : sums) {
    const double scale = std::max({std::abs(sum.prefixes.back()), std::abs(sum.actual), 0x1p-200});
    for (Index k = 0; k <= depth; ++k)
      errors[k] += std::min(1.0, std::pow((sum.prefixes[k] + sum.bias - sum.actual) / scale, 2));
  }
  const Index kept_count = std::ranges::min_element(errors | std::views::reverse).base() - errors.begin() - 1;
  // An fp32 accumulator may drop terms that are far below its last bit, and that is no fault.
  const auto is_absorbed = [&](const SampledSum& sum) {
    const auto is_small = [&](Index k) {
      return std::abs(sum.prefixes[k + 1] - sum.prefixes[k]) <= 0x1p-20 * std::abs(sum.prefixes[k]);
    };
    return std::ranges::all_of(std::views::iota(kept_count, depth), is_small);
  };
  if (kept_count == 0 || 2 * std::ranges::count_if(sums, is_absorbed) >= std::ssize(sums))
    return std::nullopt;
  return Fault{"dropped-tail",
               format_text("each sum lacks its last {} of {}", format_count(depth - kept_count, "term"),
                           format_integer(depth)),
               Verdict::wrong, [kept_count](const FormulaSite& site) {
                 const Expr& formula = site.formula;
                 std::vector<Expr> args = select_terms(formula, std::array{Range{0, kept_count}})->args;
                 args.append_range(formula->args | std::views::drop(2));
                 return formula.with_args(std::move(args));
               }};
}

}  // namespace ulpgate::judge
