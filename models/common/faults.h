#pragma once

#include "conformance/faults/fault.h"

// What a family's own faults are written with.
namespace ulpgate {

// Applies `rewrite` only to stages with one of these roles.
FaultRewrite at_roles(std::vector<std::string> roles, FaultRewrite rewrite);

// The stage with this role in the site's layer; null if there is none.
const Stage* find_sibling(const FormulaSite& site, std::string_view role);

// For mlp.act, in a model that has mlp.gate and mlp.up.
Fault make_swapped_gate_fault();

}  // namespace ulpgate
