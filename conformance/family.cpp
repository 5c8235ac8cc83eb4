#include "conformance/family.h"

#include <nlohmann/json.hpp>

#include "conformance/drift/section.h"
#include "conformance/gate/checks.h"
#include "conformance/results/validation.h"

namespace ulpgate {

void Family::add_checkpoint_proofs(Checks& checks, const Case& test_case, bool /*is_exhaustive*/) const {
  add_overflow_check(checks, kUserCase, make_fixed_source(test_case));
}

std::vector<Rule> Family::list_rules() const { return {}; }

std::unique_ptr<DriftSection> Family::make_drift_section(const Case& /*test_case*/,
                                                         const Operators& /*operators*/,
                                                         const Progress& /*progress*/) const {
  return nullptr;
}

const Family* find_family(std::string_view model_type) {
  for (const Family* family : list_families()) {
    if (std::ranges::contains(family->list_model_types(), model_type)) return family;
  }
  return nullptr;
}

const Family* find_family(const Checkpoint& checkpoint) {
  const Json model_type = checkpoint.config->value("model_type", Json());
  return model_type.is_string() ? find_family(model_type.get<std::string>()) : nullptr;
}

}  // namespace ulpgate
