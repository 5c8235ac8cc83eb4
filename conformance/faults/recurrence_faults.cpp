#include <cmath>

#include "conformance/faults/operator_faults.h"

namespace ulpgate {
namespace {

FaultRewrite at_argument(op::Wkv::Argument index, Expr (*replace)(const Expr&)) {
  return at_kind<op::Wkv>(
      [=](const FormulaSite&, const Expr& node) { return node.with_arg(index, replace(node->args[index])); });
}

Expr scale_like_query(const Expr& x) {
  return to_fp32(x * constant(1 / std::sqrt(static_cast<double>(x->shape.back()))));
}

}  // namespace

void add_recurrence_faults(std::vector<Fault>& faults) {
  const auto add = [&](std::string name, std::string description, FaultRewrite rewrite,
                       Arithmetic arithmetic = {}) {
    faults.push_back(
        {std::move(name), std::move(description), Verdict::wrong, std::move(rewrite), arithmetic, "wkv6"});
  };
  add("decay-as-logarithm", "the decay is passed to a kernel that expects its logarithm",
      at_argument(op::Wkv::decay, [](const Expr& decay) { return to_fp32(exp(decay)); }));
  add("receptance-scaled", "the receptance is scaled like an attention query",
      at_argument(op::Wkv::receptance, scale_like_query));
  add("bonus-missing", "the current token gets no bonus",
      at_argument(op::Wkv::bonus, [](const Expr& bonus) { return zeros(bonus->format, bonus->shape); }));
  add("state-in-bf16", "the recurrence keeps its state in bf16",
      where_any_node([](const Node& node) { return node.is<op::Wkv, op::WkvState>(); }),
      {.narrow_state = true});
  faults.push_back({"recurrence-narrowed",
                    "the recurrence's output is rounded to 16 bits",
                    Verdict::narrower,
                    at_kind<op::Wkv>([](const FormulaSite& site, const Expr& node) {
                      return round_trip(site.dtype, node);
                    }),
                    {},
                    "wkv6",
                    "an fp32 output avoids it"});
}

}  // namespace ulpgate
