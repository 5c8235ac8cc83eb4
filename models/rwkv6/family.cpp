#include "conformance/drift/section.h"
#include "conformance/faults/fault.h"
#include "conformance/results/validation.h"
#include "models/rwkv6/rescaling.h"

namespace ulpgate::rwkv6 {
namespace {

class Rwkv6Family final : public Family {
 public:
  [[nodiscard]] std::vector<std::string> list_model_types() const override { return {"rwkv6"}; }
  [[nodiscard]] std::vector<OptionSpec> list_options() const override {
    return {{kRescaleOption, "RWKV-6: override the config's; 0 is off"}};
  }
  [[nodiscard]] std::vector<Preset> list_presets() const override {
    return {{"mobius-12b", make_published_config}};
  }
  void convert_export(Checkpoint& checkpoint, Problems& problems) const override {
    rwkv6::convert_export(checkpoint, problems);
  }
  Inventory read_inventory(const Checkpoint& checkpoint, const RunOptions& options,
                           Problems& problems) const override {
    return rwkv6::read_inventory(checkpoint, options, problems);
  }
  [[nodiscard]] Model build_model(const Checkpoint& checkpoint, const RunOptions& options) const override {
    return rwkv6::build_model(checkpoint, options);
  }

  [[nodiscard]] std::vector<CaseRecipe> list_cases() const override { return rwkv6::list_cases(); }
  [[nodiscard]] std::span<const Fault> list_faults() const override { return rwkv6::list_faults(); }
  [[nodiscard]] std::vector<FaultExample> list_fault_examples() const override {
    return rwkv6::list_fault_examples();
  }
  void add_builtin_proofs(Checks& checks, bool /*is_exhaustive*/) const override {
    for (const std::string name : {"rwkv6-small", "rwkv6-bf16"})
      add_rescale_proof(checks, name, make_builtin_source(name));
    add_known_overflow_proofs(checks);
  }
  void add_checkpoint_proofs(Checks& checks, const Case& test_case, bool /*is_exhaustive*/) const override {
    add_rescale_proof(checks, kUserCase, make_fixed_source(test_case));
    add_overflow_proof(checks, kUserCase, make_fixed_source(test_case));
  }

  [[nodiscard]] Json get_effective_config(const Checkpoint& checkpoint) const override {
    return rwkv6::get_effective_config(checkpoint);
  }
  [[nodiscard]] std::vector<std::string> list_unstated_fields() const override {
    return {"rescale_every", "head_size_divisor", "layer_norm_epsilon", "dtype", "torch_dtype"};
  }
  [[nodiscard]] std::vector<Rule> list_rules() const override { return rwkv6::list_rules(); }
  void check_export(const Inspection& inspection, Problems& findings) const override {
    rwkv6::check_export(inspection, findings);
  }
  [[nodiscard]] std::string advise_on_overflow(const Case& test_case, const Operators& operators,
                                               const Progress& progress) const override {
    const bool is_fp16 = read_config(test_case.checkpoint, test_case.options).dtype == Format::fp16;
    return is_fp16 ? RescaleForecast(test_case, operators, progress).get_advice() : "";
  }

  [[nodiscard]] std::unique_ptr<DriftSection> make_drift_section(const Case& test_case,
                                                                 const Operators& operators,
                                                                 const Progress& progress) const override {
    return rwkv6::make_drift_section(test_case, operators, progress);
  }
};

}  // namespace

const Family& get_family() {
  static const Rwkv6Family family;
  return family;
}

}  // namespace ulpgate::rwkv6
