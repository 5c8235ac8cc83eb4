#include <cstring>

#include "core/parallel.h"
#include "kernels/cpu/late_tiers.h"
#include "kernels/cpu/linear_tiers.h"
#include "kernels/rounding.h"

// The units, the bounds and the blocking of the integer tier. digits.h has the method.
namespace ulpgate::kernels {
namespace {

using digits::kPanelRows;
using digits::kSlabDepth;
using digits::kSlabPairs;

// Both leave room for rounding the elements, and the sum of their squares.
constexpr double kMaxDigit = 32767;
constexpr double kMaxRunNorm = 46300;
// Between this and its reciprocal, no factor of a bound overflows or underflows in fp32.
constexpr double kMaxElement = 0x1p30;
// The fractions of pairs with a low digit, added over both operands, past which fp64 is faster.
constexpr double kMaxLowFraction = 1.1;

constexpr Index kWeightPanelsAtOnce = 2;
constexpr Index kTokenPanelsAtOnce = 4;

// Up to kPanelRows rows as digits.
class Panel {
 public:
  explicit Panel(Index depth)
      : slab_count_(ceil_div(depth, kSlabDepth)),
        slabs_(slab_count_),
        low_pairs_(slab_count_ * kPanelRows * kSlabPairs),
        low_ends_(1 + slab_count_ * kPanelRows) {}

  // Returns the fraction of pairs that have a low digit, or infinity if a row has no unit.
  double encode(const digits::Routines& routines, const Matrix& rows) {
    row_count_ = rows.rows();
    std::array<double, kPanelRows> norms{};
    for (Index r = 0; r < row_count_; ++r) {
      const digits::RowExtent extent = routines.measure_row(rows.format(), rows.at(r), rows.cols());
      const bool is_in_range =
          extent.largest == 0 || (extent.largest < kMaxElement && extent.largest > 1 / kMaxElement);
      if (!is_in_range || !std::isfinite(extent.square)) return kInfinity;
      const double least_unit =
          std::max(extent.largest / kMaxDigit, std::sqrt(extent.run_square) / kMaxRunNorm);
      bounds_.unit[r] =
          extent.largest == 0 ? 1 : static_cast<float>(power_of_two(std::ilogb(least_unit) + 1));
      norms[r] = std::sqrt(extent.square);
    }

    std::array<double, kPanelRows> residual_squares{};
    std::array<double, kPanelRows> remainder_squares{};
    alignas(64) digits::Pair high[kPanelRows][kSlabPairs];
    std::memset(high + row_count_, 0, (kPanelRows - row_count_) * sizeof high[0]);
    Index low_count = 0;
    for (Index slab = 0; slab < slab_count_; ++slab) {
      const Range terms = get_block(slab, kSlabDepth).within({0, rows.cols()});
      for (Index r = 0; r < row_count_; ++r) {
        const digits::EncodedSlab encoded =
            routines.encode_slab(rows.format(), rows.at(r, terms.begin), terms.size(), 1 / bounds_.unit[r],
                                 high[r], low_pairs_ + low_count);
        low_count += encoded.low_count;
        low_ends_[1 + slab * row_count_ + r] = static_cast<std::int32_t>(low_count);
        residual_squares[r] += encoded.residual_square;
        remainder_squares[r] += encoded.remainder_square;
      }
      routines.pack_slab(high[0], slabs_[slab]);
    }
    for (Index r = 0; r < row_count_; ++r)
      set_bounds(r, norms[r], std::sqrt(residual_squares[r]), std::sqrt(remainder_squares[r]));
    return static_cast<double>(2 * low_count) / static_cast<double>(rows.size());
  }

  [[nodiscard]] digits::Operand get_operand(Index slab) const {
    return {slabs_ + slab, low_pairs_, &low_ends_[1 + slab * row_count_], row_count_};
  }
  [[nodiscard]] const digits::PanelBounds& get_bounds() const { return bounds_; }
  [[nodiscard]] Index get_row_count() const { return row_count_; }

 private:
  // ‖h‖ ≤ ‖x‖ + ‖r‖. A low sum is rounded once for each slab and three more times on the way to the center,
  // and ‖l‖ ≤ 2‖r‖. The margin covers the rounding of the norms and of the bound; 2^-50·‖x‖, the squares that
  // underflow.
  void set_bounds(Index row, double norm, double residual, double remainder) {
    constexpr double kMargin = 1.001;
    const double unit = bounds_.unit[row];
    const double floor = 0x1p-50 * norm;
    const double low_sum_error = static_cast<double>(slab_count_ + 3) * kUnit32 * 2 * residual;
    bounds_.norm[row] = static_cast<float>(kMargin * (norm + unit * residual));
    bounds_.residual[row] = static_cast<float>(kMargin * unit * residual + floor);
    bounds_.remainder[row] = static_cast<float>(kMargin * unit * (remainder + low_sum_error) + floor);
  }

  Index slab_count_;
  Index row_count_ = 0;
  Buffer<digits::Slab> slabs_;
  Buffer<digits::LowPair> low_pairs_;  // by slab, then by row
  std::vector<std::int32_t> low_ends_;
  digits::PanelBounds bounds_{};
};

// `sums` has an element for each pair of panels, by token panel and then by weight panel.
void multiply_panels(const digits::Routines& routines, std::span<const Panel> tokens,
                     std::span<const Panel> weights, Index depth, digits::PanelSums* sums) {
  std::memset(sums, 0, tokens.size() * weights.size() * sizeof *sums);
  for_each_block({0, depth}, kSlabDepth, [&](Range terms) {
    const Index slab = terms.begin / kSlabDepth;
    digits::PanelSums* next = sums;
    for (const Panel& token_panel : tokens) {
      for (const Panel& weight_panel : weights)
        routines.multiply_slabs(token_panel.get_operand(slab), weight_panel.get_operand(slab), terms.size(),
                                *next++);
    }
  });
}

std::vector<Panel> make_panels(Index row_count, Index depth) {
  std::vector<Panel> panels;
  panels.reserve(ceil_div(row_count, kPanelRows));
  for (Index row = 0; row < row_count; row += kPanelRows) panels.emplace_back(depth);
  return panels;
}

// Returns the mean of what Panel::encode does.
double encode_panels(const digits::Routines& routines, const Matrix& rows, std::span<Panel> panels) {
  std::atomic<double> total = 0;
  parallel_for_each(std::ssize(panels), choose_grain(kPanelRows * rows.cols(), 1 << 15), [&](Index p) {
    total += panels[p].encode(routines, rows.slice_rows(get_block(p, kPanelRows).within({0, rows.rows()})));
  });
  return total / static_cast<double>(panels.size());
}

}  // namespace

void linear_integer(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y) {
  const digits::Routines& routines = *engine.simd.digits;
  const Index depth = x.cols();
  std::vector<Panel> tokens = make_panels(x.rows(), depth);
  const double token_fraction = encode_panels(routines, x, tokens);
  if (token_fraction > kMaxLowFraction) return linear_fp64(engine, x, weight, y);

  constexpr Index kBlockRows = kWeightPanelsAtOnce * kPanelRows;
  parallel_for(weight.rows(), kBlockRows * choose_grain(kBlockRows * x.size(), 1 << 22), [&](Range task) {
    std::vector<Panel> storage = make_panels(std::min(kBlockRows, task.size()), depth);
    const Buffer<digits::PanelSums> sums(kTokenPanelsAtOnce * kWeightPanelsAtOnce);
    LateTiers late_tiers(engine, x, weight, y);
    for_each_block(task, kBlockRows, [&](Range rows) {
      const auto weights = std::span(storage).first(ceil_div(rows.size(), kPanelRows));
      if (token_fraction + encode_panels(routines, weight.slice_rows(rows), weights) > kMaxLowFraction)
        return linear_fp64(engine, x, weight.slice_rows(rows), y.slice_cols(rows));
      engine.count(Tier::linear_integer, x.rows() * rows.size());
      for_each_block({0, std::ssize(tokens)}, kTokenPanelsAtOnce, [&](Range group) {
        multiply_panels(routines, std::span(tokens).subspan(group.begin, group.size()), weights, depth, sums);
        for (Index i = 0; i < group.size() * std::ssize(weights); ++i) {
          const Index p = group.begin + i / std::ssize(weights);
          const Index q = i % std::ssize(weights);
          const Index first_token = p * kPanelRows;
          const Index first_row = rows.begin + q * kPanelRows;
          std::array<std::int32_t, kPanelRows * kPanelRows> undecided;
          const Index undecided_count = routines.finish(
              y.format(), sums[i], tokens[p].get_bounds(), tokens[p].get_row_count(), weights[q].get_bounds(),
              weights[q].get_row_count(), y.at(first_token, first_row), y.stride(), undecided.data());
          for (const std::int32_t index : std::span(undecided).first(undecided_count))
            late_tiers.decide(first_token + index / kPanelRows, first_row + index % kPanelRows);
        }
      });
    });
  });
}

}  // namespace ulpgate::kernels
