#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/float_environment.h"
#include "core/parallel.h"
#include "kernels/cpu/engine.h"
#include "kernels/cpu/last_tier.h"
#include "kernels/functions.h"

namespace ulpgate {
namespace kernels {
namespace {

constexpr Index kBlock = 512;         // elements of each value that are live at once, in L1
constexpr Index kSlot = kBlock + 16;  // room for a last vector that starts anywhere
constexpr Index kTaskElements = 1 << 14;

// Elements go straight into the lanes of a vector, which beats gathers, permutes and single stores.
template <typename Element>
void look_up(const Element* __restrict table, const std::uint16_t* __restrict keys, Index count,
             Element* __restrict out) {
  using Lanes [[gnu::vector_size(16)]] = Element;
  constexpr Index kLanes = sizeof(Lanes) / sizeof(Element);
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Lanes lanes{};
    for (Index j = 0; j < kLanes; j += 4) {
      std::uint64_t four = 0;
      std::memcpy(&four, keys + i + j, sizeof four);
      for (Index k = 0; k < 4; ++k) lanes[j + k] = table[static_cast<std::uint16_t>(four >> 16 * k)];
    }
    std::memcpy(out + i, &lanes, sizeof lanes);
  }
  for (; i < count; ++i) out[i] = table[keys[i]];
}

// Runs a formula block by block, with every intermediate value held as an fp32.
class Interpreter {
 public:
  Interpreter(Engine& engine, std::span<const Step> steps, std::span<const Matrix> inputs,
              bool may_use_tables);
  [[nodiscard]] Matrix run() const;

 private:
  struct Plan {
    bool watch_ties = false;
    Format format = Format::fp32;  // what the step itself rounds to
    Matrix table;
  };
  struct Scratch {
    Buffer<float> values;
    Buffer<double> wide{kBlock};
    Buffer<std::int32_t> undecided{kBlock};
    Buffer<std::uint16_t> keys{2 * kBlock};
    Index ties = 0;
  };

  void load(const Matrix& input, Index row, Range cols, float* out) const;
  void run_step(std::size_t index, Index count, Scratch& scratch) const;
  void run_function(const Step& step, const float* a, const float* b, Index count, float* out,
                    Scratch& scratch) const;

  Engine& engine_;
  std::span<const Step> steps_;
  std::span<const Matrix> inputs_;
  std::vector<Plan> plans_;
};

Matrix get_table(Engine& engine, std::span<const Step> steps, std::span<const Matrix> inputs,
                 std::size_t variable) {
  return engine.tables.get(steps, inputs, variable, [&](std::span<const Matrix> all) {
    return Interpreter(engine, steps, all, false).run();
  });
}

Interpreter::Interpreter(Engine& engine, std::span<const Step> steps, std::span<const Matrix> inputs,
                         bool may_use_tables)
    : engine_(engine), steps_(steps), inputs_(inputs), plans_(steps.size()) {
  const auto get_format = [&](std::size_t value) {
    return value < inputs.size() ? inputs[value].format() : steps[value - inputs.size()].format;
  };
  const auto fits = [&](std::size_t value, Format format) {
    if (get_format(value) == format) return true;
    return value < inputs.size() && inputs[value].size() == 1 &&
           round_nearest(format, inputs[value].get(0, 0)) == inputs[value].get(0, 0);
  };
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    if (!is_16_bit(step.format)) continue;
    // For operands of the result's own format, fp32 has the 2p + 2 bits that make a second rounding
    // harmless (Figueroa, 1995).
    plans_[i].watch_ties = !fits(step.left, step.format) || !fits(step.right, step.format);
    // Storing rounds the last result.
    if (i + 1 < steps.size() || plans_[i].watch_ties) plans_[i].format = step.format;
    if (may_use_tables && is_transcendental(step.op) && !is_binary(step.op) &&
        get_format(step.left) == step.format) {
      const Matrix variable = Matrix::view(step.format, 0, 0, nullptr);
      plans_[i].table = get_table(engine, std::array{Step{step.op, step.format, 0, 0}}, {&variable, 1}, 0);
    }
  }
}

void Interpreter::load(const Matrix& input, Index row, Range cols, float* out) const {
  if (input.cols() == 1) {
    std::fill_n(out, padded(cols.size()), static_cast<float>(get_broadcast(input, row, 0)));
    return;
  }
  // A narrower input starts again where it ends.
  Index first = cols.begin < input.cols() ? cols.begin : cols.begin % input.cols();
  for (Index done = 0; done < cols.size(); first = 0) {
    const Index count = std::min(cols.size() - done, input.cols() - first);
    engine_.simd.to_float(input.format(), input.at(input.rows() == 1 ? 0 : row, first), count, out + done);
    done += count;
  }
}

void Interpreter::run_function(const Step& step, const float* a, const float* b, Index count, float* out,
                               Scratch& scratch) const {
  const Simd& simd = engine_.simd;
  double* estimates = scratch.wide;
  simd.to_double(Format::fp32, reinterpret_cast<const std::byte*>(a), count, estimates);
  if (step.op == Scalar::exp) {
    simd.exp(estimates, count, 0);
  } else if (step.op == Scalar::sigmoid) {
    simd.scale(estimates, count, -1);
    simd.exp(estimates, count, 0);
    for (Index i = 0; i < count; ++i) estimates[i] = 1 / (1 + estimates[i]);
  } else {
    for (Index i = 0; i < count; ++i) estimates[i] = evaluate_with_libm(step.op, a[i], b[i]);
  }
  const Index left = simd.try_round_interval(step.format, {estimates, nullptr, kLibraryError, count}, out,
                                             scratch.undecided);
  for (const std::int32_t i : scratch.undecided.first(left)) {
    out[i] = static_cast<float>(function_by_mpfr(step.op, step.format, a[i], b[i]));
  }
  engine_.count(Tier::function_mpfr, left);
}

void Interpreter::run_step(std::size_t index, Index count, Scratch& scratch) const {
  const Simd& simd = engine_.simd;
  const Step& step = steps_[index];
  const Plan& plan = plans_[index];
  const float* a = scratch.values + step.left * kSlot;
  const float* b = scratch.values + step.right * kSlot;
  float* out = scratch.values + (inputs_.size() + index) * kSlot;
  if (!plan.table.empty()) {
    std::uint16_t* results = scratch.keys + kBlock;
    simd.from_float(step.format, a, count, reinterpret_cast<std::byte*>(&scratch.keys[0]));
    look_up<std::uint16_t>(plan.table.at<std::uint16_t>(0), scratch.keys, count, results);
    simd.to_float(step.format, reinterpret_cast<std::byte*>(results), count, out);
  } else if (is_transcendental(step.op)) {
    run_function(step, a, b, count, out, scratch);
  } else if (simd.arithmetic(step.op, plan.format, a, b, count, out, plan.watch_ties)) {
    for (Index i = 0; i < count; ++i)
      out[i] = static_cast<float>(round_arithmetic(step.op, step.format, a[i], b[i]));
    scratch.ties += count;
  }
}

Matrix Interpreter::run() const {
  const Extent extent = broadcast_extent(inputs_);
  Matrix result(steps_.back().format, extent.rows, extent.cols);
  const Index blocks = ceil_div(extent.cols, kBlock);
  const Index width = std::min(extent.cols, kBlock);
  const Index values = std::ssize(inputs_) + std::ssize(steps_);
  // A last cast is the rounding that storing does anyway.
  const bool ends_in_cast = steps_.back().op == Scalar::cast;
  parallel_for(extent.rows * blocks, choose_grain(width, kTaskElements), [&](Range items) {
    Scratch scratch{Buffer<float>(values * kSlot)};
    for (Index item = items.begin; item < items.end; ++item) {
      const Index row = item / blocks;
      const Range cols = get_block(item % blocks, kBlock).within({0, extent.cols});
      for (std::size_t i = 0; i < inputs_.size(); ++i) {
        float* value = scratch.values + i * kSlot;
        // An input whose width divides a block's is the same in every block of its row.
        if (inputs_[i].cols() == extent.cols || kBlock % inputs_[i].cols() != 0) {
          load(inputs_[i], row, cols, value);
        } else if (item == items.begin || (cols.begin == 0 && inputs_[i].rows() > 1)) {
          load(inputs_[i], row, {0, width}, value);
        }
      }
      for (std::size_t i = 0; i < steps_.size() - (ends_in_cast ? 1 : 0); ++i)
        run_step(i, cols.size(), scratch);
      const float* last = scratch.values + (ends_in_cast ? steps_.back().left : values - 1) * kSlot;
      engine_.simd.from_float(result.format(), last, cols.size(), result.at(row, cols.begin));
    }
    engine_.count(Tier::arithmetic_tie, scratch.ties);
  });
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    const bool is_function = is_transcendental(steps_[i].op);
    engine_.count(!is_function              ? Tier::arithmetic_fp32
                  : plans_[i].table.empty() ? Tier::function_fp64
                                            : Tier::function_table,
                  result.size());
  }
  return result;
}

Matrix apply_table(Engine& engine, const Matrix& table, const Matrix& x) {
  Matrix y = table.like(x.rows(), x.cols());
  const Index blocks = ceil_div(x.cols(), kTaskElements);
  parallel_for(x.rows() * blocks, choose_grain(std::min(x.cols(), kTaskElements), 2 * kTaskElements),
               [&](Range items) {
                 for (Index item = items.begin; item < items.end; ++item) {
                   const Index row = item / blocks;
                   const Range cols = get_block(item % blocks, kTaskElements).within({0, x.cols()});
                   const auto* keys = x.at<std::uint16_t>(row, cols.begin);
                   if (y.element_bytes() == 2) {
                     look_up(table.at<std::uint16_t>(0), keys, cols.size(),
                             y.at<std::uint16_t>(row, cols.begin));
                   } else {
                     look_up(table.at<float>(0), keys, cols.size(), y.at<float>(row, cols.begin));
                   }
                 }
               });
  engine.count(Tier::function_table, y.size());
  return y;
}

}  // namespace
}  // namespace kernels

Matrix Kernels::elementwise(std::span<const Step> steps, std::span<const Matrix> inputs) const {
  const DefaultFloatEnvironment environment;
  for (const Matrix& input : inputs) {
    if (input.format() != Format::fp64) continue;
    // Only loading meets fp64, in a checkpoint that stores it: each such input is cast by one step.
    std::vector<Matrix> narrowed(inputs.begin(), inputs.end());
    for (const Step& step : steps) {
      if (step.left >= std::ssize(inputs) || inputs[step.left].format() != Format::fp64) continue;
      const Matrix& wide = inputs[step.left];
      narrowed[step.left] = Matrix::generate(step.format, wide.rows(), wide.cols(), [&](Index r, Index c) {
        return kernels::round_nearest(step.format, wide.get(r, c));
      });
    }
    return kernels::Interpreter(*engine_, steps, narrowed, true).run();
  }

  if (const std::optional<std::size_t> variable = kernels::find_table_input(steps, inputs))
    return kernels::apply_table(*engine_, kernels::get_table(*engine_, steps, inputs, *variable),
                                inputs[*variable]);
  return kernels::Interpreter(*engine_, steps, inputs, true).run();
}

}  // namespace ulpgate
