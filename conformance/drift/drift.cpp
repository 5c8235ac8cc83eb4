#include "conformance/drift/drift.h"

#include <list>
#include <nlohmann/json.hpp>
#include <set>

#include "conformance/drift/runs.h"
#include "conformance/drift/section.h"
#include "conformance/provenance.h"
#include "core/float_environment.h"
#include "core/text.h"
#include "files/quantized/quantization.h"
#include "files/tokens.h"

namespace ulpgate {
namespace {

using drift_runs::ModelRun;
using drift_runs::PortRun;
using drift_runs::SampledRun;
using drift_runs::Setting;

constexpr Index kMaxChunkLength = 256;

class Measurement {
 public:
  Measurement(const Case& test_case, const DriftOptions& options)
      : test_case_(test_case),
        options_(options),
        model_(test_case.load_model()),
        ideal_(options.precision_bits),
        setting_{test_case.tokens, ideal_, read_sampling(test_case.checkpoint),
                 std::min(kMaxChunkLength,
                          choose_chunk_length(model_, std::ssize(test_case.tokens), select_all_stages))} {
    add_model_run(kContractRun, format_text("contract, {}", get_name(model_.dtype)), test_case.options,
                  kernels_, true, true);
    if (options.port) port_.emplace(setting_, add_result(kPortRun, "the port"), model_, *options.port);
    for (const std::string& name : std::set(options.comparisons.begin(), options.comparisons.end()))
      add_comparison(name);
    section_ = find_family(model_.architecture)->make_drift_section(test_case, kernels_, options.progress);
    if (!section_) return;
    results_.front().label += ", " + section_->contract_label;
    for (const DriftSection::Variant& variant : section_->variants) {
      add_model_run(variant.name, variant.label, variant.options, kernels_, false, variant.tracks_ranges);
      runs_.back().share_layers(runs_.front());
    }
  }

  Drift run() && {
    describe_inputs();
    if (options_.baseline)
      check_baseline(*options_.baseline, drift_.provenance, model_.dtype, options_.port.has_value());
    for (Forward ideal(model_, test_case_.tokens, ideal_.operators(),
                       setting_.streaming(select_all_stages, options_.progress));
         auto ideal_stage = ideal.next();) {
      ideal_stage->value = Ideal::to_readable(ideal_stage->value);
      const StageRows contract = follow(runs_.front(), *ideal_stage).value();
      for (SampledRun& sampled : sampled_) sampled.follow(contract);
      std::for_each(std::next(runs_.begin()), runs_.end(),
                    [&](ModelRun& other) { follow(other, *ideal_stage); });
      if (port_) port_->follow(*ideal_stage);
    }
    for (ModelRun& finished : runs_) finished.finish();
    drift_.runs.assign(results_.begin(), results_.end());
    if (section_) section_->finish(drift_);
    return std::move(drift_);
  }

 private:
  DriftRun& add_result(std::string name, std::string label) {
    return results_.emplace_back(
        DriftRun{std::move(name), std::move(label), std::vector<StageDrift>(model_.stages.size())});
  }
  void add_model_run(std::string name, std::string label, const RunOptions& options,
                     const Operators& operators, bool is_comparable, bool tracks_ranges) {
    runs_.emplace_back(setting_, add_result(std::move(name), std::move(label)),
                       load_model(test_case_.checkpoint, options), operators, is_comparable, tracks_ranges);
  }

  void add_comparison(const std::string& name) {
    find_name_index("comparison", name, list_drift_comparisons());
    RunOptions other = test_case_.options;
    if (name == "dtype") {
      const Format format = model_.dtype == Format::bf16 ? Format::fp16 : Format::bf16;
      other.dtype = format;
      add_model_run("other-dtype", format_text("contract, {}", get_name(format)), other, kernels_, true,
                    true);
    } else if (name == "fp32") {
      add_model_run("fp32", "fp32 accumulation", other, *ordinary_, true, true);
    } else {
      sampled_.emplace_back(setting_, add_result(name, name == "a100" ? "A100, sampled" : "H100, sampled"),
                            name == "a100" ? kA100Accumulator : kH100Accumulator, runs_.front().pass(),
                            options_.seed);
    }
  }

  std::optional<StageRows> follow(ModelRun& run, const StageRows& ideal_rows) {
    std::optional<StageRows> rows = run.follow(ideal_rows);
    if (rows && section_) section_->observe(run.get_result(), *rows, run.pass());
    return rows;
  }

  void describe_inputs() {
    drift_.provenance = {
        {},
        {},
        options_.seed,
        {{"model", test_case_.checkpoint.path}, {"dtype", std::string(get_name(model_.dtype))}},
        {{"config", compute_config_digest(*test_case_.checkpoint.config)},
         {"weights", compute_digest(test_case_.checkpoint.tensors, options_.progress)},
         {"tokens", compute_digest(test_case_.tokens)}}};
    drift_.architecture = model_.architecture;
    drift_.dtype = model_.dtype;
    drift_.tokens = setting_.count();
    drift_.precision_bits = options_.precision_bits;
    drift_.sampling = setting_.sampling;
    for (const Stage& stage : model_.stages)
      drift_.stages.push_back(
          {stage.name, stage.role, stage.layer, stage.format(), stage.tags.is_layer_output});
    drift_.logits_index = model_.get_logits().index;
  }

  const Case& test_case_;
  const DriftOptions& options_;
  Model model_;
  Ideal ideal_;
  const Backend& kernels_ = *options_.backend;
  std::unique_ptr<Operators> ordinary_ = emulate_in_fp32();
  Setting setting_;
  Drift drift_;
  std::list<DriftRun> results_;
  std::list<ModelRun> runs_;
  std::list<SampledRun> sampled_;
  std::optional<PortRun> port_;
  std::unique_ptr<DriftSection> section_;
};

}  // namespace

Drift measure_drift(const Checkpoint& checkpoint, const RunOptions& run, const DriftOptions& options) {
  const DefaultFloatEnvironment environment;
  Case test_case{checkpoint.path, checkpoint, run, {}};
  const Model model = test_case.load_model();
  test_case.tokens = options.tokens ? *options.tokens
                     : options.port ? options.port->tokens
                                    : make_seeded_prompt(model, options.seeded_length, options.seed);
  check_tokens(test_case.tokens, model.vocabulary_size, "tokens");
  if (options.port && options.port->tokens != test_case.tokens)
    fail("the tokens are not the trace's input_ids");

  Drift drift = Measurement(test_case, options).run();
  record_backend(drift.provenance, *options.backend);
  drift.is_seeded = !options.tokens && !options.port;
  drift.quantization = find_quantization_name(checkpoint);
  if (options.baseline) drift.changes = compare_with_baseline(drift, *options.baseline);
  return drift;
}

std::string find_quantization_name(const Checkpoint& checkpoint) {
  const auto largest = std::ranges::max_element(checkpoint.tensors, {}, [](const auto& entry) {
    return entry.second.quantization ? entry.second.size() : 0;
  });
  return largest != checkpoint.tensors.end() && largest->second.quantization
             ? largest->second.quantization->name
             : "";
}

Sampling read_sampling(const Checkpoint& checkpoint) {
  Sampling sampling;
  const std::filesystem::path path = checkpoint.generation_config_file();
  if (checkpoint.files.empty() || checkpoint.config_is_derived || !std::filesystem::exists(path))
    return sampling;
  const Json config = read_json_file(path);
  for (const auto& [field, value, maximum] :
       {std::tuple("temperature", &sampling.temperature, kInfinity), {"top_p", &sampling.top_p, 1.0}}) {
    if (!config.contains(field) || config[field].is_null()) continue;
    if (!config[field].is_number() || config[field] < 0 || config[field] > maximum)
      fail("{}: {}: is {}; expected a number in [0, {}]", path.string(), field, format_excerpt(config[field]),
           maximum);
    *value = config[field].get<double>();
  }
  return sampling;
}

}  // namespace ulpgate
