#include "conformance/gate/gate.h"

#include <chrono>
#include <nlohmann/json.hpp>

#include "conformance/gate/checks.h"
#include "conformance/provenance.h"
#include "core/float_environment.h"
#include "core/text.h"

namespace ulpgate {
namespace {

// Whether the reference can run all of it in some seconds: about one product for each byte of the
// weights and token, and a few hundred for each value of a stage.
bool is_small(const Model& model, Index tokens) {
  auto cost = static_cast<double>(model.count_weight_bytes()) * static_cast<double>(tokens + 100);
  for (const Stage& stage : model.stages) {
    const Index per_value = stage.formula->is<op::Wkv>() ? 500 * stage.formula->shape.back() : 1000;
    cost +=
        static_cast<double>(per_value) * static_cast<double>(count_elements(stage.get_traced_shape(tokens)));
  }
  return cost < 2e10;
}

Checks list_builtin_checks(const GateOptions& options) {
  Checks checks;
  add_operator_checks(checks);
  // A file from an earlier release lacks the cases that were added since.
  DigestFile golden = options.digests.value_or(get_builtin_digests());
  if (std::ranges::none_of(list_builtin_cases(),
                           [&](const std::string& name) { return golden.contains(name); }))
    fail("those digests are of no built-in case; pass the checkpoint that they are of");
  golden.insert_range(get_builtin_digests());
  for (const std::string& name : list_builtin_cases()) {
    add_whole_model_check(checks, name, make_builtin_source(name));
    add_digest_check(checks, name, make_builtin_source(name),
                     golden.contains(name) ? golden.at(name) : CaseDigests{});
  }
  for (const Family* family : list_families()) family->add_builtin_proofs(checks, options.exhaustive);
  return checks;
}

Checks list_checkpoint_checks(const Case& test_case, const GateOptions& options) {
  Checks checks;
  const CaseSource source = make_fixed_source(test_case);
  const Model model = test_case.load_model();
  (is_small(model, std::ssize(test_case.tokens)) ? add_whole_model_check : add_sampled_model_check)(
      checks, kUserCase, source);
  if (options.digests) {
    if (!options.digests->contains(kUserCase))
      fail("those digests are of the built-in cases, not of a checkpoint");
    add_digest_check(checks, kUserCase, source, options.digests->at(kUserCase));
  }
  find_family(model.architecture)->add_checkpoint_proofs(checks, test_case, options.exhaustive);
  return checks;
}

Provenance make_provenance(const GateOptions& options) {
  Provenance provenance;
  provenance.seed = options.seed;
  if (options.test_case) {
    const Case& test_case = *options.test_case;
    provenance.inputs = {{"model", test_case.checkpoint.path},
                         {"tokens", std::to_string(test_case.tokens.size())}};
    provenance.digests = {{"config", compute_config_digest(*test_case.checkpoint.config)},
                          {"weights", compute_digest(test_case.checkpoint.tensors, options.progress)},
                          {"tokens", compute_digest(test_case.tokens)}};
  } else {
    for (const std::string& name : list_builtin_cases())
      provenance.digests.emplace_back(
          name, compute_digest(make_builtin_case(name, options.seed).checkpoint.tensors));
  }
  return provenance;
}

}  // namespace

Backends make_cpu_backends() {
  Backends backends;
  for (const Path path : list_available_paths()) backends.push_back(std::make_shared<Kernels>(path));
  return backends;
}

Checks select_checks(const GateOptions& options) {
  Checks all_checks;
  if (options.self_test) {
    add_self_test_checks(all_checks);
  } else {
    all_checks = options.test_case ? list_checkpoint_checks(*options.test_case, options)
                                   : list_builtin_checks(options);
  }
  std::vector<std::string> names;
  for (const Check& check : all_checks) names.push_back(check.name);
  std::vector<std::string> patterns;
  for (const std::string& filter : options.filters) {
    const bool is_full_pattern = filter.find_first_of("*?[") != std::string::npos ||
                                 std::find(names.begin(), names.end(), filter) != names.end();
    patterns.push_back(is_full_pattern ? filter : "*" + filter + "*");
    const auto matches = [&](const std::string& name) { return matches_any({&patterns.back(), 1}, name); };
    if (std::none_of(names.begin(), names.end(), matches))
      fail("no check matches {}; did you mean {}? --list shows them all", filter,
           find_nearest_name(filter, names));
  }
  Checks selected_checks;
  Index matched = 0;
  for (Check& check : all_checks) {
    if (matches_any(patterns, check.name) && ++matched % options.shards == options.shard % options.shards)
      selected_checks.push_back(std::move(check));
  }
  if (selected_checks.empty())
    fail("shard {}/{} has nothing to check: there are only {} checks", options.shard, options.shards,
         matched);
  return selected_checks;
}

std::vector<std::string> select_builtin_cases(const std::vector<std::string>& filters) {
  constexpr std::string_view kPrefix = "golden/";
  std::vector<std::string> names;
  for (const Check& check : select_checks({.filters = filters})) {
    if (check.name.starts_with(kPrefix)) names.push_back(check.name.substr(kPrefix.size()));
  }
  if (names.empty()) fail("--filter selects no check of golden/, so there is no case to record");
  return names;
}

GateResult run_gate(const GateOptions& options) {
  const DefaultFloatEnvironment environment;
  const Checks checks = select_checks(options);
  if (options.backends.empty()) fail("the gate needs a back end to check");
  GateResult result{make_provenance(options), {}};
  for (const Check& check : checks) {
    const auto done = static_cast<double>(result.checks.size());
    const Progress progress = [&](std::string_view activity, double fraction) {
      options.progress(format_text("{}  {}", check.name, activity),
                       (done + fraction) / static_cast<double>(checks.size()));
    };
    progress("", 0);
    const auto start = std::chrono::steady_clock::now();
    CheckRun run(options.backends, options.seed, options.test_case ? progress : ignore_progress);
    check.run(run);
    if (run.result.compared == 0) run.result.failure = "the check compared nothing";
    run.result.name = check.name;
    run.result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    result.checks.push_back(std::move(run.result));
  }
  for (const auto& backend : options.backends) {
    record_backend(result.provenance, *backend);
    if (std::ranges::none_of(result.checks, &CheckResult::used_all_backends)) break;
  }
  return result;
}

Index choose_gate_token_count(const Model& model) {
  constexpr Index kMaxWindow = 4096;
  Index tokens = 64;
  for (const Stage& stage : model.stages) {
    if (stage.formula->band.window <= kMaxWindow) tokens = std::max(tokens, stage.formula->band.window + 6);
  }
  return tokens;
}

}  // namespace ulpgate
