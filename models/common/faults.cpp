#include "models/common/faults.h"

namespace ulpgate {

FaultRewrite at_roles(std::vector<std::string> roles, FaultRewrite rewrite) {
  return [roles = std::move(roles), rewrite = std::move(rewrite)](const FormulaSite& site) {
    return site.stage != nullptr && std::ranges::contains(roles, site.stage->role) ? rewrite(site) : Expr();
  };
}

const Stage* find_sibling(const FormulaSite& site, std::string_view role) {
  return site.model->find_stage(
      [&](const Stage& other) { return other.layer == site.stage->layer && other.role == role; });
}

Fault make_swapped_gate_fault() {
  const auto swap_inputs = [](const FormulaSite& site, const Expr& leaf) {
    const Stage* other =
        find_sibling(site, site.model->get_stage(*leaf).role == "mlp.up" ? "mlp.gate" : "mlp.up");
    return other == nullptr ? Expr() : other->make_reference();
  };
  return {"gate-and-up-swapped", "the MLP's gate and up projections are swapped", Verdict::wrong,
          at_roles({"mlp.act"}, at_kind<op::StageInput>(swap_inputs))};
}

}  // namespace ulpgate
