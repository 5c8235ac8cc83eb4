#include "conformance/range_tracker.h"

#include <cmath>
#include <set>

#include "core/parallel.h"
#include "core/text.h"

namespace ulpgate {
namespace {

// Adds the columns of one row that mean something, and lists those that are zero.
void scan_row(const StageRows& rows, Index r, Index tokens, StageRange& range, std::vector<Index>& zeros) {
  const Node& node = *rows.stage->formula;
  const Attention attention = node.get_attention(rows.rows);
  const double normal = get_min_normal(range.format);
  for (Index head = 0; head < (node.has_key_axis() ? attention.heads : 1); ++head) {
    const Range cols = node.has_key_axis() ? attention.visible(r).shifted(head * attention.keys().size())
                                           : Range{0, rows.value.cols()};
    const std::vector<double> values = rows.value.values(r, cols);
    range.count += cols.size();
    for (Index c = cols.begin; c < cols.end; ++c) {
      const double size = std::abs(values[c - cols.begin]);
      if (size < kInfinity) {
        range.largest = std::max(range.largest, size);
        if (size >= normal) continue;
        if (size == 0) zeros.push_back(c);
        range.subnormals += size > 0 ? 1 : 0;
        continue;
      }
      ++(std::isnan(size) ? range.nans : range.infinities);
      if (range.first_overflow) continue;
      const Index channel =
          node.has_key_axis() ? head * (tokens - attention.keys().size()) + attention.keys().begin + c : c;
      range.first_overflow = {rows.stage->name, node.is_summary() ? rows.rows.end - 1 : rows.rows.begin + r,
                              channel, values[c - cols.begin]};
    }
  }
}

}  // namespace

RangeTracker::RangeTracker(const Model& model, std::span<const Index> tokens, Forward& pass)
    : tokens_(std::ssize(tokens)), unrounded_(ideal_.operators(), pass, tokens) {
  for (const Stage& stage : model.stages)
    ranges_.stages.push_back({stage.name, stage.role, stage.layer, stage.format()});
}

void RangeTracker::add(const StageRows& rows) {
  // The loss of a single token is NaN by definition.
  if (rows.is_provisional || (tokens_ == 1 && rows.stage->formula->is<op::Loss>())) return;
  StageRange& total = ranges_.stages[rows.stage->index];
  std::vector parts(rows.value.rows(), StageRange{.name = {}, .role = {}, .format = total.format});
  std::vector<std::vector<Index>> zeros(parts.size());
  parallel_for_each(rows.value.rows(), choose_grain(rows.value.cols(), 1 << 14),
                    [&](Index r) { scan_row(rows, r, tokens_, parts[r], zeros[r]); });
  for (const StageRange& part : parts) {
    total.count += part.count;
    total.largest = std::max(total.largest, part.largest);
    total.subnormals += part.subnormals;
    total.infinities += part.infinities;
    total.nans += part.nans;
    if (!total.first_overflow) total.first_overflow = part.first_overflow;
  }
  total.underflows += count_underflows(rows, zeros);
}

// A zero is an underflow if, with no rounding, the same inputs give a number too small for the format.
Index RangeTracker::count_underflows(const StageRows& rows, const std::vector<std::vector<Index>>& zeros) {
  Expr formula = rows.stage->formula;
  Index count = 0;
  for (const std::vector<Index>& row : zeros) count += std::ssize(row);
  // These two are never zero, but can be too small even for fp64.
  if (formula->is<op::Softmax>() || formula->is(Scalar::exp)) return count;
  // Replaying a recurrence would need the whole sequence, and its fp32 sums do not underflow in use.
  if (count == 0 || formula->is<op::Wkv>() || formula->is_summary()) return 0;

  std::vector<Index> cols;
  if (formula->is_linear_map()) {
    std::set<Index> distinct;
    for (const std::vector<Index>& row : zeros) distinct.insert(row.begin(), row.end());
    cols.assign(distinct.begin(), distinct.end());
    formula = select_columns(formula, cols);
  }
  const Matrix exact = unrounded_.evaluate(formula, rows.rows);
  const double lost_below = get_ulp(rows.stage->format(), 0) / 2;
  count = 0;
  for (Index r = 0; r < exact.rows(); ++r) {
    for (const Index c : zeros[r]) {
      const double size = std::abs(
          exact.get(r, cols.empty() ? c : std::lower_bound(cols.begin(), cols.end(), c) - cols.begin()));
      count += size > 0 && size <= lost_below ? 1 : 0;
    }
  }
  return count;
}

Ranges track_ranges(const Model& model, std::span<const Index> tokens, const Operators& operators,
                    const Progress& progress) {
  Forward pass(model, tokens, operators, {.progress = progress});
  RangeTracker tracker(model, tokens, pass);
  while (const std::optional<StageRows> rows = pass.next()) tracker.add(*rows);
  return tracker.ranges();
}

}  // namespace ulpgate
