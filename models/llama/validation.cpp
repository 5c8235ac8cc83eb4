#include <nlohmann/json.hpp>

#include "conformance/validate/inspection.h"
#include "models/common/config_reader.h"
#include "models/llama/llama.h"

namespace ulpgate::llama {

// A choice that ulpgate does not implement is an error if Transformers does not either.
void check_export(const Inspection& inspection, Problems& findings) {
  // A model's own code may have others.
  if (!inspection.has_config_file() || inspection.checkpoint.config->contains("auto_map")) return;
  Problems problems;
  ConfigReader reader(inspection.checkpoint, problems);
  const std::string activation =
      inspection.get_field("model_type") == "gemma2" ? "hidden_activation" : "hidden_act";
  if (const Json* name = reader.find(activation); name != nullptr && name->is_string()) {
    static const std::vector<std::string> patterns = {"gelu*",   "*_gelu", "*relu*",       "silu",
                                                      "*swish",  "mish",   "laplace",      "linear",
                                                      "sigmoid", "tanh",   "sqrtsoftplus", "xielu"};
    reader.require(matches_any(patterns, name->get<std::string>()), activation,
                   "Transformers has no such activation");
  }
  for (const std::string group : {"rope_scaling", "rope_parameters"}) {
    const std::string field = group + (reader.find(group + ".rope_type") != nullptr ? ".rope_type" : ".type");
    if (reader.find(field) == nullptr) continue;
    const std::string type = reader.read_choice(
        field, {"default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional"});
    if (type == "dynamic" || type == "yarn")
      reader.require(inspection.checkpoint.config->at(group).contains("factor"), group + ".factor",
                     "is required", "config-missing");
  }
  findings.append_range(problems);
}

}  // namespace ulpgate::llama
