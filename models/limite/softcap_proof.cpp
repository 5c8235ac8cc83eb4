#include <cmath>

#include "core/graph.h"
#include "core/operators/hard_calls.h"
#include "core/text.h"
#include "models/limite/limite.h"

namespace ulpgate::limite {
namespace {

// The model's own softcap, on given raw logits.
class Softcap {
 public:
  explicit Softcap(const Case& test_case)
      : model_(test_case.load_model()),
        constants(read_config(test_case.checkpoint).softcap),
        cap_value(static_cast<float>(constants.a)) {}

  [[nodiscard]] Expr apply_to(const Matrix& raw) const {
    return rewrite(model_.get_stage("logits").formula,
                   [&](const Expr& node) { return node->is<op::StageInput>() ? literal("raw", raw) : node; });
  }
  [[nodiscard]] Format dtype() const { return model_.dtype; }
  [[nodiscard]] bool is_increasing() const { return constants.a > 0 && constants.c > 0; }

 private:
  Model model_;

 public:
  const SigmoidSoftcap constants;
  const double cap_value;
};

// The numbers of a format in increasing order, from -inf (0) to +inf (count - 1).
struct OrderedValues {
  Format format;
  Index half = static_cast<Index>(encode(format, kInfinity)) + 1;

  [[nodiscard]] Index count() const { return 2 * half; }
  [[nodiscard]] double at(Index rank) const {
    return rank < half ? -decode(format, half - 1 - rank) : decode(format, rank - half);
  }
  [[nodiscard]] Matrix row(Range ranks) const {
    return Matrix::generate(format, 1, ranks.size(), [&](Index, Index i) { return at(ranks.begin + i); });
  }
  // The first rank whose number passes a test that all later ones pass too.
  template <typename Test>
  [[nodiscard]] Index first(const Test& test) const {
    Range left{0, count()};
    while (left.size() > 0) {
      const Index middle = left.begin + left.size() / 2;
      left = test(at(middle)) ? Range{left.begin, middle} : Range{middle + 1, left.end};
    }
    return left.begin;
  }
};

// `raw` must be in increasing order.
void expect_monotone_and_bounded(CheckRun& run, const Softcap& cap, const Matrix& raw, const Matrix& logits) {
  if (!cap.is_increasing()) return;
  for (Index i = 0; i < raw.cols(); ++i) {
    const double y = logits.get(0, i);
    if (y >= (i == 0 ? 0 : logits.get(0, i - 1)) && y <= cap.cap_value) continue;
    return run.expect(false, "the softcap of {} is {}: out of range, or below that of the number before",
                      raw.get(0, i), y);
  }
}

void check_16_bit(CheckRun& run, const Softcap& cap) {
  run.compare_formula("logits", cap.apply_to(enumerate_values(cap.dtype())), 0);
  const OrderedValues ordered{cap.dtype()};
  const Matrix raw = ordered.row({0, ordered.count()});
  const Matrix logits = evaluate_fixed(run.get_fastest(), cap.apply_to(raw));
  expect_monotone_and_bounded(run, cap, raw, logits);

  const std::vector<double> y = logits.values(0);
  const auto raw_at = [&](Index i) { return i >= 0 && i < raw.cols() ? raw.get(0, i) : kNaN; };
  const double first_top = raw_at(std::find(y.begin(), y.end(), cap.cap_value) - y.begin());
  const double last_zero =
      raw_at(std::find_if(y.begin(), y.end(), [](double value) { return value != 0; }) - y.begin() - 1);
  run.add_metric("smallest output", *std::min_element(y.begin(), y.end()));
  run.add_metric("largest output", *std::max_element(y.begin(), y.end()));
  run.add_metric("first input that gives a", first_top);
  run.add_metric("last input that gives 0", last_zero);

  constexpr std::array kEdges = {-kInfinity, -1000.0, -100.0, -1.0,   -0x1p-10, 0x1p-10,
                                 1.0,        50.0,    100.0,  1000.0, kInfinity};
  Index collapsed = 0;
  for (std::size_t e = 1; e < kEdges.size(); ++e) {
    const Range ranks{ordered.first([&](double x) { return x >= kEdges[e - 1]; }),
                      ordered.first([&](double x) { return x >= kEdges[e]; })};
    Index tied = 0;
    for (Index i = ranks.begin; i < ranks.end; ++i)
      tied += (i > 0 && y[i] == y[i - 1]) || y[i] == y[i + 1] ? 1 : 0;
    run.add_count(format_text("inputs in [{:g}, {:g})", kEdges[e - 1], kEdges[e]), ranks.size());
    run.add_count(format_text("inputs in [{:g}, {:g}) that tie with another", kEdges[e - 1], kEdges[e]),
                  tied);
    collapsed += tied;
  }
  if (cap.constants == kPublishedSoftcap && cap.dtype() == Format::bf16) {
    run.expect(first_top == 125 && last_zero == -788,
               "the published softcap saturates at {} and {}, not at 125 and -788", first_top, last_zero);
    const std::array known = {decode(Format::fp32, 0x3ed3ce3c), 11.5, decode(Format::fp32, 0x41732889),
                              decode(Format::fp32, 0x41b4b0c7)};
    run.expect_values("logits", cap.apply_to(Matrix::of(Format::bf16, std::array{-35.0, -5.0, 0.0, 25.0})),
                      Matrix::of(Format::fp32, known));
  }
  run.result.summary = format_text(
      "the softcap is right on all 65,536 {} inputs{}; it first gives exactly {:g} at {:g} and last gives 0 "
      "at {:g}; {} inputs tie",
      get_name(cap.dtype()), cap.is_increasing() ? ", and monotone" : "", cap.cap_value, first_top, last_zero,
      collapsed);
}

// Every 2^15th number, a seeded sample of the range that matters, and the neighbours of each boundary.
void check_fp32_sample(CheckRun& run, const Softcap& cap) {
  const OrderedValues ordered{Format::fp32};
  const auto exact = [&](double x) {
    return evaluate_fixed(run.reference, cap.apply_to(Matrix::scalar(Format::fp32, x))).get(0, 0);
  };
  const Index first_top = ordered.first([&](double x) { return exact(x) >= cap.cap_value; });
  const Index first_positive = ordered.first([&](double x) { return exact(x) > 0; });
  const Index first_normal =
      ordered.first([&](double x) { return exact(x) >= cap.cap_value * get_min_normal(Format::fp32); });
  const Index middle = ordered.first([&](double x) { return x >= -cap.constants.b; });

  std::vector<Index> ranks;
  for (Index rank = 0; rank < ordered.count(); rank += 1 << 15) ranks.push_back(rank);
  for (const Index center :
       {Index{0}, first_positive, first_normal, middle, ordered.half, first_top, ordered.count()}) {
    const Range near = Range{center - 2048, center + 2048}.within({0, ordered.count()});
    for (Index rank = near.begin; rank < near.end; ++rank) ranks.push_back(rank);
  }
  Random random(run.seed, "softcap");
  for (Index i = 0; i < 1 << 17; ++i) {
    const double x = random.normal() * 6 * cap.constants.c - cap.constants.b;
    const auto size = static_cast<Index>(encode(Format::fp32, std::abs(x)));
    ranks.push_back(x < 0 ? ordered.half - 1 - size : ordered.half + size);
  }
  std::sort(ranks.begin(), ranks.end());
  const Matrix raw = Matrix::generate(Format::fp32, 1, std::ssize(ranks),
                                      [&](Index, Index i) { return ordered.at(ranks[i]); });
  expect_monotone_and_bounded(run, cap, raw, run.compare_formula("logits", cap.apply_to(raw), 0));
  run.add_count("inputs", raw.cols());
  if (!cap.is_increasing() || first_positive == 0 || first_top == ordered.count()) return;
  run.add_metric("first input that gives a", ordered.at(first_top));
  run.add_metric("last input that gives 0", ordered.at(first_positive - 1));
}

// The contract is monotone, since each of its steps is. So where the kernels give one value for a run of
// inputs, the reference need only confirm both ends of the run.
void check_fp32_range(CheckRun& run, const Softcap& cap, Range part) {
  const OrderedValues ordered{Format::fp32};
  Index distinct = 0;
  for_each_block(part, 1 << 20, [&](Range ranks) {
    const Matrix raw = ordered.row(ranks);
    const Matrix logits = evaluate_fixed(run.get_fastest(), cap.apply_to(raw));
    for (const auto& backend : std::span(run.use_all_backends()).subspan(1)) {
      run.record(find_first_mismatch("logits", logits, evaluate_fixed(*backend, cap.apply_to(raw))),
                 raw.size(), backend.get());
    }
    std::vector<double> ends;
    std::vector<double> results;
    for (Index i = 0; i < raw.cols(); ++i) {
      const bool starts = i == 0 || !is_same_value(logits.get(0, i), logits.get(0, i - 1));
      distinct += starts && i > 0 ? 1 : 0;
      if (!starts && i + 1 < raw.cols() && is_same_value(logits.get(0, i), logits.get(0, i + 1))) continue;
      ends.push_back(raw.get(0, i));
      results.push_back(logits.get(0, i));
    }
    const Matrix exact = evaluate_fixed(run.reference, cap.apply_to(Matrix::of(Format::fp32, ends)));
    run.record(find_first_mismatch("logits", exact, Matrix::of(Format::fp32, results)), raw.size(),
               &run.get_fastest());
    expect_monotone_and_bounded(run, cap, raw, logits);
  });
  run.add_metric("from", ordered.at(part.begin));
  run.add_metric("to", ordered.at(part.end - 1));
  run.add_count("inputs", part.size());
  run.add_count("steps of the output", distinct);
}

void check_fp32_nans(CheckRun& run, const Softcap& cap) {
  constexpr Index kPayloads = (1 << 23) - 1;
  const Matrix raw(Format::fp32, 2, kPayloads);
  for (Index i = 0; i < kPayloads; ++i) {
    for (const Index sign : {0, 1})
      *raw.at<float>(sign, i) =
          std::bit_cast<float>(static_cast<std::uint32_t>(sign << 31 | (0x7f800001 + i)));
  }
  run.compare_formula("logits", cap.apply_to(raw), 0);
}

}  // namespace

void add_softcap_proof(Checks& checks, const CaseSource& source, bool is_exhaustive) {
  checks.push_back(
      {"proof/softcap/16-bit", [=](CheckRun& run) { check_16_bit(run, Softcap(source(run.seed))); }});
  checks.push_back(
      {"proof/softcap/fp32", [=](CheckRun& run) { check_fp32_sample(run, Softcap(source(run.seed))); }});
  if (!is_exhaustive) return;
  for_each_block({0, OrderedValues{Format::fp32}.count()}, 1 << 25, [&](Range part) {
    checks.push_back({format_text("proof/softcap/all-fp32/{:03}", part.begin >> 25),
                      [=](CheckRun& run) { check_fp32_range(run, Softcap(source(run.seed)), part); }});
  });
  checks.push_back({"proof/softcap/all-fp32/nan",
                    [=](CheckRun& run) { check_fp32_nans(run, Softcap(source(run.seed))); }});
}

}  // namespace ulpgate::limite
