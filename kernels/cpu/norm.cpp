#include <cmath>
#include <numeric>
#include <optional>

#include "core/float_environment.h"
#include "core/parallel.h"
#include "kernels/cpu/engine.h"
#include "kernels/cpu/exact_sum.h"
#include "kernels/cpu/last_tier.h"
#include "kernels/rounding.h"

// The reductions over groups of columns: norms, lengths and sums.
namespace ulpgate {
namespace kernels {
namespace {

constexpr Index kTaskElements = 1 << 14;

// The gain and the bias, with room to read a whole vector from any column. Adding +0 turns an exact -0
// into +0, as a centered norm must; adding -0 changes nothing, as an uncentered one must.
struct Affine {
  Affine(const Simd& simd, const Norm& norm, Index width) : gain(width + 16), bias(width + 16) {
    std::fill_n(&gain[0], padded(width + 16), 1.0F);
    std::fill_n(&bias[0], padded(width + 16), norm.centered ? 0.0F : -0.0F);
    if (!norm.gain.empty()) simd.to_float(norm.gain.format(), norm.gain.at(0), width, gain);
    if (!norm.bias.empty()) simd.to_float(norm.bias.format(), norm.bias.at(0), width, bias);
    std::int32_t largest = 0;  // as bits, so that NaN counts
    for (Index c = 0; c < width; ++c) {
      bias[c] += norm.centered ? 0.0F : -0.0F;
      largest = std::max({largest, std::bit_cast<std::int32_t>(std::abs(gain[c])),
                          std::bit_cast<std::int32_t>(std::abs(bias[c]))});
    }
    is_moderate = largest < std::bit_cast<std::int32_t>(0x1p60F);
  }

  Buffer<float> gain;
  Buffer<float> bias;
  bool is_moderate;
};

// Takes groups through the tiers, one after another.
class NormTask {
 public:
  NormTask(Engine& engine, const Norm& norm, const Affine* affine, const Matrix& x, const Matrix& y)
      : engine_(engine),
        simd_(engine.simd),
        norm_(norm),
        affine_(affine),
        x_(x),
        y_(y),
        size_(norm.group),
        wide_(size_),
        results_(size_),
        undecided_(size_) {}

  void run(Range groups) {
    row_ = groups.begin * size_ / x_.cols();
    first_ = groups.begin * size_ % x_.cols();
    // Compute the next group's 1/sqrt before storing this group, to hide its latency.
    std::optional<Scaling> next = scaling_at(row_, first_);
    for (Index i = groups.begin; i < groups.end; ++i) {
      const std::optional<Scaling> scaling = next;
      const Index next_first = first_ + size_ < x_.cols() ? first_ + size_ : 0;
      const Index next_row = next_first == 0 ? row_ + 1 : row_;
      if (i + 1 < groups.end) next = scaling_at(next_row, next_first);
      if (scaling) {
        write_group(*scaling);
      } else {
        for (Index c = 0; c < size_; ++c) y_.set(row_, first_ + c, kNaN);
      }
      row_ = next_row;
      first_ = next_first;
    }
    engine_.count(Tier::norm_fp32, in_fp32_);
    engine_.count(Tier::norm_fp64, in_fp64_);
  }

 private:
  // Nothing if a number is not finite.
  [[nodiscard]] std::optional<Scaling> scaling_at(Index row, Index first) const {
    const Moments moments = simd_.moments(x_.format(), x_.at(row, first), size_, norm_.centered);
    if (!std::isfinite(moments.squares)) return std::nullopt;
    return compute_scaling(moments, size_, norm_.epsilon, norm_.centered);
  }

  void write_group(const Scaling& scaling) {
    const Format format = y_.format();
    const NormGroup group{size_, scaling, affine_ != nullptr ? affine_->gain + first_ : nullptr,
                          affine_ != nullptr ? affine_->bias + first_ : nullptr};
    Index left = size_;
    if (!scaling.is_accurate() || (affine_ != nullptr && !affine_->is_moderate)) {
      std::iota(&undecided_[0], &undecided_[size_], 0);
    } else if (is_16_bit(format) && x_.format() == format && scaling.relative < kUnit32 / 16 &&
               scaling.root > 0x1p-40 && scaling.root < 0x1p40) {
      in_fp32_ += size_;
      left = simd_.norm_fp32(format, group, x_.at(row_, first_), y_.at(row_, first_), undecided_);
      in_fp64_ += left;
      left = round_listed_intervals(scaling, left);
    } else {
      in_fp64_ += size_;
      simd_.to_double(x_.format(), x_.at(row_, first_), size_, wide_);
      left = simd_.norm_fp64(format, group, wide_, results_, undecided_);
      simd_.from_float(format, results_, size_, y_.at(row_, first_));
    }
    if (left > 0) exactly(left);
  }

  [[nodiscard]] double gain(Index i) const { return affine_ != nullptr ? affine_->gain[first_ + i] : 1.0; }
  [[nodiscard]] double bias(Index i) const { return affine_ != nullptr ? affine_->bias[first_ + i] : -0.0; }

  // Returns how many results it leaves listed as undecided.
  Index round_listed_intervals(const Scaling& scaling, Index listed) {
    const auto is_decided = [&](Index i) {
      const std::optional<double> result =
          try_round_normalized(y_.format(), scaling, x_.get(row_, first_ + i), gain(i), bias(i));
      y_.set(row_, first_ + i, result.value_or(0));
      return result.has_value();
    };
    return std::remove_if(&undecided_[0], &undecided_[listed], is_decided) - &undecided_[0];
  }

  void exactly(Index left) {
    const std::vector<double> x = x_.values(row_, {first_, first_ + size_});
    const ExactNorm moments(x, norm_.epsilon, norm_.centered);
    for (const std::int32_t i : undecided_.first(left)) {
      y_.set(row_, first_ + i, moments.result(y_.format(), x[i], gain(i), bias(i)));
    }
    engine_.count(Tier::norm_exact, left);
  }

  Engine& engine_;
  const Simd& simd_;
  const Norm& norm_;
  const Affine* affine_;  // null for an RMS norm with no gain
  const Matrix& x_;
  const Matrix& y_;
  Index size_;
  Buffer<double> wide_;
  Buffer<float> results_;
  Buffer<std::int32_t> undecided_;
  Index row_ = 0;
  Index first_ = 0;  // the group's first column
  Index in_fp32_ = 0;
  Index in_fp64_ = 0;
};

// One result for each group, from its numbers as doubles, which `reduce` may overwrite.
template <typename Reduce>
Matrix reduce_groups(const Simd& simd, Format format, const Matrix& x, Index group, const Reduce& reduce) {
  Matrix y(format, x.rows(), x.cols() / group);
  parallel_for(y.size(), choose_grain(group, kTaskElements), [&](Range items) {
    const Buffer<double> values(group);
    for (Index i = items.begin; i < items.end; ++i) {
      simd.to_double(x.format(), x.at(i / y.cols(), i % y.cols() * group), group, values);
      y.set(i / y.cols(), i % y.cols(), reduce(values));
    }
  });
  return y;
}

}  // namespace
}  // namespace kernels

Matrix Kernels::norm(Format format, const Matrix& x, const Norm& norm) const {
  const DefaultFloatEnvironment environment;
  Matrix y(format, x.rows(), x.cols());
  std::optional<kernels::Affine> affine;
  if (norm.centered || !norm.gain.empty()) affine.emplace(engine_->simd, norm, x.cols());
  parallel_for(x.size() / norm.group, choose_grain(norm.group, 2 * kernels::kTaskElements),
               [&](Range groups) {
                 kernels::NormTask(*engine_, norm, affine ? &*affine : nullptr, x, y).run(groups);
               });
  return y;
}

Matrix Kernels::sum(Format format, const Matrix& x, Index group) const {
  return kernels::reduce_groups(engine_->simd, format, x, group, [&](double* values) {
    // Fewer than n additions, each of a sum below n·largest, and the ends.
    const auto [total, largest] = engine_->simd.totals(values, group);
    const double radius = static_cast<double>((group + 2) * group) * kernels::kUnit64 * largest;
    const auto result = std::isfinite(total) ? kernels::try_round_interval(format, total, radius) : total;
    return result ? *result
                  : kernels::round_nearest(format, kernels::exact_sum(engine_->simd, values, group));
  });
}

Matrix Kernels::length(Format format, const Matrix& x, Index group) const {
  engine_->count(Tier::length_fp64, x.size() / group);
  return kernels::reduce_groups(engine_->simd, format, x, group, [&](double* values) {
    if (const auto result =
            kernels::try_round_length(format, engine_->simd.sum_of_squares(values, group), group))
      return *result;
    engine_->count(Tier::length_exact, 1);
    return kernels::length_exactly(format, {values, static_cast<std::size_t>(group)});
  });
}

}  // namespace ulpgate
