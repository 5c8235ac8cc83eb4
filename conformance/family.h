#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/model.h"
#include "core/progress.h"
#include "files/checkpoint.h"

// All that the commands know of a model comes through this interface. Each directory of models/ implements
// it.
namespace ulpgate {

// Choices that override a checkpoint's config.
struct RunOptions {
  std::optional<Format> dtype = {};
  std::map<std::string, std::string> overrides = {};  // by OptionSpec::name
};

// An override that a family accepts.
struct OptionSpec {
  std::string name;  // as Python spells it; the command line has "-" for "_"
  std::string help;
  std::vector<std::string> choices = {};  // with none, the value is an integer
};

// One row of a model's tensor table, which drives loading, validation and synthesis.
struct TensorSpec {
  std::string name;
  Shape shape;
  Format published;  // the format of the released checkpoint
  double mean;       // of synthetic weights
  double deviation;
  bool is_required = true;
  bool is_loaded_as_fp32 = false;  // otherwise it is rounded to the run's format
  // The run uses the source's values divided by 2^halving_count, of which the file has applied some.
  int halving_count = 0;
  int stored_halving_count = 0;
  std::string scale_name = {};  // a scalar that loading multiplies in, unless the export has already
  std::string tied_name = {};   // a tensor that this one must equal
  double implicit_offset = 0;   // the run adds this to each stored value
  // The tensor whose output channels are this matrix's inputs, so that a factor may move between the two.
  std::string upstream_name = {};
};

// What a config says of a checkpoint.
struct Inventory {
  std::vector<TensorSpec> tensors = {};  // empty if a problem leaves the shapes unknown
  Format dtype = Format::bf16;           // of the run
};

// The shapes of a released model, for `synth`.
struct Preset {
  std::string name;
  // With this many layers, if that is positive.
  std::function<Json(Index layer_count)> make_config;
};

// A small seeded model for the gate.
struct CaseRecipe {
  std::string name;
  std::string preset;
  Index layer_count;
  Index token_count;
  std::string config_patch;  // JSON, merged into the preset's config
  RunOptions options = {};
  std::vector<std::pair<std::string, int>> scaled_tensors = {};  // each multiplied by a power of two
  std::optional<Format> stored_format = {};
};

struct Case;
struct Check;
struct Fault;
struct FaultExample;
struct Inspection;
struct Rule;
class DriftSection;

// The rule of a config that is valid, but that the family cannot run.
inline constexpr const char* kUnsupportedRule = "config-unsupported";

class Family {
 public:
  virtual ~Family() = default;

  // The model itself.

  [[nodiscard]] virtual std::vector<std::string> list_model_types() const = 0;
  [[nodiscard]] virtual std::vector<OptionSpec> list_options() const { return {}; }
  [[nodiscard]] virtual std::vector<Preset> list_presets() const = 0;
  // If the checkpoint is this model in another layout, converts it to the standard one.
  virtual void convert_export(Checkpoint& /*checkpoint*/, Problems& /*problems*/) const {}
  // Adds a problem for each rule that the config breaks.
  virtual Inventory read_inventory(const Checkpoint& checkpoint, const RunOptions& options,
                                   Problems& problems) const = 0;
  // For a checkpoint with no problems.
  [[nodiscard]] virtual Model build_model(const Checkpoint& checkpoint, const RunOptions& options) const = 0;

  // The gate and the judge.

  [[nodiscard]] virtual std::vector<CaseRecipe> list_cases() const = 0;
  // Faults of this family alone. Those of the operators apply to it too.
  [[nodiscard]] virtual std::span<const Fault> list_faults() const = 0;
  [[nodiscard]] virtual std::vector<FaultExample> list_fault_examples() const = 0;
  // Proofs on the built-in cases. With `is_exhaustive` they sample nothing that can be enumerated.
  virtual void add_builtin_proofs(std::vector<Check>& checks, bool is_exhaustive) const = 0;
  // Proofs on a user's checkpoint. By default, overflow tracking alone.
  virtual void add_checkpoint_proofs(std::vector<Check>& checks, const Case& test_case,
                                     bool is_exhaustive) const;

  // Validation.

  // The fields that change a number, with defaults filled in. For a config with no errors.
  [[nodiscard]] virtual Json get_effective_config(const Checkpoint& checkpoint) const = 0;
  // The fields that some format of export cannot state.
  [[nodiscard]] virtual std::vector<std::string> list_unstated_fields() const { return {}; }
  [[nodiscard]] virtual std::vector<Rule> list_rules() const;
  // Applies those of its rules that loading does not enforce.
  virtual void check_export(const Inspection& /*inspection*/, Problems& /*findings*/) const {}
  // How to avoid an overflow of this case, as part of a sentence; empty if there is no advice.
  [[nodiscard]] virtual std::string advise_on_overflow(const Case& /*test_case*/,
                                                       const Operators& /*operators*/,
                                                       const Progress& /*progress*/) const {
    return {};
  }

  // Drift. Null if the family adds nothing to the report.

  [[nodiscard]] virtual std::unique_ptr<DriftSection> make_drift_section(const Case& test_case,
                                                                         const Operators& operators,
                                                                         const Progress& progress) const;
};

// The registry, which models/common/registry.cpp defines.
std::span<const Family* const> list_families();

// The values of tokenizer.ggml.model that llama.cpp loads. Several are the names of models.
std::span<const std::string_view> list_gguf_tokenizers();

// Null if no family has this model_type.
const Family* find_family(std::string_view model_type);
const Family* find_family(const Checkpoint& checkpoint);

}  // namespace ulpgate
