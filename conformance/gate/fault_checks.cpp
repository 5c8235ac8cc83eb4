#include <set>

#include "conformance/faults/faulty_backend.h"
#include "conformance/gate/checks.h"

namespace ulpgate {
namespace {

// The golden digests, and the examples, are those of seed 0.
CheckResult run_check(const Check& check, const Backends& backends) {
  CheckRun run(backends, 0);
  check.run(run);
  return run.result;
}

void expect_operator_check_fails(CheckRun& run, const Fault& fault, const Backends& faulty) {
  Checks checks;
  add_operator_checks(checks);
  const auto detects = [&](const Check& check) {
    return check.name.starts_with("operator/" + fault.operator_name + "/") &&
           !run_check(check, faulty).passed();
  };
  const auto found = std::ranges::find_if(checks, detects);
  run.expect(found != checks.end(), "every check of operator/{} missed the fault", fault.operator_name);
  if (found == checks.end()) return;
  run.expect(run_check(*found, run.get_fastest_alone()).passed(), "{} fails without the fault too",
             found->name);
  run.result.summary += " and by " + found->name;
}

// The reference's stages of each case, which its faults share.
using ReferenceCache = std::map<std::string, Tensors>;

void inject_fault(CheckRun& run, const FaultExample& example, ReferenceCache& cache) {
  const Case test_case = make_builtin_case(example.case_name);
  const Fault& fault = get_fault(test_case.load_model().architecture, example.fault_name);
  const Backends faulty = {std::make_shared<FaultyBackend>(run.get_fastest(), fault)};
  const std::string& stage = example.first_stage_name.empty() ? example.stage_name : example.first_stage_name;
  Checks checks;
  Tensors& expected = cache[test_case.name];
  if (expected.empty()) expected = run_to_tensors(test_case.load_model(), test_case.tokens, run.reference);
  checks.push_back(
      {"model/" + test_case.name, [&](CheckRun& inner) { compare_whole_model(inner, test_case, expected); }});
  add_digest_check(checks, test_case.name, make_fixed_source(test_case),
                   get_builtin_digests().at(test_case.name));
  const Check& model_check = checks[0];
  const Check& digest_check = checks[1];
  run.expect(run_check(digest_check, run.get_fastest_alone()).passed(), "{} fails without the fault too",
             digest_check.name);

  const std::optional<Mismatch> mismatch = run_check(model_check, faulty).mismatch;
  run.expect(mismatch.has_value(), "{} missed the fault", model_check.name);
  if (!mismatch) return;
  run.expect(mismatch->stage == stage, "{} named {}; expected {}", model_check.name, mismatch->stage, stage);
  const std::string failure = run_check(digest_check, faulty).failure;
  run.expect(failure.starts_with(stage + " "), "{} reported \"{}\"; expected {}", digest_check.name, failure,
             stage);

  run.add_count("values changed in that stage", mismatch->differing);
  run.result.summary = format_text("{}: caught at {} of {}", fault.description, stage, test_case.name);
  if (!fault.operator_name.empty()) expect_operator_check_fails(run, fault, faulty);
  run.result.summary += format_text("; {} in a port", get_name(fault.expected_verdict));
}

}  // namespace

void add_self_test_checks(Checks& checks) {
  const auto cache = std::make_shared<ReferenceCache>();
  std::set<std::string> fault_names;
  for (const Family* family : list_families()) {
    for (const FaultExample& example : family->list_fault_examples()) {
      const std::string suffix = fault_names.insert(example.fault_name).second ? "" : "/" + example.case_name;
      checks.push_back({"fault/" + example.fault_name + suffix,
                        [example, cache](CheckRun& run) { inject_fault(run, example, *cache); }});
    }
  }
}

}  // namespace ulpgate
