// The small models of the gate, and where each fault shows in them.

#include "conformance/faults/fault.h"
#include "models/rwkv6/rwkv6.h"

namespace ulpgate::rwkv6 {
namespace {

constexpr const char* kRwkvSmall =
    R"({"hidden_size": 64, "head_size": 32, "vocab_size": 128, "rescale_every": 2})";
constexpr const char* kRwkvDeep =
    R"({"hidden_size": 32, "head_size": 8, "vocab_size": 64, "rescale_every": 3})";

}  // namespace

std::vector<CaseRecipe> list_cases() {
  return {
      {"rwkv6-small", "mobius-12b", 5, 20, kRwkvSmall, {}, {}, Format::fp16},
      {"rwkv6-bf16", "mobius-12b", 5, 20, kRwkvSmall, {.dtype = Format::bf16}},
      {"rwkv6-large-keys",
       "mobius-12b",
       1,
       8,
       kRwkvSmall,
       {.dtype = Format::bf16},
       {{"rwkv.blocks.0.feed_forward.key.weight", 15}}},
      // The residual stream of the next overflows fp16 unless it is rescaled; ffn.act of the last, in any
      // case.
      {"rwkv6-growing", "mobius-12b", 8, 8, kRwkvDeep, {}, {{"rwkv.blocks.6.feed_forward.value.weight", 15}}},
      {"rwkv6-overflowing",
       "mobius-12b",
       5,
       8,
       kRwkvDeep,
       {},
       {{"rwkv.blocks.3.feed_forward.key.weight", 7}}},
  };
}

std::vector<FaultExample> list_fault_examples() {
  return {
      {"double-rounding", "rwkv6-small", "layers.4.ffn.key", "embed_norm"},
      {"flushed-subnormals", "rwkv6-small", "layers.0.ffn.act", "layers.0.att.mix_up"},
      {"16-bit-block-accumulator", "rwkv6-small", "layers.0.att.key", "layers.0.att.mix_down"},
      {"gain-after-rounding", "rwkv6-small", "layers.0.att.ln", "embed_norm"},
      {"sample-variance", "rwkv6-small", "layers.0.ffn.ln", "embed_norm"},
      {"weights-multiplied", "rwkv6-small", "layers.2.att.output"},
      {"weights-not-divided", "rwkv6-small", "layers.2.ffn.value", "layers.2.att.output"},
      {"weights-divided-twice", "rwkv6-small", "layers.2.att.output"},
      {"int8-codes-rescaled", "rwkv6-small", "layers.2.att.output"},
      {"halving-missing", "rwkv6-small", "layers.1.out"},
      {"token-shift-lost", "rwkv6-small", "layers.0.att.mix_x"},
      {"mix-order", "rwkv6-small", "layers.0.att.mixed"},
      {"mix-rank-halved", "rwkv6-small", "layers.0.att.decay_up", "layers.0.att.mix_up"},
      {"decay-matrices-quantized", "rwkv6-small", "layers.0.att.decay_down"},
      {"raw-decay-narrowed", "rwkv6-small", "layers.0.att.decay_raw"},
      {"decay-narrowed", "rwkv6-small", "layers.0.att.decay"},
      {"log-decay-narrowed", "rwkv6-small", "layers.0.att.decay"},
      {"decay-as-logarithm", "rwkv6-small", "layers.0.att.wkv"},
      {"receptance-scaled", "rwkv6-small", "layers.0.att.wkv"},
      {"bonus-missing", "rwkv6-small", "layers.0.att.wkv"},
      {"state-in-bf16", "rwkv6-bf16", "layers.0.att.wkv"},
      {"recurrence-narrowed", "rwkv6-bf16", "layers.0.att.wkv"},
      {"group-norm-epsilon", "rwkv6-small", "layers.0.att.norm"},
      {"key-kept-in-fp16", "rwkv6-large-keys", "layers.0.ffn.key"},
      {"embedding-norm-in-bf16", "rwkv6-small", "embed_norm"},
  };
}

}  // namespace ulpgate::rwkv6
