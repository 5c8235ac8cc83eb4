#include <cmath>

#include "conformance/interpreters/emulation.h"
#include "conformance/interpreters/ideal.h"
#include "core/text.h"
#include "models/limite/limite.h"

// The head can round at three points: its inputs, its accumulation and its output. Each is probed with
// sums in which the other two have nothing to round, against results derived by hand.
namespace ulpgate::limite {
namespace {

enum class Mode : std::uint8_t { oracle_exact, fp32_accumulate, all_fp32 };
constexpr std::array kModes = {Mode::oracle_exact, Mode::fp32_accumulate, Mode::all_fp32};
constexpr std::array<std::string_view, 3> kModeNames = {"oracle_exact", "fp32_accumulate", "all-fp32"};

struct Probe {
  std::vector<std::pair<double, double>> terms;  // hidden value and weight, both fp32
  std::array<double, 3> results;                 // for each mode
};

// h is half a step of the run's format at 1.
std::vector<Probe> make_input_probes(double h) {
  std::vector<Probe> probes;
  // A tie that goes down, one that goes up, and a value just past one. Taking away 1 leaves what was kept.
  for (const auto& [excess, kept] : {std::pair(h, 0.0), {3 * h, 4 * h}, {h + 0x1p-20, 2 * h}}) {
    probes.push_back({{{1 + excess, 1}, {-1, 1}}, {kept, kept, excess}});
    probes.push_back({{{1, 1 + excess}, {1, -1}}, {kept, kept, excess}});
  }
  return probes;
}

std::vector<Probe> make_accumulation_probes(double h) {
  const double square = 4 * h * h;
  return {{{{0x1p15, 0x1p15}, {1, 1}, {-0x1p15, 0x1p15}}, {1, 1, 1}},  // an fp32 accumulator loses the 1
          {{{1 / h, 1}, {1, 1}, {1, 1}, {-1 / h, 1}}, {2, 2, 2}},      // a 16-bit one loses both
          {{{1 + 2 * h, 1 + 2 * h}, {-1 - 4 * h, 1}}, {square, square, square}}};  // products are exact
}

std::vector<Probe> make_output_probes(double h) {
  return {{{{1, 1}, {h, 1}}, {1, 1 + h, 1 + h}},                              // a tie goes down to even
          {{{1 + 2 * h, 1}, {h, 1}}, {1 + 4 * h, 1 + 3 * h, 1 + 3 * h}},      // or up
          {{{1, 1}, {h, 1}, {0x1p-14, 0x1p-14}}, {1 + 2 * h, 1 + h, 1 + h}},  // once, not through fp32
          {{{1, 1}, {0x1p-12, 0x1p-12}}, {1, 1, 1}},                          // fp32's own tie
          {{{1, 1}, {0x1p-12, 0x1p-12}, {0x1p-24, 0x1p-24}}, {1, 1 + 0x1p-23, 1 + 0x1p-23}}};
}

// A point at which the head rounds, and other ways to round there, each of which a probe must tell from the
// contract's.
struct RoundingPoint {
  std::string_view name;
  std::vector<Probe> (*make_probes)(double h);
  std::vector<std::pair<std::string_view, Arithmetic>> alternatives;
};

std::vector<RoundingPoint> list_rounding_points() {
  const std::pair truncation("truncation", Arithmetic{.narrowing = Narrowing::truncate});
  const std::pair ties_away("ties away from zero", Arithmetic{.narrowing = Narrowing::ties_away});
  return {{"inputs", make_input_probes, {truncation, ties_away}},
          {"accumulation",
           make_accumulation_probes,
           {{"a tensor core", on_tensor_cores(kH100Accumulator)},
            {"a 16-bit accumulator", {Summation::narrow_accumulator}}}},
          {"output",
           make_output_probes,
           {truncation, ties_away, {"two roundings", {.narrowing = Narrowing::through_fp32}}}}};
}

Model load_in_mode(const Case& test_case, Mode mode) {
  RunOptions options = test_case.options;
  options.overrides[kHeadModeOption] = mode == Mode::oracle_exact ? kOracleExact : kFp32Accumulate;
  return load_model(test_case.checkpoint, options);
}

// The model's own head, on given fp32 values in place of final_norm and the embedding.
Expr apply_head(const Model& model, Mode mode, const Matrix& hidden, const Matrix& weight) {
  const Expr& head = model.get_stage("head.raw").formula;
  const auto round_input = [&](std::size_t i, const Expr& values) {
    return mode == Mode::all_fp32 ? values : Rounding{head->args[i]->format}(values);
  };
  return head.with_args(
      {round_input(0, token_rows("hidden", hidden)), round_input(1, literal("weight", weight))});
}

void check_rounding_point(CheckRun& run, const Case& test_case, const RoundingPoint& point) {
  std::map<std::string_view, Index> changed_counts;  // of probes, by alternative
  for (const Mode mode : kModes) {
    const Model model = load_in_mode(test_case, mode);
    const Index width = std::max<Index>(4, model.get_stage("final_norm").formula->width);
    for (const Probe& probe : point.make_probes(get_ulp(model.dtype, 1) / 2)) {
      // Side by side, the terms meet in one vector; spread out, in the last steps of the sum.
      for (const Index spacing : {Index{1}, (width - 1) / 3}) {
        const Matrix hidden = Matrix::zeros(Format::fp32, 1, width);
        const Matrix weight = Matrix::zeros(Format::fp32, 1, width);
        for (Index i = 0; i < std::ssize(probe.terms); ++i) {
          hidden.set(0, i * spacing, probe.terms[i].first);
          weight.set(0, i * spacing, probe.terms[i].second);
        }
        const Expr head = apply_head(model, mode, hidden, weight);
        const double result = probe.results[static_cast<int>(mode)];
        run.expect_values(format_text("head.raw ({})", kModeNames[static_cast<int>(mode)]), head,
                          Matrix::scalar(head->format, result));
        for (const auto& [name, arithmetic] : point.alternatives)
          changed_counts[name] +=
              evaluate_fixed(*emulate_in_fp64(arithmetic), head, {0, 1}).get(0, 0) != result ? 1 : 0;
      }
    }
  }
  for (const auto& [name, count] : changed_counts) {
    run.expect(count > 0, "no probe distinguishes {} from the contract", name);
    run.add_count(format_text("probes that {} would change", name), count);
  }
}

Index find_top_token(const Matrix& logits, Index row) {
  const std::vector<double> values = logits.values(row);
  return std::max_element(values.begin(), values.end()) - values.begin();
}

// Each mode's logits against those of an unrounded head, from the same final_norm.
void measure_cost(CheckRun& run, const Case& test_case) {
  const Range rows{0, std::ssize(test_case.tokens)};
  const Tensors hidden = run_to_tensors(
      test_case.load_model(), test_case.tokens, run.get_fastest(),
      {.selected = [](const Stage& stage) { return stage.name == "final_norm"; }, .progress = run.progress});
  TraceSource source(hidden, rows.size());
  const auto compute_logits = [&](Mode mode, const Operators& operators) {
    const Model model = load_in_mode(test_case, mode);
    const Expr formula = inline_stages(model, model.get_stage("logits").formula,
                                       [](const Stage& stage) { return stage.name == "head.raw"; });
    return Evaluator(operators, source, test_case.tokens).evaluate(formula, rows);
  };
  const Matrix unrounded = compute_logits(Mode::oracle_exact, Ideal().operators());
  const auto ordinary = emulate_in_fp32();
  const Operators& exact = run.get_fastest();
  std::array<Distance, 3> costs;
  for (const Mode mode : kModes) {
    const Matrix logits = compute_logits(mode, mode == Mode::all_fp32 ? *ordinary : exact);
    Distance& cost = costs[static_cast<int>(mode)];
    cost.add(unrounded, logits);
    Index changed = 0;
    for (Index t = 0; t < rows.size(); ++t)
      changed += find_top_token(logits, t) != find_top_token(unrounded, t) ? 1 : 0;
    const std::string_view name = kModeNames[static_cast<int>(mode)];
    run.add_metric(format_text("{}: largest logit error", name), cost.largest);
    run.add_metric(format_text("{}: RMS logit error", name), cost.rms());
    run.add_count(format_text("{}: top tokens changed", name), changed);
  }
  // The softcap's slope is at most a / 4c, and its own four roundings cost under 8 ULP of a.
  const SigmoidSoftcap cap = read_config(test_case.checkpoint).softcap;
  run.expect(costs[1].largest <= 0x1p-21 * std::abs(cap.a) * (1 + std::abs(cap.b / cap.c)),
             "fp32_accumulate is {} from the unrounded head", costs[1].largest);
  run.result.summary = format_text(
      "against the unrounded head, logits move by up to {:.2g} with oracle_exact, {:.2g} with "
      "fp32_accumulate and {:.2g} in all-fp32",
      costs[0].largest, costs[1].largest, costs[2].largest);
}

// A hidden vector with a single 1 must give back that column of the rows that the embedding looks up.
void check_tied(CheckRun& run, const Case& test_case) {
  constexpr Index kColumns = 4;
  const Model model = test_case.load_model();
  const Expr& head = model.get_stage("head.raw").formula;
  const Index width = head->args[0]->width;
  const auto column = [&](Index i) { return i * (width - 1) / (kColumns - 1); };
  const Matrix units = Matrix::generate(model.dtype, kColumns, width,
                                        [&](Index i, Index c) { return c == column(i) ? 1.0 : 0.0; });
  const Matrix embedded =
      run_to_tensors(model, test_case.tokens, run.reference,
                     {.selected = [](const Stage& stage) { return stage.name == "embed"; }})
          .at("embed")
          .read();
  const Expr probe = select_columns(head, test_case.tokens).with_arg(0, token_rows("units", units));
  // A sum turns -0 into +0, and 0 times infinity is NaN.
  run.expect_values("head.raw", probe,
                    Matrix::generate(head->format, kColumns, embedded.rows(), [&](Index i, Index t) {
                      double sum = 0;
                      for (Index c = 0; c < width; ++c) sum += units.get(i, c) * embedded.get(t, c);
                      return sum;
                    }));
}

}  // namespace

void add_head_proof(Checks& checks, const CaseSource& source) {
  for (const RoundingPoint& point : list_rounding_points()) {
    checks.push_back({format_text("proof/head/{}", point.name),
                      [=](CheckRun& run) { check_rounding_point(run, source(run.seed), point); }});
  }
  checks.push_back({"proof/head/tied",
                    [source](CheckRun& run) { check_tied(run, truncate_prompt(source(run.seed), 16)); }});
  checks.push_back({"proof/head/cost",
                    [source](CheckRun& run) { measure_cost(run, truncate_prompt(source(run.seed), 32)); }});
}

}  // namespace ulpgate::limite
