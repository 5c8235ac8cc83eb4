#pragma once

#include "conformance/gate/check.h"
#include "models/limite/config.h"

// Limite 1B: a transformer with sliding-window attention, value embeddings (VE), exclusive
// self-attention (XSA), dense connections between layers (MUDD) and a softcapped, tied head.
namespace ulpgate::limite {

const Family& get_family();

// The parts of that family, each in the file of its subject.

inline constexpr const char* kEmbedding = "model.embed_tokens.weight";

Inventory read_inventory(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems);

Model build_model(const Checkpoint& checkpoint, const RunOptions& options);
// base^-e for the `pair_count` exponents e that torch.linspace(0, 1) gives.
Expr make_rope_frequencies(double base, Index pair_count);

// True for an export that has the attention's scales multiplied into its matrices, as MLX's do.
bool has_folded_scales(const Checkpoint& checkpoint);

std::vector<CaseRecipe> list_cases();
std::span<const Fault> list_faults();
std::vector<FaultExample> list_fault_examples();

void add_head_proof(Checks& checks, const CaseSource& source);
void add_fixed_roundings_proof(Checks& checks, const CaseSource& source, bool is_exhaustive);
void add_softcap_proof(Checks& checks, const CaseSource& source, bool is_exhaustive);

std::vector<Rule> list_rules();
void check_export(const Inspection& inspection, Problems& findings);

std::unique_ptr<DriftSection> make_drift_section(const Case& test_case);

}  // namespace ulpgate::limite
