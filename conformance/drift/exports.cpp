#include "conformance/drift/exports.h"

#include <list>
#include <nlohmann/json.hpp>
#include <ranges>

#include "conformance/cases.h"
#include "conformance/drift/attribution.h"
#include "conformance/drift/clustered_mean.h"
#include "conformance/interpreters/ideal.h"
#include "conformance/provenance.h"
#include "conformance/results/drift.h"
#include "conformance/results/predictions.h"
#include "core/float_environment.h"
#include "core/forward.h"
#include "core/parallel.h"
#include "files/quantized/quantization.h"
#include "ulpgate/backends.h"

namespace ulpgate {
namespace {

constexpr Index kAttributedTokenCount = 128;

// An export or the port, and what has been measured of it.
struct Contender {
  ExportRun result;
  std::optional<Model> model;
  std::shared_ptr<WeightCache> weights = nullptr;
  ClusteredMean kl = {};
  ClusteredMean loss_change = {};
};

ExportRun describe_export(const Checkpoint& checkpoint, const Model& model, std::string name) {
  ExportRun run{.name = std::move(name), .dtype = model.dtype};
  std::map<std::string, Index> byte_counts;
  Index weight_count = 0;
  for (const Tensor& tensor : checkpoint.tensors | std::views::values) {
    byte_counts[get_storage_name(tensor)] += count_stored_bytes(tensor);
    run.byte_count += count_stored_bytes(tensor);
    weight_count += tensor.size();
  }
  run.storage =
      std::ranges::max_element(byte_counts, {}, [](const auto& entry) { return entry.second; })->first;
  run.bits_per_weight = 8 * static_cast<double>(run.byte_count) / static_cast<double>(weight_count);
  return run;
}

class Comparer {
 public:
  Comparer(const Checkpoint& source, std::span<const Checkpoint> exports, const RunOptions& run,
           const ExportOptions& options)
      : source_(source), options_(options), model_(load_model(source, run)) {
    for (const Checkpoint& checkpoint : exports) {
      const Format dtype = add_export(checkpoint, run);
      if (options.has_both_dtypes)
        add_export(checkpoint, {dtype == Format::bf16 ? Format::fp16 : Format::bf16, run.overrides});
    }
    if (options.port) {
      const auto logits = options.port->stages.find(model_.get_logits().index);
      if (logits == options.port->stages.end() || logits->second.first_row > 0)
        fail("the trace lacks the logits of every token");
      if (!options.corpus.empty()) fail("a trace has its own tokens; leave out the prompt");
      contenders_.push_back({{.name = kPortRun}, {}});
    }
    result_.is_seeded = options.corpus.empty() && !options.port;
    if (options.corpus.empty())
      own_corpus_ = {options.port ? options.port->tokens
                                  : make_seeded_prompt(model_, options.seeded_length, options.seed)};
    for (const std::vector<Index>& prompt : get_corpus()) {
      check_tokens(prompt, model_.vocabulary_size, "tokens");
      result_.token_count += std::ssize(prompt);
    }
    // Decoding quantized weights again for each window would take as long as the products.
    const Index budget =
        choose_weight_budget(model_, 2, 1, kernels_.get_device()) / 2 / std::ssize(contenders_);
    for (Contender& contender : contenders_)
      contender.weights = std::make_shared<WeightCache>(
          result_.token_count > options.window_length || get_corpus().size() > 1 ? budget : 0);
  }

  ExportComparison run() && {
    for (const auto& [index, prompt] : std::views::enumerate(get_corpus())) {
      // A model that starts each prompt with a special token needs it in each window.
      const Json start = source_.config->value("bos_token_id", Json());
      const bool has_start = start.is_number_integer() && start == prompt[0];
      for_each_block({0, std::ssize(prompt)}, options_.port ? std::ssize(prompt) : options_.window_length,
                     [&](Range window) {
                       const Index skipped_count = has_start && window.begin > 0 ? 1 : 0;
                       std::vector<Index> tokens(skipped_count, prompt[0]);
                       tokens.append_range(std::span(prompt).subspan(window.begin, window.size()));
                       measure_window(index, tokens, skipped_count);
                     });
    }
    return collect_result();
  }

 private:
  [[nodiscard]] const Corpus& get_corpus() const {
    return options_.corpus.empty() ? own_corpus_ : options_.corpus;
  }

  Format add_export(const Checkpoint& checkpoint, const RunOptions& run) {
    Model model = load_model(checkpoint, run);
    if (model.vocabulary_size != model_.vocabulary_size)
      fail("{}: has a vocabulary of {}; expected {}, as in {}", checkpoint.path, model.vocabulary_size,
           model_.vocabulary_size, source_.path);
    const std::string suffix = options_.has_both_dtypes ? format_text(" in {}", get_name(model.dtype)) : "";
    ExportRun result = describe_export(checkpoint, model, checkpoint.path + suffix);
    return contenders_.emplace_back(std::move(result), std::move(model)).result.dtype;
  }

  void measure_window(Index prompt_index, std::span<const Index> tokens, Index skipped_count) {
    const Index chunk = choose_chunk_length(model_, std::ssize(tokens), is_logits);
    const Progress progress = [&, first = position_](std::string_view stage, double fraction) {
      options_.progress(stage, (static_cast<double>(first) + fraction * static_cast<double>(tokens.size())) /
                                   static_cast<double>(result_.token_count));
    };
    std::list<Forward> passes;
    for (const Contender& contender : contenders_) {
      if (contender.model)
        passes.emplace_back(*contender.model, tokens, kernels_,
                            ForwardOptions{is_logits, chunk, contender.weights});
    }
    for (Forward ideal(model_, tokens, ideal_.operators(),
                       {is_logits, chunk, make_streaming_cache(), progress});
         const auto rows = ideal.next();) {
      std::vector<Matrix> logits;
      for (Forward& pass : passes) logits.push_back(pass.next().value().value);
      Range cols{0, model_.vocabulary_size};
      if (options_.port) {
        const DumpedStage& dumped = options_.port->stages.at(rows->stage->index);
        logits.push_back(dumped.tensor.read_rows(rows->rows, model_.vocabulary_size));
        cols.end = dumped.width;
      }
      measure_rows(prompt_index, tokens, *rows, logits, cols,
                   rows->rows.within({skipped_count, rows->rows.end}));
    }
    ++result_.window_count;
  }

  void measure_rows(Index prompt_index, std::span<const Index> tokens, const StageRows& ideal,
                    const std::vector<Matrix>& logits, Range cols, Range rows) {
    std::vector<std::vector<Divergence>> divergences(rows.size());
    parallel_for_each(rows.size(), 1, [&](Index i) {
      const Index position = rows.begin + i;
      const Distribution truth(ideal.value.values(position - ideal.rows.begin, cols));
      for (const Matrix& values : logits)
        divergences[i].push_back(
            measure_divergence(truth, Distribution(values.values(position - ideal.rows.begin, cols)),
                               position + 1 < std::ssize(tokens) ? tokens[position + 1] : -1));
    });
    for (const std::vector<Divergence>& row : divergences) {
      const Index block_index = position_++ * ClusteredMean::kBlockCount / result_.token_count;
      if (std::isfinite(row[0].true_loss)) source_loss_.add(0, 0, row[0].true_loss);
      for (const auto& [contender, divergence] : std::views::zip(contenders_, row)) {
        ExportRun& run = contender.result;
        ++(std::isnan(divergence.kl) ? run.non_finite_count : run.position_count);
        if (std::isnan(divergence.kl)) continue;
        run.same_top_count += divergence.has_same_top ? 1 : 0;
        run.distribution.add(divergence.kl);
        contender.kl.add(prompt_index, block_index, divergence.kl);
        if (!std::isnan(divergence.loss))
          contender.loss_change.add(prompt_index, block_index, divergence.loss - divergence.true_loss);
      }
    }
  }

  [[nodiscard]] std::span<const Index> choose_attributed_tokens() const {
    const std::vector<Index>& longest =
        *std::ranges::max_element(get_corpus(), {}, &std::vector<Index>::size);
    return std::span(longest).first(std::min(kAttributedTokenCount, std::ssize(longest)));
  }

  ExportComparison collect_result() {
    const auto get_rank = [](const Contender& contender) {
      return std::pair(contender.result.non_finite_count,
                       contender.result.position_count > 0 ? contender.kl.get_estimate().mean : 0);
    };
    std::ranges::stable_sort(contenders_, {}, get_rank);
    for (const Contender* previous = nullptr; Contender& contender : contenders_) {
      ExportRun& run = result_.runs.emplace_back(contender.result);
      contender.weights.reset();
      run.kl = contender.kl.get_estimate();
      const Estimate loss = contender.loss_change.get_estimate();
      run.perplexity_change = {std::expm1(loss.mean), std::exp(loss.mean) * loss.standard_error};
      run.differs_from_previous =
          previous != nullptr && (run.non_finite_count != previous->result.non_finite_count ||
                                  contender.kl.differs_from(previous->kl));
      if (options_.is_attributed && contender.model)
        run.tensor_errors = attribute_error(model_, *contender.model, choose_attributed_tokens(), run.kl.mean,
                                            options_.progress);
      previous = &contender;
    }
    std::vector<Index> lengths_and_tokens;
    for (const std::vector<Index>& prompt : get_corpus()) {
      lengths_and_tokens.push_back(std::ssize(prompt));
      lengths_and_tokens.append_range(prompt);
    }
    result_.provenance = {
        {}, {}, options_.seed, {{"source", source_.path}}, {{"tokens", compute_digest(lengths_and_tokens)}}};
    record_backend(result_.provenance, kernels_);
    result_.prompt_count = std::ssize(get_corpus());
    result_.source_perplexity = std::exp(source_loss_.get_estimate().mean);
    result_.is_attributed = options_.is_attributed;
    result_.max_kl = options_.max_kl;
    return std::move(result_);
  }

  const Checkpoint& source_;
  const ExportOptions& options_;
  const Model model_;
  const Ideal ideal_;
  const Backend& kernels_ = *options_.backend;
  Corpus own_corpus_;
  std::vector<Contender> contenders_;  // the port is last until they are sorted
  ClusteredMean source_loss_;
  Index position_ = 0;  // in the corpus
  ExportComparison result_;
};

}  // namespace

ExportComparison compare_exports(const Checkpoint& source, std::span<const Checkpoint> exports,
                                 const RunOptions& run, const ExportOptions& options) {
  const DefaultFloatEnvironment environment;
  if (exports.empty()) fail("expected at least one export");
  if (options.window_length < 2)
    fail("the window has {}; expected at least 2", format_count(options.window_length, "token"));
  if (options.max_kl && !(*options.max_kl >= 0))
    fail("the largest KL is {}; expected at least 0", *options.max_kl);
  return Comparer(source, exports, run, options).run();
}

}  // namespace ulpgate
