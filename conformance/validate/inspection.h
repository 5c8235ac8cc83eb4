#pragma once

#include <map>

#include "conformance/loading.h"
#include "conformance/results/validation.h"
#include "conformance/validate/vocabulary.h"

// What the parts of `validate` share.
namespace ulpgate {

// A checkpoint, and what its config says of the model in it.
struct Inspection {
  // Adds the problems of the config and the tokenizer's files, and of the tensors' names and shapes.
  Inspection(Checkpoint opened, RunOptions run_options, Problems& problems);

  // Null if the tensor is not in the table.
  [[nodiscard]] const TensorSpec* find_spec(const std::string& name) const;
  // The format in which the model uses a tensor; empty if it is unknown or unused.
  [[nodiscard]] std::optional<Format> get_load_format(const std::string& name) const;
  // All three are 0 for a tensor that is not in the table.
  [[nodiscard]] int get_halving_count(const std::string& name) const;
  [[nodiscard]] int get_stored_halving_count(const std::string& name) const;
  [[nodiscard]] double get_implicit_offset(const std::string& name) const;
  // The scalar that loading multiplies into a tensor, if the checkpoint has one.
  [[nodiscard]] std::optional<double> read_scale(const std::string& name) const;
  [[nodiscard]] bool is_scale(const std::string& name) const;
  // True if the config is a config.json that could be read.
  [[nodiscard]] bool has_config_file() const;
  // True for a GGUF file that no family converts, so that its names and layouts are its converter's.
  [[nodiscard]] bool is_unconverted() const { return checkpoint.gguf && family == nullptr; }
  // The config's field, or that of its text_config; null if neither has it.
  [[nodiscard]] Json get_field(std::string_view name) const;
  // The config's dtype or torch_dtype, such as "float16"; empty if it has none.
  [[nodiscard]] std::string get_stated_dtype() const;
  // The ids at which generation stops, by the configs or the GGUF file.
  [[nodiscard]] std::set<Index> list_end_ids() const;
  // True if the config shows that the model generates text, as an encoder does not.
  [[nodiscard]] bool is_generative() const;

  Checkpoint checkpoint;
  RunOptions options;
  const Family* family;                     // null for an unknown architecture
  std::map<std::string, TensorSpec> table;  // empty if the shapes are unknown
  Format dtype = Format::bf16;
  bool has_valid_config = false;  // and one that the family can run
  bool has_folded_scales = false;
  // config.json, and generation_config.json if there is one, each with its path.
  std::vector<std::pair<std::string, std::shared_ptr<const Json>>> config_files;
  std::optional<Vocabulary> vocabulary;
};

// A finding about a tensor, under the name that its file gives it.
Problem make_finding(std::string rule, const Tensor& tensor, std::string message);

// True for what is stored beside the weights but recomputed or ignored on loading, such as a causal mask.
bool is_derived_buffer(const Tensors& tensors, const std::string& name);

// True for a config field that counts layers.
bool is_layer_count_field(std::string_view field);

// The general rules, and then those of each family.
std::vector<Rule> list_rules();

// Each applies the rules of the file of its name.
void check_config(const Inspection& inspection, Problems& findings);
void check_consistency(const Inspection& inspection, Problems& findings);
void check_gguf(const Inspection& inspection, Validation& result);
void check_values(const Inspection& inspection, const Progress& progress, Validation& result);
// Returns false if the two are different architectures, whose tensors cannot be compared.
bool compare_configs(const Inspection& exported, const Inspection& source, Validation& result);
void compare_tensors(const Inspection& exported, const Inspection& source, const Progress& progress,
                     Validation& result);

// Leaves one finding for each fault.
void merge_findings(const Inspection& exported, Validation& result);

}  // namespace ulpgate
