#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "conformance/interpreters/intervals.h"
#include "core/graph.h"
#include "core/model.h"
#include "ulpgate/judge.h"

// Mistakes that real ports make, each as a variation of a formula or of the arithmetic under it. The gate's
// self-test injects them, and the judge replays them to name a cause.
//
// An operator's faults match the structure of a formula, so they apply in every model and every single call.
// A family adds those that only its own stages can have.
namespace ulpgate {

// Returns the faulty formula, or null where the fault does not apply.
using FaultRewrite = std::function<Expr(const FormulaSite&)>;

struct Fault {
  std::string name;
  std::string description;
  // In someone else's port. In ulpgate's own kernels, any changed bit fails the gate.
  Verdict expected_verdict;
  FaultRewrite rewrite;
  Arithmetic arithmetic = {};
  std::string operator_name = {};  // of the table, if its hard inputs expose the fault
  std::string advice = {};
  Allowance allowance = Allowance::none;
  bool may_omit_roundings = false;  // of a variant: a compiler keeps any of its steps in fp32
};

// Where a fault shows in a built-in case.
struct FaultExample {
  std::string fault_name;
  std::string case_name;
  std::string stage_name;  // the first that changes if only stages of its role have the fault
  // The first that changes if all have it, where that is an earlier one.
  std::string first_stage_name = {};
};

std::span<const Fault> list_operator_faults();
// The operators' faults, and then those of the family of this model_type, if there is one.
std::vector<const Fault*> list_faults(std::string_view model_type);
const Fault& get_fault(std::string_view model_type, std::string_view name);

// What only the judge replays: the faults that no model's stages can have, and the variants of libraries.
std::span<const Fault> list_call_faults();
std::span<const Fault> list_variants();

// What faults are written with.

// `rewrite`, but null if no node changes.
Expr replace_nodes(const Expr& formula, const std::function<Expr(const Expr&)>& replace);

using NodeRewrite = std::function<Expr(const FormulaSite&, const Expr& node)>;
// A fault that replaces each node for which `replace` does not return null.
FaultRewrite at_nodes(NodeRewrite replace);

template <typename Kind>
FaultRewrite at_kind(NodeRewrite replace) {
  return at_nodes([replace = std::move(replace)](const FormulaSite& site, const Expr& node) {
    return node->is<Kind>() ? replace(site, node) : Expr();
  });
}
FaultRewrite at_scalar(Scalar scalar, NodeRewrite replace);
// Matches scores = products · scale, where products is a query_key, also across the edge of a stage.
FaultRewrite at_scaled_scores(
    std::function<Expr(const FormulaSite&, const Expr& scores, const Expr& products, double scale)> replace);
// A fault of the arithmetic alone, in each formula that has such a node outside its weights.
FaultRewrite where_any_node(std::function<bool(const Node&)> predicate);

// The formula with every 16-bit rounding outside its weights widened to fp32, the last one included.
Expr widen_to_fp32(const Expr& formula);
// The scores as products / (1 / scale), whose fp32 result can differ in its last bit; or null.
Expr divide_scores(const FormulaSite& site);
// x after a round trip through another format.
inline Expr round_trip(Format format, const Expr& x) { return Rounding{x->format}(Rounding{format}(x)); }

}  // namespace ulpgate
