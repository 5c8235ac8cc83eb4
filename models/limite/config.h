#pragma once

#include <map>
#include <set>
#include <vector>

#include "conformance/family.h"
#include "core/formulas.h"

namespace ulpgate::limite {

inline constexpr SigmoidSoftcap kPublishedSoftcap{23, 5, 7.5};

inline constexpr const char* kHeadModeOption = "head_mode";
inline constexpr const char* kOracleExact = "oracle_exact";
inline constexpr const char* kFp32Accumulate = "fp32_accumulate";

// The fields of config.json that change a number. The letters are those of docs/contract.md.
struct Config {
  Index layer_count;                // L
  Index hidden_size;                // C
  Index head_count;                 // H
  Index kv_head_count;              // G
  Index head_size;                  // D
  Index intermediate_size;          // F
  Index vocabulary_size;            // V
  Index tokenizer_vocabulary_size;  // the rows before the padding
  Index max_position_count;         // max_position_embeddings
  bool is_swiglu;                   // otherwise relu2
  double attention_scale;           // s
  Index window;                     // w: a query sees w + 1 keys
  std::set<Index> global_layers;
  Index rope_pair_count;  // P
  double rope_base;
  Index gate_channel_count;  // A; 0 turns the gate off
  std::set<Index> ve_layers;
  double ve_gate_scale;
  Index ve_size;                // E
  Index ve_stored_head_count;   // S
  Index ve_gate_channel_count;  // B
  std::set<Index> xsa_layers;
  double xsa_epsilon;
  bool has_mudd;
  bool has_mudd_mlp;
  Index mudd_tap_count;                      // N
  Index mudd_hidden_size;                    // M
  std::map<Index, std::vector<Index>> taps;  // for each MUDD layer
  SigmoidSoftcap softcap;
  bool is_oracle_exact;   // otherwise fp32_accumulate
  bool has_valid_shapes;  // whatever other problems there are
};

// Adds a problem for each broken rule.
Config read_config(const Checkpoint& checkpoint, const RunOptions& options, Problems& problems);
// Fails on the first.
Config read_config(const Checkpoint& checkpoint, const RunOptions& options = {});

Json get_effective_config(const Checkpoint& checkpoint);
Json make_published_config(Index layer_count);

}  // namespace ulpgate::limite
