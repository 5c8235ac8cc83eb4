#include "kernels/cpu/linear_bf16.h"

#include <tuple>
#include <utility>

#include "core/error.h"
#include "core/float_environment.h"
#include "core/parallel.h"
#include "kernels/cpu/bf16_dot.h"
#include "kernels/cpu/bf16_packed.h"
#include "kernels/cpu/late_tiers.h"
#include "kernels/cpu/streams.h"

// The tiers and the blocking of the bf16 linear map. bf16_dot.h has the loops, and their bounds.
namespace ulpgate::kernels {

#if defined(__x86_64__)
namespace {

using bf16::Element;
using bf16::kPanelTokens;
using bf16::kTileRows;
using bf16::Norms;

constexpr Index kMaxDotTokenCount = 8;  // with more, tiles beat separate dot products
constexpr Index kMaxBlockRowCount = 128;
constexpr Index kPanelsPerTask = 8;

class Bf16Linear {
 public:
  Bf16Linear(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y)
      : engine_(engine), x_(x), weight_(weight), y_(y), depth_(x.cols()) {}

  void multiply_by_dots() const {
    std::array<float, kMaxDotTokenCount> norms{};
    for (Index t = 0; t < x_.rows(); ++t) norms[t] = bf16::compute_norms(x_.at<Element>(t), depth_).plain;
    parallel_for(weight_.rows(), streaming_grain(weight_.rows(), depth_ * weight_.element_bytes()),
                 [&](Range task) {
                   Retries retries(*this);
                   for_each_stream_step(task, [&](const std::array<Index, kDotRows>& rows) {
                     bf16::Rows elements{};
                     for (Index r = 0; r < kDotRows; ++r) elements[r] = weight_.at<Element>(rows[r]);
                     std::array<float, kDotRows> weight_norms{};
                     for (Index t = 0; t < x_.rows(); ++t) {
                       std::array<Element, kDotRows> results{};
                       unsigned undecided = bf16::dot_rows(x_.at<Element>(t), norms[t], elements, depth_,
                                                           t == 0, weight_norms, results);
                       for (Index r = 0; r < kDotRows; ++r) *y_.at<Element>(t, rows[r]) = results[r];
                       for (; undecided != 0; undecided &= undecided - 1) {
                         const int r = std::countr_zero(undecided);
                         retries.add(t, rows[r], norms[t] * weight_norms[r]);
                       }
                     }
                   });
                   retries.finish();
                 });
  }

  void multiply_packed(const bf16::PackedWeight& packed) const {
    const std::vector<Element> x = packed.padded_token(x_.at<Element>(0));
    const float norm = bf16::compute_norms(x.data(), depth_).plain;
    parallel_for(packed.groups(), streaming_grain(packed.groups(), packed.group_bytes()), [&](Range groups) {
      LateTiers late_tiers(engine_, x_, weight_, y_);
      const Buffer<Element> row(std::ssize(x));
      for (Index group = groups.begin; group < groups.end; ++group) {
        for (auto left = packed.multiply(group, x.data(), norm, y_.at<Element>(0)); left != 0;
             left &= left - 1) {
          const Index n = group * bf16::PackedWeight::kGroupRows + std::countr_zero(left);
          packed.unpack(n, row);
          late_tiers.decide(0, n, reinterpret_cast<const std::byte*>(&row[0]));
        }
      }
    });
  }

  void multiply_by_tiles() const {
    const Index panels = ceil_div(x_.rows(), kPanelTokens);
    const Matrix packed(Format::bf16, panels, bf16::unpack_quarter(depth_));
    TokenNorms norms{std::vector<float>(panels * kPanelTokens), std::vector<float>(panels * kPanelTokens)};
    parallel_for(panels, choose_grain(packed.cols(), 1 << 16), [&](Range panel_range) {
      for (Index p = panel_range.begin; p < panel_range.end; ++p) {
        const Range tokens = get_block(p, kPanelTokens).within({0, x_.rows()});
        bf16::pack_panel(x_.at<Element>(tokens.begin), x_.stride(), tokens.size(), depth_,
                         packed.at<Element>(p));
        for (Index t = tokens.begin; t < tokens.end; ++t) {
          const Norms row_norms = bf16::compute_norms(x_.at<Element>(t), depth_);
          norms.plain[t] = row_norms.plain;
          norms.weighted[t] = row_norms.weighted;
        }
      }
    });
    // A block of weights stays in L2 while the panels pass, and for the retries.
    constexpr Index kBlockElements = 170'000;
    const Index block_rows = std::clamp<Index>(kBlockElements / depth_ / 32 * 32, 32, kMaxBlockRowCount);
    const Index groups = ceil_div(panels, kPanelsPerTask);
    parallel_for_each(ceil_div(weight_.rows(), block_rows) * groups, 1, [&](Index task) {
      multiply_block(get_block(task / groups, block_rows).within({0, weight_.rows()}),
                     get_block(task % groups, kPanelsPerTask).within({0, panels}), packed, norms);
    });
  }

 private:
  struct TokenNorms {
    std::vector<float> plain;
    std::vector<float> weighted;
  };

  // The later tiers, for one task. Undecided results wait until there are four.
  class Retries {
   public:
    explicit Retries(const Bf16Linear& owner)
        : owner_(owner), late_tiers_(owner.engine_, owner.x_, owner.weight_, owner.y_) {}

    // `bound` is at least Σ|x·w|.
    void add(Index t, Index n, float bound) {
      x_[waiting_] = owner_.x_.at<Element>(t);
      w_[waiting_] = owner_.weight_.at<Element>(n);
      bounds_[waiting_] = bound;
      indices_[waiting_] = {t, n};
      if (++waiting_ == kDotRows) run();
    }

    void finish() {
      for (Index i = waiting_; i < kDotRows; ++i) std::tie(x_[i], w_[i]) = std::pair(x_[0], w_[0]);
      if (waiting_ > 0) run();
      owner_.engine_.count(Tier::linear_compensated, compensated_);
    }

   private:
    void run() {
      std::array<Element, kDotRows> results{};
      const unsigned undecided = bf16::compensated_dots(x_, w_, bounds_, owner_.depth_, results);
      for (Index i = 0; i < waiting_; ++i) {
        const auto [t, n] = indices_[i];
        *owner_.y_.at<Element>(t, n) = results[i];
        if ((undecided >> i & 1) != 0) late_tiers_.decide(t, n);
      }
      compensated_ += std::exchange(waiting_, 0);
    }

    const Bf16Linear& owner_;
    LateTiers late_tiers_;
    bf16::Rows x_{};
    bf16::Rows w_{};
    std::array<float, kDotRows> bounds_{};
    std::array<std::pair<Index, Index>, kDotRows> indices_{};
    Index waiting_ = 0;
    Index compensated_ = 0;
  };

  void multiply_block(Range rows, Range panels, const Matrix& packed, const TokenNorms& norms) const {
    std::array<float, kMaxBlockRowCount> plain{};
    std::array<float, kMaxBlockRowCount> weighted{};
    for (Index n = 0; n < rows.size(); ++n) {
      const Norms row_norms = bf16::compute_norms(weight_.at<Element>(rows.begin + n), depth_);
      plain[n] = row_norms.plain;
      weighted[n] = row_norms.weighted;
    }
    Retries retries(*this);
    for (Index p = panels.begin; p < panels.end; ++p) {
      const Range tokens = get_block(p, kPanelTokens).within({0, x_.rows()});
      std::array<std::uint32_t, kMaxBlockRowCount> undecided{};  // a bit for each token
      for_each_block({0, rows.size()}, kTileRows, [&](Range tile) {
        bf16::multiply_tile({.weights = weight_.at<Element>(rows.begin + tile.begin),
                             .weight_stride = weight_.stride(),
                             .rows = tile.size(),
                             .weight_norms = &weighted[tile.begin],
                             .panel = packed.at<Element>(p),
                             .tokens = tokens.size(),
                             .token_norms = &norms.weighted[tokens.begin],
                             .depth = depth_,
                             .y = y_.at<Element>(tokens.begin, rows.begin + tile.begin),
                             .y_stride = y_.stride(),
                             .undecided = &undecided[tile.begin]});
      });
      // Token by token, so that x's row stays in L1.
      for (Index t = tokens.begin; t < tokens.end; ++t) {
        for (Index first = 0; first < rows.size(); first += 64) {
          for (std::uint64_t left = bf16::column_of_bits(&undecided[first], t - tokens.begin); left != 0;
               left &= left - 1) {
            const Index n = first + std::countr_zero(left);
            retries.add(t, rows.begin + n, norms.plain[t] * plain[n]);
          }
        }
      }
    }
    retries.finish();
  }

  Engine& engine_;
  const Matrix& x_;
  const Matrix& weight_;
  const Matrix& y_;
  Index depth_;
};

}  // namespace

bool has_bf16_dot() { return __builtin_cpu_supports("avx512bf16") != 0; }

void linear_bf16(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y) {
  engine.count(Tier::linear_fp32, y.size());
  const Bf16Linear product(engine, x, weight, y);
  x.rows() <= kMaxDotTokenCount ? product.multiply_by_dots() : product.multiply_by_tiles();
}

PackedGemv prepare_weight_bf16(const std::shared_ptr<Engine>& engine, const Matrix& weight) {
  std::optional<bf16::PackedWeight> packed = bf16::PackedWeight::of(weight);
  if (!packed) return nullptr;
  return [engine, weight,
          packed_weight = std::make_shared<const bf16::PackedWeight>(std::move(*packed))](const Matrix& x) {
    const DefaultFloatEnvironment environment;
    Matrix y(Format::bf16, 1, weight.rows());
    engine->count(Tier::linear_packed, y.size());
    Bf16Linear(*engine, x, weight, y).multiply_packed(*packed_weight);
    return y;
  };
}

#else

bool has_bf16_dot() { return false; }

void linear_bf16(Engine& /*engine*/, const Matrix& /*x*/, const Matrix& /*weight*/, const Matrix& /*y*/) {
  fail("the bf16 dot product needs an x86-64 CPU");
}

PackedGemv prepare_weight_bf16(const std::shared_ptr<Engine>& /*engine*/, const Matrix& /*weight*/) {
  return nullptr;
}

#endif

}  // namespace ulpgate::kernels
