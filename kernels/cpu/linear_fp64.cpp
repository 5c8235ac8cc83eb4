#include "core/parallel.h"
#include "kernels/cpu/engine.h"
#include "kernels/cpu/exact_sum.h"
#include "kernels/cpu/linear_tiers.h"
#include "kernels/cpu/streams.h"
#include "kernels/rounding.h"

// The linear map in fp64, for every path and format.
//
// Each product is exact, and none overflows or underflows, so only additions round. If no term passes
// through more than d of them, the error is at most about d·2^-53·Σ|x·w| ≤ d·2^-53·Σ|x|·max|w|.
// Infinities and NaNs come out as IEEE 754 has them, which is what the contract asks.
namespace ulpgate::kernels {
namespace {

constexpr Index kBlockRows = 96;        // weight rows in one task
constexpr Index kMaxDotTokenCount = 5;  // with more, tiles beat separate dot products

class Fp64Linear {
 public:
  Fp64Linear(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y)
      : engine_(engine),
        simd_(engine.simd),
        x_(x),
        weight_(weight),
        y_(y),
        depth_(x.cols()),
        magnitudes_(x.rows()) {}

  void multiply_by_dots() {
    const Index stride = padded(depth_);
    const Buffer<double> x(x_.rows() * stride);
    for (Index t = 0; t < x_.rows(); ++t) widen_token(t, x + t * stride);
    parallel_for(
        weight_.rows(), streaming_grain(weight_.rows(), depth_ * weight_.element_bytes()), [&](Range task) {
          const Index width = padded(task.size()) + 16;
          std::vector<double> sums(x_.rows() * width);
          std::vector<double> largest(width);
          for_each_stream_step(task, [&](const std::array<Index, kDotRows>& rows) {
            std::array<const std::byte*, kDotRows> elements{};
            for (Index r = 0; r < kDotRows; ++r) elements[r] = weight_.at(rows[r]);
            for (Index t = 0; t < x_.rows(); ++t) {
              std::array<Totals, kDotRows> totals{};
              simd_.dot_rows(weight_.format(), elements.data(), x + t * stride, depth_, totals.data());
              for (Index r = 0; r < kDotRows; ++r) {
                sums[t * width + rows[r] - task.begin] = totals[r].sum;
                largest[rows[r] - task.begin] = totals[r].largest;
              }
            }
          });
          ExactDots exact(simd_, x_, weight_);
          for_each_block({0, task.size()}, kBlockRows, [&](Range subrange) {
            for (Index t = 0; t < x_.rows(); ++t)
              finish(t, subrange.shifted(task.begin), &sums[t * width + subrange.begin],
                     &largest[subrange.begin], depth_, exact);
          });
        });
  }

  void multiply_by_tiles() {
    const Index tile = simd_.tile_tokens;
    const Index panels = ceil_div(x_.rows(), tile);
    const Index slabs = ceil_div(depth_, kTileDepth);
    // In the order of use: [slab of kTileDepth terms][panel of tokens][term][token].
    const Matrix packed(Format::fp64, slabs * panels, kTileDepth * tile);
    parallel_for(panels, choose_grain(depth_ * tile, 1 << 15), [&](Range subrange) {
      const Index stride = padded(depth_) + 8;  // not a multiple of a page, which would alias in L1
      const Buffer<double> tokens(tile * stride);
      for (Index p = subrange.begin; p < subrange.end; ++p) {
        for (Index i = 0; i < tile; ++i) widen_token(p * tile + i, tokens + i * stride);
        for (Index k = 0; k < depth_; ++k) {
          auto* out = packed.at<double>(k / kTileDepth * panels + p, k % kTileDepth * tile);
          for (Index i = 0; i < tile; ++i) out[i] = tokens[i * stride + k];
        }
      }
    });
    // As many blocks for each thread, in whole tiles.
    const Index blocks = get_thread_count() * ceil_div(weight_.rows(), get_thread_count() * kBlockRows);
    const Index block_rows =
        simd_.tile_rows * ceil_div(weight_.rows(), std::max<Index>(1, blocks) * simd_.tile_rows);
    parallel_for(weight_.rows(), std::max<Index>(1, block_rows),
                 [&](Range rows) { multiply_block(rows, packed, panels); });
  }

 private:
  // Past the last token, zeros.
  void widen_token(Index t, double* out) {
    if (t >= x_.rows()) {
      std::fill_n(out, depth_, 0.0);
      return;
    }
    simd_.to_double(x_.format(), x_.at(t), depth_, out);
    magnitudes_[t] = simd_.sum_of_magnitudes(out, depth_);
  }

  void multiply_block(Range rows, const Matrix& packed, Index panels) const {
    const Index tile = simd_.tile_tokens;
    const Index tiled_rows = ceil_div(rows.size(), simd_.tile_rows) * simd_.tile_rows;
    const Buffer<double> weights(kBlockRows * kTileDepth);
    const Buffer<double> sums(panels * kBlockRows * tile);  // [panel][weight row][token]
    std::array<double, padded(kBlockRows)> largest{};
    for (Index n = 0; n < rows.size(); ++n)
      largest[n] = get_max_magnitude(weight_.slice_rows(get_block(rows.begin + n, 1)));
    std::fill_n(&sums[0], panels * kBlockRows * tile, 0.0);
    std::fill(weights + rows.size() * kTileDepth, weights + tiled_rows * kTileDepth, 0.0);
    for_each_block({0, depth_}, kTileDepth, [&](Range terms) {
      for (Index n = 0; n < rows.size(); ++n) {
        const std::byte* elements = weight_.at(rows.begin + n, terms.begin);
        const Index slab_bytes = kTileDepth * weight_.element_bytes();
        for (Index line = 0; line < slab_bytes; line += 64)
          __builtin_prefetch(elements + slab_bytes + line, 0, 2);
        simd_.to_double(weight_.format(), elements, terms.size(), weights + n * kTileDepth);
      }
      for (Index p = 0; p < panels; ++p) {
        const auto* x = packed.at<double>(terms.begin / kTileDepth * panels + p);
        for (Index n = 0; n < tiled_rows; n += simd_.tile_rows) {
          simd_.gemm_tile(weights + n * kTileDepth, x, terms.size(), sums + (p * kBlockRows + n) * tile,
                          tile);
        }
      }
    });
    std::array<double, padded(kBlockRows)> column{};
    ExactDots exact(simd_, x_, weight_);
    for (Index t = 0; t < x_.rows(); ++t) {
      const double* row_sums = sums + t / tile * kBlockRows * tile + t % tile;
      for (Index n = 0; n < rows.size(); ++n) column[n] = row_sums[n * tile];
      finish(t, rows, column.data(), largest.data(), std::min(depth_, kTileDepth) + depth_ / kTileDepth,
             exact);
    }
  }

  void finish(Index t, Range rows, const double* sums, const double* largest, Index additions,
              ExactDots& exact) const {
    std::array<float, padded(kBlockRows)> results{};
    std::array<std::int32_t, kBlockRows> undecided{};
    // The 1% covers second-order terms and the rounding of Σ|x|; the 4, the ends of the interval.
    const double scale = 1.01 * static_cast<double>(additions + 4) * kUnit64 * magnitudes_[t];
    const Index left = simd_.try_round_interval(y_.format(), {sums, largest, scale, rows.size()},
                                                results.data(), undecided.data());
    for (const std::int32_t n : std::span(undecided.data(), left)) {
      results[n] = static_cast<float>(round_nearest(y_.format(), exact.of(t, rows.begin + n)));
    }
    engine_.count(Tier::linear_exact, left);
    simd_.from_float(y_.format(), results.data(), rows.size(), y_.at(t, rows.begin));
  }

  Engine& engine_;
  const Simd& simd_;
  const Matrix& x_;
  const Matrix& weight_;
  const Matrix& y_;
  Index depth_;
  std::vector<double> magnitudes_;  // Σ|x| of each token
};

}  // namespace

void linear_fp64(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y) {
  engine.count(Tier::linear_fp64, y.size());
  Fp64Linear product(engine, x, weight, y);
  x.rows() <= kMaxDotTokenCount ? product.multiply_by_dots() : product.multiply_by_tiles();
}

}  // namespace ulpgate::kernels
