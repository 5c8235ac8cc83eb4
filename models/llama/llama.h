#pragma once

#include "conformance/family.h"

// The decoders that Transformers derives from Llama: llama, mistral, qwen2, qwen3 and gemma2.
namespace ulpgate::llama {

const Family& get_family();

// The parts of that family, each in the file of its subject.

inline constexpr const char* kEmbedding = "model.embed_tokens.weight";
inline constexpr const char* kHead = "lm_head.weight";

std::vector<Preset> list_presets();
Inventory read_inventory(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems);
Model build_model(const Checkpoint& checkpoint, const RunOptions& options);
// Converts a GGUF file, and the names that Transformers also accepts.
void convert_export(Checkpoint& checkpoint);
void check_export(const Inspection& inspection, Problems& findings);

std::vector<CaseRecipe> list_cases();
std::span<const Fault> list_faults();
std::vector<FaultExample> list_fault_examples();

}  // namespace ulpgate::llama
