// Exact answers beside those of MPFR and Arb, on one thread. The peers' inputs are converted beforehand;
// ours are read from bf16 inside the timing.

#include <benchmark/benchmark.h>

#include "core/operators/hard_calls.h"
#include "core/parallel.h"
#include "reference/exact_dot.h"
#include "ulpgate/ulpgate.h"

#if __has_include(<flint/arb_mat.h>)
#include <flint/arb_mat.h>
#else
#include <arb_mat.h>
#endif

namespace ulpgate {
namespace {

constexpr Index kDepth = 1280;
constexpr Index kRows = 64;  // enough different rows that no branch predictor learns them
constexpr long kArbPrecision = 53;

Matrix normal(Index rows, const char* name) {
  Random random(1, name);
  return generate_matrix(Pattern::normal, Format::bf16, rows, kDepth, random).clone();
}

class Balls {
 public:
  Balls(Index rows, Index cols) { arb_mat_init(balls_, rows, cols); }
  explicit Balls(const Matrix& values) : Balls(values.rows(), values.cols()) {
    for (Index r = 0; r < values.rows(); ++r) {
      for (Index c = 0; c < values.cols(); ++c) arb_set_d(arb_mat_entry(balls_, r, c), values.get(r, c));
    }
  }
  Balls(const Balls&) = delete;
  Balls& operator=(const Balls&) = delete;
  ~Balls() { arb_mat_clear(balls_); }
  arb_mat_struct* operator*() { return balls_; }

 private:
  arb_mat_t balls_;
};

template <typename Dot>
void time_dots(benchmark::State& state, const Dot& dot) {
  for ([[maybe_unused]] auto iteration : state) {
    for (Index r = 0; r < kRows; ++r) dot(r);
  }
  state.counters["time/term"] = {kRows * kDepth,
                                 benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
}

void dot_reference(benchmark::State& state) {
  const Matrix a = normal(kRows, "a");
  const Matrix b = normal(kRows, "b");
  time_dots(state, [&](Index r) {
    benchmark::DoNotOptimize(
        reference::round_to(Format::bf16, exact_dot(reference::Factors(a, r), reference::Factors(b, r))));
  });
}

void dot_arb(benchmark::State& state) {
  Balls a(normal(kRows, "a"));
  Balls b(normal(kRows, "b"));
  Balls sum(1, 1);
  time_dots(state, [&](Index r) {
    arb_dot(arb_mat_entry(*sum, 0, 0), nullptr, 0, arb_mat_entry(*a, r, 0), 1, arb_mat_entry(*b, r, 0), 1,
            kDepth, kArbPrecision);
  });
}

void dot_mpfr(benchmark::State& state) {
  using Short = boost::multiprecision::mpfr_float_backend<0>;
  std::vector<Short> numbers(2 * kRows * kDepth + 1);
  std::vector<mpfr_ptr> terms;
  const Matrix values = normal(2 * kRows, "a");
  for (Short& number : numbers) {
    mpfr_set_prec(number.data(), get_value_set(Format::bf16).precision);
    mpfr_set_d(number.data(), values.get(0, std::ssize(terms) % values.size()), MPFR_RNDN);
    terms.push_back(number.data());
  }
  time_dots(state, [&](Index r) {
    mpfr_dot(terms.back(), &terms[r * kDepth], &terms[(kRows + r) * kDepth], kDepth, MPFR_RNDN);
  });
}

void product_kernels(benchmark::State& state) {
  const SerialScope one_thread;
  const Matrix x = normal(512, "a");
  const Matrix weight = normal(1280, "b");
  const Kernels kernels;
  for ([[maybe_unused]] auto iteration : state)
    benchmark::DoNotOptimize(kernels.linear(Format::bf16, x, weight));
}

void product_arb(benchmark::State& state) {
  Balls x(normal(512, "a"));
  Balls weight(normal(1280, "b"));
  Balls y(512, 1280);
  for ([[maybe_unused]] auto iteration : state) arb_mat_mul(*y, *x, *weight, kArbPrecision);
}

BENCHMARK(dot_reference)->Name("exact/dot/reference")->Unit(benchmark::kMicrosecond);
BENCHMARK(dot_arb)->Name("exact/dot/arb_dot")->Unit(benchmark::kMicrosecond);
BENCHMARK(dot_mpfr)->Name("exact/dot/mpfr_dot")->Unit(benchmark::kMicrosecond);
BENCHMARK(product_kernels)->Name("exact/product/kernels")->Unit(benchmark::kMicrosecond);
BENCHMARK(product_arb)->Name("exact/product/arb_mat_mul")->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace ulpgate
