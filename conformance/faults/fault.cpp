#include "conformance/faults/fault.h"

#include "conformance/family.h"
#include "conformance/faults/operator_faults.h"

namespace ulpgate {

std::span<const Fault> list_operator_faults() {
  static const std::vector<Fault> all_faults = [] {
    std::vector<Fault> faults;
    for (const auto add : {add_rounding_faults, add_linear_faults, add_activation_faults, add_norm_faults,
                           add_attention_faults, add_rope_faults, add_softcap_faults, add_recurrence_faults})
      add(faults);
    return faults;
  }();
  return all_faults;
}

std::vector<const Fault*> list_faults(std::string_view model_type) {
  const Family* family = find_family(model_type);
  std::vector<const Fault*> faults;
  for (const std::span<const Fault> part :
       {list_operator_faults(), family == nullptr ? std::span<const Fault>() : family->list_faults()}) {
    for (const Fault& fault : part) faults.push_back(&fault);
  }
  return faults;
}

const Fault& get_fault(std::string_view model_type, std::string_view name) {
  for (const Fault* fault : list_faults(model_type)) {
    if (fault->name == name) return *fault;
  }
  fail("there is no fault {} for model_type {}", name, model_type);
}

Expr replace_nodes(const Expr& formula, const std::function<Expr(const Expr&)>& replace) {
  const Expr result = rewrite(formula, replace);
  return result == formula ? Expr() : result;
}

FaultRewrite at_nodes(NodeRewrite replace) {
  return [replace = std::move(replace)](const FormulaSite& site) {
    return replace_nodes(site.formula, [&](const Expr& node) { return replace(site, node); });
  };
}

FaultRewrite at_scalar(Scalar scalar, NodeRewrite replace) {
  return at_nodes([scalar, replace = std::move(replace)](const FormulaSite& site, const Expr& node) {
    return node->is(scalar) ? replace(site, node) : Expr();
  });
}

FaultRewrite at_scaled_scores(
    std::function<Expr(const FormulaSite&, const Expr& scores, const Expr& products, double scale)> replace) {
  return at_nodes([replace = std::move(replace)](const FormulaSite& site, const Expr& node) {
    const auto [left, right] = match_binary(node, Scalar::multiply);
    const Expr products = site.resolve(left);
    const std::optional<double> scale = match_constant(right);
    return scale && products->is<op::QueryKey>() ? replace(site, node, products, *scale) : Expr();
  });
}

FaultRewrite where_any_node(std::function<bool(const Node&)> predicate) {
  return [predicate = std::move(predicate)](const FormulaSite& site) {
    const auto matches = [&](const Node& node) { return !node.is_weight && predicate(node); };
    return find_node(site.formula, matches) ? site.formula : Expr();
  };
}

}  // namespace ulpgate
