#include "conformance/drift/section.h"
#include "conformance/faults/fault.h"
#include "conformance/gate/checks.h"
#include "conformance/results/validation.h"
#include "models/limite/limite.h"

namespace ulpgate::limite {
namespace {

void add_proofs(Checks& checks, const CaseSource& source, bool is_exhaustive) {
  add_head_proof(checks, source);
  add_fixed_roundings_proof(checks, source, is_exhaustive);
  add_softcap_proof(checks, source, is_exhaustive);
}

class LimiteFamily final : public Family {
 public:
  [[nodiscard]] std::vector<std::string> list_model_types() const override { return {"limite"}; }
  [[nodiscard]] std::vector<OptionSpec> list_options() const override {
    return {{kHeadModeOption, "Limite: override the config's", {kOracleExact, kFp32Accumulate}}};
  }
  [[nodiscard]] std::vector<Preset> list_presets() const override {
    return {{"limite-1b", make_published_config}};
  }
  Inventory read_inventory(const Checkpoint& checkpoint, const RunOptions& options,
                           Problems& problems) const override {
    return limite::read_inventory(checkpoint, options, problems);
  }
  [[nodiscard]] Model build_model(const Checkpoint& checkpoint, const RunOptions& options) const override {
    return limite::build_model(checkpoint, options);
  }

  [[nodiscard]] std::vector<CaseRecipe> list_cases() const override { return limite::list_cases(); }
  [[nodiscard]] std::span<const Fault> list_faults() const override { return limite::list_faults(); }
  [[nodiscard]] std::vector<FaultExample> list_fault_examples() const override {
    return limite::list_fault_examples();
  }
  void add_builtin_proofs(Checks& checks, bool is_exhaustive) const override {
    add_proofs(checks, make_builtin_source("limite-wide"), is_exhaustive);
    add_overflow_check(checks, "limite-fp16", make_builtin_source("limite-fp16"));
  }
  void add_checkpoint_proofs(Checks& checks, const Case& test_case, bool is_exhaustive) const override {
    add_proofs(checks, make_fixed_source(test_case), is_exhaustive);
    Family::add_checkpoint_proofs(checks, test_case, is_exhaustive);
  }

  [[nodiscard]] Json get_effective_config(const Checkpoint& checkpoint) const override {
    return limite::get_effective_config(checkpoint);
  }
  [[nodiscard]] std::vector<Rule> list_rules() const override { return limite::list_rules(); }
  void check_export(const Inspection& inspection, Problems& findings) const override {
    limite::check_export(inspection, findings);
  }

  [[nodiscard]] std::unique_ptr<DriftSection> make_drift_section(
      const Case& test_case, const Operators& /*operators*/, const Progress& /*progress*/) const override {
    return limite::make_drift_section(test_case);
  }
};

}  // namespace

const Family& get_family() {
  static const LimiteFamily family;
  return family;
}

}  // namespace ulpgate::limite
