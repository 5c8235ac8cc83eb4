#include "core/expression.h"

#include <numeric>
#include <ranges>

#include "core/evaluator.h"
#include "core/graph.h"
#include "core/operators/patterns.h"
#include "tools/testing/testing.h"
#include "ulpgate/backends.h"

namespace ulpgate::testing {
namespace {

constexpr Rounding f = to_fp32;

Expr make_tensor(const Shape& shape, const std::vector<double>& values, Format format = Format::fp32) {
  return literal("x", make_row(format, values), shape);
}

// 0, 1, 2 and so on, in row-major order.
Expr make_iota(const Shape& shape) {
  std::vector<double> values(count_elements(shape));
  std::iota(values.begin(), values.end(), 0.0);
  return make_tensor(shape, values);
}

// In row-major order, from the reference, which the kernels must agree with.
std::vector<double> evaluate_flat(const Expr& expr, Range tokens = {}) {
  const Matrix value = evaluate_fixed(Reference(), expr, tokens);
  EXPECT_TRUE(has_same_bits(value, evaluate_fixed(Kernels(), expr, tokens)));
  return value.reshaped(1, value.size()).values(0);
}

using ::testing::ElementsAre;

TEST(Expression, RejectsShapesWhenANodeIsBuilt) {
  const Expr x = make_iota({2, 4});
  const Expr integers = make_tensor({2}, {0, 1}, Format::int64);
  for (const auto& [build, message] : std::vector<std::pair<std::function<Expr()>, std::string>>{
           {[&] { return f(x + make_iota({2, 2})); }, "[2, 4] and [2, 2]"},
           {[&] { return f(matmul(x, x)); }, "same fixed K"},
           {[&] { return f(linear(x, x, make_iota({4}))); }, "bias must have shape [N]"},
           {[&] { return f(matmul(make_iota({2, 1, 4}), make_iota({3, 4, 1}))); }, "matmul: batch"},
           {[&] { return f(rms_norm(x, 0, make_iota({2}))); }, "gain"},
           {[&] { return reshape(x, {3, 3}); }, "cannot become [3, 3]"},
           {[&] { return split_heads(x, 3); }, "cannot become"},
           {[&] { return slice(x, 1, {2, 5}); }, "range [2, 5)"},
           {[&] { return permute(x, {0, 0}); }, "each axis once"},
           {[&] { return concat({x, make_iota({3, 4})}, 1); }, "only in the concatenated axis"},
           {[&] { return gather(x, x); }, "indices must be int64"},
           {[&] { return select(x, x, x); }, "condition must be bool"},
           {[&] { return f(exp(integers)); }, "must be floating-point"},
           {[&] { return to_int64(integers / -integers); }, "exact operation"}}) {
    EXPECT_THAT(get_error_message(build), HasSubstr(message));
  }
}

TEST(Expression, BroadcastsAsNumPyDoes) {
  const Expr sum = f(f(make_iota({2, 1, 2}) * constant(10)) + make_iota({3, 1}));
  EXPECT_EQ(sum->shape, (Shape{2, 3, 2}));
  EXPECT_THAT(evaluate_flat(sum), ElementsAre(0, 10, 1, 11, 2, 12, 20, 30, 21, 31, 22, 32));
}

// Each element against its definition by indices, for seeded shapes with axes of extent 1 and missing axes.
TEST(Expression, BroadcastsAndPermutesSeededShapes) {
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    Shape shape(1 + random.below(4));
    for (Index& extent : shape) extent = 1 + random.below(4);
    Shape reduced(shape.begin() + random.below(std::ssize(shape)), shape.end());
    for (Index& extent : reduced) extent = random.below(2) == 0 ? 1 : extent;
    Shape axes(shape.size());
    std::ranges::iota(axes, 0);
    for (Index i = 1; i < std::ssize(axes); ++i) std::swap(axes[i], axes[random.below(i + 1)]);

    const Expr result = permute(f(f(make_iota(shape) * constant(1000)) + make_iota(reduced)), axes);
    const std::vector<double> values = evaluate_flat(result);
    for (Index i = 0; i < std::ssize(values); ++i) {
      Shape index(shape.size());
      for (Index axis = std::ssize(axes) - 1, rest = i; axis >= 0; rest /= result->shape[axis--])
        index[axes[axis]] = rest % result->shape[axis];
      const auto get_offset = [&](const Shape& extents) {
        Index offset = 0;
        for (const auto [position, extent] : std::views::zip(std::span(index).last(extents.size()), extents))
          offset = offset * extent + position % extent;
        return offset;
      };
      ASSERT_EQ(values[i], 1000 * get_offset(shape) + get_offset(reduced))
          << describe(shape) << describe(reduced) << describe(axes);
    }
  }
}

TEST(Expression, MultipliesBatchesOfMatrices) {
  const Expr product = f(matmul(make_iota({2, 1, 1, 2}), make_iota({2, 2, 2}), make_tensor({2}, {100, 200})));
  EXPECT_EQ(product->shape, (Shape{2, 2, 1, 2}));
  EXPECT_THAT(evaluate_flat(product), ElementsAre(102, 203, 106, 207, 106, 211, 126, 231));
}

TEST(Expression, RoundsAProductAndItsBiasOnce) {
  const auto make_bf16 = [](const Shape& shape, const std::vector<double>& values) {
    return make_tensor(shape, values, Format::bf16);
  };
  // The product is a tie, which the bias breaks upward.
  const Expr y = Rounding{Format::bf16}(
      linear(make_bf16({1, 2}, {1, 0x1p-8}), make_bf16({1, 2}, {1, 1}), make_bf16({1}, {0x1p-60})));
  EXPECT_THAT(evaluate_flat(y), ElementsAre(1 + 0x1p-7));
}

TEST(Expression, ComputesWithIntegersAndBooleans) {
  const Expr two = make_tensor({}, {2}, Format::int64);
  const Expr doubled = to_int64(positions(1) * two);
  EXPECT_THAT(evaluate_flat(doubled, {1, 4}), ElementsAre(4, 6, 8));
  const Expr is_early = compare(positions(), Comparison::less, two);
  EXPECT_THAT(evaluate_flat(select(is_early, f(doubled), constant(-1)), {0, 3}), ElementsAre(2, 4, -1));
  EXPECT_THAT(evaluate_flat(gather(make_iota({5, 2}), doubled), {0, 2}), ElementsAre(4, 5, 8, 9));
  EXPECT_THAT(get_error_message([&] { evaluate_flat(gather(make_iota({5, 2}), doubled), {0, 3}); }),
              HasSubstr("6"));
  const Expr large = make_tensor({}, {0x1p62}, Format::int64);
  EXPECT_THAT(get_error_message([&] { evaluate_flat(to_int64(large * two)); }), HasSubstr("overflow"));
}

TEST(Expression, ReducesToTheMaximum) {
  const std::vector<double> maxima =
      evaluate_flat(reduce_max(make_tensor({3, 3}, {1, 7, 2, -3, -kInfinity, -2, 1, kNaN, 5})));
  EXPECT_THAT(maxima, ElementsAre(7, -2, ::testing::IsNan()));
}

TEST(Expression, PrintsALongSharedSubexpressionOnce) {
  const Expr x = make_iota({2});
  const Expr shared = f(exp(f(sigmoid(f(x * constant(1.5))))));
  EXPECT_EQ(to_text(f(shared * f(shared + x))),
            "f(v1 * f(v1 + x)), where v1 = f(exp(f(sigmoid(f(x * 1.5)))))");
}

TEST(Expression, LimitsItsDepth) {
  Expr x = make_iota({2});
  for (Index i = 0; i < kMaxExpressionDepth; ++i) x = -x;
  EXPECT_THAT(evaluate_flat(x), ElementsAre(0, 1));
  EXPECT_THAT(get_error_message([&] { x = -x; }), HasSubstr("over 10000 levels deep"));
}

// Each read of the stage gives a new buffer, so the buffers that are alive can be counted.
class CountingSource final : public StageSource {
 public:
  Matrix read(const Node& leaf, Range rows) override {
    ++read_count;
    max_alive_count = std::max(max_alive_count, owner_.use_count());
    return Matrix::view(Format::fp32, rows.size(), leaf.width, owner_->data(), owner_);
  }

  Index read_count = 0;
  long max_alive_count = 0;

 private:
  std::shared_ptr<std::array<float, 4>> owner_ =
      std::make_shared<std::array<float, 4>>(std::array<float, 4>{1, 2, 3, 4});
};

Expr make_stage_input(Index index) {
  return Expr({.kind = op::StageInput{"x", index}, .format = Format::fp32, .shape = {kTokenAxis, 4}});
}

TEST(Schedule, EvaluatesEachNodeOnce) {
  Expr x = make_stage_input(0);
  for (int block = 0; block < 20; ++block) x = f(x + f(rms_norm(x, 0)));
  const Kernels kernels;
  CountingSource source;
  Evaluator(kernels, source, std::vector<Index>(1)).evaluate(x, {0, 1});
  EXPECT_EQ(kernels.get_entry_count(Tier::norm_fp64), 20 * 4);
  EXPECT_EQ(source.read_count, 1);
}

TEST(Schedule, FreesEachValueAfterItsLastUse) {
  Expr total = make_stage_input(0);
  for (Index i = 1; i < 50; ++i) total = f(rms_norm(f(total + make_stage_input(i)), 0));
  CountingSource source;
  Evaluator(Kernels(), source, std::vector<Index>(1)).evaluate(total, {0, 1});
  EXPECT_EQ(source.read_count, 50);
  EXPECT_LE(source.max_alive_count, 3);
}

}  // namespace
}  // namespace ulpgate::testing
