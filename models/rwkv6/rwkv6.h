#pragma once

#include <array>

#include "conformance/gate/check.h"

// RWKV-6, the recurrent model of which Mobius 12B is one.
namespace ulpgate::rwkv6 {

const Family& get_family();

// The parts of that family, each in the file of its subject.

inline constexpr const char* kRescaleOption = "rescale_every";
inline constexpr Index kDefaultRescaleEvery = 6;

RunOptions with_rescale_every(RunOptions options, Index rescale_every);

// The letters are those of docs/contract.md. I, R and Q come from the tensors' shapes.
struct Config {
  Index layer_count;        // L
  Index hidden_size;        // D
  Index head_size;          // S
  Index vocabulary_size;    // V
  Index intermediate_size;  // I
  Index mix_rank;           // R
  Index decay_rank;         // Q
  double epsilon;
  double group_epsilon;
  Index rescale_every;  // n; 0 if rescaling is off
  Format dtype;
  Index stored_rescale_every;  // what the file's format has already applied to the weights, as GGUF does
  bool has_valid_shapes;       // whatever other problems there are
};

// Adds a problem for each broken rule.
Config read_config(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems);
// Fails on the first.
Config read_config(const Checkpoint& checkpoint, const RunOptions& options = {});

// k: the residual stream enters this layer at 2^-k of its true size. Layer L is the final norm.
constexpr Index count_halvings(Index layer, Index rescale_every) {
  return rescale_every > 0 ? layer / rescale_every : 0;
}

std::string get_layer_tensor_name(Index layer, std::string_view name);
// The two matrices of each layer that rescaling divides.
inline constexpr std::array<std::string_view, 2> kRescaledMatrices = {"attention.output.weight",
                                                                      "feed_forward.value.weight"};

Json get_effective_config(const Checkpoint& checkpoint);
Json make_published_config(Index layer_count);
Inventory read_inventory(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems);
Model build_model(const Checkpoint& checkpoint, const RunOptions& options);
// Converts a native .pth or a GGUF file.
void convert_export(Checkpoint& checkpoint, Problems& problems);

std::vector<CaseRecipe> list_cases();
std::span<const Fault> list_faults();
std::vector<FaultExample> list_fault_examples();

void add_rescale_proof(Checks& checks, const std::string& name, const CaseSource& source);
void add_overflow_proof(Checks& checks, const std::string& name, const CaseSource& source);
// On cases whose overflows are known by construction.
void add_known_overflow_proofs(Checks& checks);

std::vector<Rule> list_rules();
void check_export(const Inspection& inspection, Problems& findings);

std::unique_ptr<DriftSection> make_drift_section(const Case& test_case, const Operators& operators,
                                                 const Progress& progress);

}  // namespace ulpgate::rwkv6
