#include <nlohmann/json.hpp>

#include "conformance/faults/fault.h"
#include "conformance/gate/checks.h"
#include "models/llama/config.h"
#include "models/llama/llama.h"

namespace ulpgate::llama {
namespace {

class LlamaFamily final : public Family {
 public:
  [[nodiscard]] std::vector<std::string> list_model_types() const override {
    return {"llama", "mistral", "qwen2", "qwen3", "gemma2"};
  }
  [[nodiscard]] std::vector<Preset> list_presets() const override { return llama::list_presets(); }
  void convert_export(Checkpoint& checkpoint, Problems& /*problems*/) const override {
    llama::convert_export(checkpoint);
  }
  Inventory read_inventory(const Checkpoint& checkpoint, const RunOptions& options,
                           Problems& problems) const override {
    return llama::read_inventory(checkpoint, options, problems);
  }
  [[nodiscard]] Model build_model(const Checkpoint& checkpoint, const RunOptions& options) const override {
    return llama::build_model(checkpoint, options);
  }

  [[nodiscard]] std::vector<CaseRecipe> list_cases() const override { return llama::list_cases(); }
  [[nodiscard]] std::span<const Fault> list_faults() const override { return llama::list_faults(); }
  [[nodiscard]] std::vector<FaultExample> list_fault_examples() const override {
    return llama::list_fault_examples();
  }
  void add_builtin_proofs(Checks& checks, bool /*is_exhaustive*/) const override {
    add_overflow_check(checks, "gemma2-fp16", make_builtin_source("gemma2-fp16"));
  }

  [[nodiscard]] Json get_effective_config(const Checkpoint& checkpoint) const override {
    return llama::get_effective_config(checkpoint);
  }
  void check_export(const Inspection& inspection, Problems& findings) const override {
    llama::check_export(inspection, findings);
  }
};

}  // namespace

const Family& get_family() {
  static const LlamaFamily family;
  return family;
}

}  // namespace ulpgate::llama
