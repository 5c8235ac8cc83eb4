#include <cmath>
#include <set>

#include "conformance/gate/checks.h"
#include "core/digest.h"
#include "core/layout.h"
#include "core/random.h"

namespace ulpgate {
namespace {

Index count_values(const Tensors& trace) {
  Index count = 0;
  for (const auto& [name, tensor] : trace) count += tensor.size();
  return count;
}

// Any NaN equals any other, so a pass over stages that are all NaN compares nothing.
class NanCounter {
 public:
  void add(const Stage& stage, const Matrix& values) {
    Index count = 0;
    if (is_floating_point(values.format()) && std::isnan(get_max_magnitude(values))) {
      for (Index r = 0; r < values.rows(); ++r)
        count += std::ranges::count_if(values.values(r), [](double value) { return std::isnan(value); });
    }
    if (count > 0 && first_stage_.empty()) first_stage_ = stage.name;
    if (is_logits(stage)) logit_balance_ += values.size() - 2 * count;
  }

  [[nodiscard]] std::string describe_gap() const {
    return logit_balance_ >= 0
               ? ""
               : format_text("most logits are NaN, as values are from {} on, so it compared NaN with NaN",
                             first_stage_);
  }

 private:
  std::string first_stage_;
  Index logit_balance_ = 0;  // the numbers, less the NaNs
};

// Recomputes parts of each stage with the reference, from the inputs that the back end had.
class Sampler {
 public:
  static constexpr Index kLossTokenCount = 16;

  Sampler(CheckRun& run, const Model& model, std::span<const Index> tokens, Forward& pass)
      : run_(run),
        model_(model),
        tokens_(tokens),
        pass_(pass),
        exact_(run.reference, pass, tokens),
        random_(run.seed, "sample") {
    for (const Stage& stage : model.stages) {
      if (!stage.formula->is<op::Wkv, op::WkvState>()) continue;
      const Index head = random_.below(stage.formula->shape[1]);
      heads_[stage.index] = {head, select_head(stage.formula, head)};
    }
  }

  // `rows` are of the stage as the back end compiled it.
  void add(const StageRows& rows) {
    const Stage& stage = model_.stages[rows.stage->index];
    if (stage.formula->is<op::Loss>()) return check_loss(stage, rows);
    if (heads_.contains(stage.index)) return check_head(stage, rows);
    if (stage.formula->is_linear_map()) return check_columns(stage, rows);
    // The last token is the one most likely to be past a window.
    std::set<Index> sampled_rows = {rows.rows.begin + random_.below(rows.rows.size())};
    if (rows.rows.end == std::ssize(tokens_)) sampled_rows.insert(rows.rows.end - 1);
    for (const Index t : sampled_rows) {
      const Range row{t, t + 1};
      const StageRows expected{&stage, row, exact_.evaluate(stage.formula, row)};
      const StageRows actual{rows.stage, row, select_rows(*rows.stage->formula, rows.value, rows.rows, row)};
      compare(stage, t, to_traced_layout(expected, std::ssize(tokens_)),
              to_traced_layout(actual, std::ssize(tokens_)), std::identity(), expected.value.size());
    }
  }

  [[nodiscard]] Index count_sampled_stages() const { return std::ssize(sampled_stages_); }

 private:
  // `get_column` maps a column of the sample to one of the stage.
  void compare(const Stage& stage, Index first_token, const Matrix& expected, const Matrix& actual,
               const std::function<Index(Index)>& get_column, Index value_count) {
    std::optional<Mismatch> mismatch = find_first_mismatch(stage.name, expected, actual);
    if (mismatch) {
      mismatch->index = get_traced_index(stage, std::ssize(tokens_), first_token + mismatch->index[0],
                                         get_column(mismatch->index[1]));
    }
    run_.record(mismatch, value_count, &run_.get_fastest());
    if (!expected.empty()) sampled_stages_.insert(stage.index);
  }

  void check_columns(const Stage& stage, const StageRows& rows) {
    constexpr Index kTokenCount = 32;
    constexpr Index kColumnCount = 32;
    constexpr Index kDecodingBytes = 1 << 28;
    const Range tokens = random_.run_in(rows.rows, kTokenCount);
    std::set<Index> distinct = {rows.value.cols() - 1};
    for (Index i = 1; i < kColumnCount; ++i) distinct.insert(random_.below(rows.value.cols()));
    const std::vector<Index> cols(distinct.begin(), distinct.end());
    const Expr formula = select_columns(stage.formula, cols);
    const Matrix expected = exact_.evaluate(formula, tokens);
    const auto get_column = [&](Index c) { return cols[c]; };
    compare(stage, tokens.begin, expected,
            gather_columns(rows.value.slice_rows(tokens.shifted(-rows.rows.begin)), cols), get_column,
            expected.size());

    // Decoding has kernels of its own.
    Evaluator decoder(run_.get_fastest(), pass_, tokens_, std::make_shared<WeightCache>(kDecodingBytes));
    for (Index t = tokens.begin; t < tokens.end; ++t)
      compare(stage, t, expected.slice_rows(get_block(t - tokens.begin, 1)),
              decoder.evaluate(formula, {t, t + 1}), get_column, 0);
  }

  // One head, through the whole sequence.
  void check_head(const Stage& stage, const StageRows& rows) {
    const auto& [head, formula] = heads_.at(stage.index);
    const Matrix expected = exact_.evaluate(formula, rows.rows);
    const Range cols = get_block(head, expected.cols());
    compare(
        stage, rows.rows.begin, expected, rows.value.slice_cols(cols),
        [&](Index c) { return cols.begin + c; }, expected.size());
  }

  void check_loss(const Stage& stage, const StageRows& rows) {
    if (rows.rows.begin > 0) return;
    const Range first = rows.rows.within({0, kLossTokenCount});
    const auto evaluate = [&](const Operators& operators, const Expr& formula) {
      return Evaluator(operators, pass_, tokens_.first(first.size())).evaluate(formula, first);
    };
    compare(stage, 0, evaluate(run_.reference, stage.formula),
            evaluate(run_.get_fastest(), rows.stage->formula), std::identity(), 1);
  }

  CheckRun& run_;
  const Model& model_;
  std::span<const Index> tokens_;
  Forward& pass_;
  Evaluator exact_;
  Random random_;
  std::map<Index, std::pair<Index, Expr>> heads_;  // by stage: the sampled head, and its formula
  std::set<Index> sampled_stages_;
};

void check_sampled_model(CheckRun& run, const Case& test_case) {
  const Model model = test_case.load_model();
  const Backend& backend = run.get_fastest();
  const Model compiled = compile_model(backend, model);
  Digest unfused;
  Index value_count = 0;
  Index sampled_stage_count = 0;
  {
    Forward pass(compiled, test_case.tokens, backend, {.progress = run.progress});
    Sampler sampler(run, model, test_case.tokens, pass);
    NanCounter nans;
    while (const std::optional<StageRows> rows = pass.next()) {
      sampler.add(*rows);
      nans.add(*rows->stage, rows->value);
      value_count += rows->value.size();
      if (is_logits(*rows->stage)) unfused.add(rows->value);
      if (!run.result.passed()) return;
    }
    run.result.gap = nans.describe_gap();
    sampled_stage_count = sampler.count_sampled_stages();
  }
  const Index sampled_count = run.result.compared;
  run.expect(sampled_stage_count == std::ssize(model.stages), "only {} of {} stages were sampled",
             sampled_stage_count, model.stages.size());

  Digest fused;
  const Index other_chunk = std::min<Index>(200, ceil_div(2 * std::ssize(test_case.tokens), 3));
  for (Forward pass(compiled, test_case.tokens, backend,
                    {is_logits, other_chunk, make_streaming_cache(), run.progress});
       const auto rows = pass.next();)
    fused.add(rows->value);
  run.expect(fused.hex() == unfused.hex(),
             "the logits change when attention is fused and the prompt is split into chunks of {}",
             other_chunk);

  const bool has_loss =
      model.find_stage([](const Stage& stage) { return stage.formula->is<op::Loss>(); }) != nullptr;
  run.add_count("values computed", value_count);
  run.add_count("values checked", sampled_count);
  run.result.summary = format_text(
      "{} tokens on the {} path; the reference checked a seeded sample of all {} stages: {} of {} values "
      "({:.2g}%){}",
      test_case.tokens.size(), backend.get_name(), sampled_stage_count, sampled_count, value_count,
      100 * static_cast<double>(sampled_count) / static_cast<double>(value_count),
      has_loss ? format_text(", with the loss on the first {} tokens", Sampler::kLossTokenCount) : "");
}

}  // namespace

void compare_whole_model(CheckRun& run, const Case& test_case, const Tensors& expected) {
  const Model model = test_case.load_model();
  for (const auto& backend : run.use_all_backends()) {
    const Model compiled = compile_model(*backend, model);
    const auto compare = [&](const ForwardOptions& options, std::string_view circumstance) {
      if (!run.result.passed()) return;
      const Tensors actual = run_to_tensors(compiled, test_case.tokens, *backend, options);
      run.record(find_first_mismatch(model, expected, actual), count_values(actual), backend.get(),
                 circumstance);
    };
    compare({}, "");
    compare({.selected = is_logits}, "with attention fused");
    compare({.chunk = 1}, "decoding token by token");
    compare({.selected = [](const Stage& stage) { return !stage.formula->has_key_axis(); }, .chunk = 3},
            "fused, in chunks of 3 tokens");
  }
  run.result.summary =
      format_text("every value of {} stages on {} tokens: whole, fused, in chunks and decoding",
                  model.stages.size(), test_case.tokens.size());
}

void add_whole_model_check(Checks& checks, const std::string& name, const CaseSource& source) {
  checks.push_back({"model/" + name, [name, source](CheckRun& run) {
                      const Case test_case = source(run.seed);
                      const Model model = test_case.load_model();
                      const Tensors expected =
                          run_to_tensors(model, test_case.tokens, run.reference, {.progress = run.progress});
                      compare_whole_model(run, test_case, expected);
                      // Some built-in cases overflow on purpose.
                      if (name != kUserCase) return;
                      NanCounter nans;
                      for (const Stage& stage : model.stages) nans.add(stage, expected.at(stage.name).read());
                      run.result.gap = nans.describe_gap();
                    }});
}

void add_sampled_model_check(Checks& checks, const std::string& name, const CaseSource& source) {
  checks.push_back(
      {"model/" + name, [source](CheckRun& run) { check_sampled_model(run, source(run.seed)); }});
}

}  // namespace ulpgate
