#pragma once

#include "conformance/faults/fault.h"

// The faults of each operator. Each function appends to the list.
namespace ulpgate {

inline constexpr Rounding f = to_fp32;  // for these files alone, as in the contract's formulas

void add_rounding_faults(std::vector<Fault>& faults);
void add_linear_faults(std::vector<Fault>& faults);
void add_activation_faults(std::vector<Fault>& faults);
void add_norm_faults(std::vector<Fault>& faults);
void add_attention_faults(std::vector<Fault>& faults);
void add_rope_faults(std::vector<Fault>& faults);
void add_softcap_faults(std::vector<Fault>& faults);
void add_recurrence_faults(std::vector<Fault>& faults);

}  // namespace ulpgate
