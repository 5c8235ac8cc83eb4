// Faults in how a kernel reads its arguments and options.

#include "conformance/faults/operator_faults.h"
#include "core/formulas.h"

namespace ulpgate {
namespace {

Expr transpose_weight(const FormulaSite& /*site*/, const Expr& node) {
  const Expr& weight = node->args[1];
  return weight->rank() == 2 && weight->shape[0] == weight->shape[1] ? node.with_arg(1, transpose(weight))
                                                                     : Expr();
}

// `replace` gets a causal band, and the number of keys if the call states it.
FaultRewrite at_causal_mask(std::optional<KeyBand> (*replace)(KeyBand, Index key_count)) {
  return [replace](const FormulaSite& site) {
    const Expr products = find_node(site.formula, &Node::is<op::QueryKey>);
    if (!products || products->band.key_count > 0 || !products->args[1]->is<op::Literal>()) return Expr();
    const std::optional<KeyBand> band =
        replace(products->band, products->args[1]->get<op::Literal>().values.rows());
    return at_kind<op::BandMask>(
        [&](const FormulaSite&, const Expr&) { return band ? causal_mask(*band) : Expr(); })(site);
  };
}

Expr drop_score_mask(const FormulaSite& /*site*/, const Expr& node) {
  const bool is_mask = node->has_key_axis() && node->band.key_count > 0;
  return is_mask ? node->args[0] : Expr();
}

FaultRewrite at_initial_state(Expr (*replace)(const Expr& state, const Shape& head_shape)) {
  return at_kind<op::Wkv>([replace](const FormulaSite&, const Expr& node) {
    if (node->args.size() <= op::Wkv::state) return Expr();
    const Expr& state = node->args[op::Wkv::state];
    const Shape shape = {node->shape[1], node->shape[2], node->shape[2]};
    return node.with_arg(op::Wkv::state, reshape(replace(state, shape), state->shape));
  });
}

FaultRewrite at_norm_parameter(std::size_t index, Expr (*replace)(const Expr&)) {
  return at_kind<op::Norm>([=](const FormulaSite&, const Expr& node) {
    return node->args.size() > index ? node.with_arg(index, replace(node->args[index])) : Expr();
  });
}

Expr skip_centering(const FormulaSite& /*site*/, const Expr& node) {
  const auto [epsilon, is_centered] = node->get<op::Norm>();
  if (!is_centered || node->args.size() < 3) return {};
  return Rounding{node->format}(f(rms_norm(node->args[0], epsilon, node->args[1])) + node->args[2]);
}

Expr approximate_gelu_by_sigmoid(const FormulaSite& /*site*/, const Expr& node) {
  if (!node->is(Scalar::gelu) && !node->is(Scalar::gelu_tanh)) return {};
  return Rounding{node->format}(node->args[0] * f(sigmoid(f(node->args[0] * constant(1.702)))));
}

Expr reverse_rotation(const FormulaSite& /*site*/, const Expr& node) {
  const std::optional<RopeMatch> match = match_rope(node);
  return match ? rope(match->x, match->cosine, -match->signed_sine, match->distance) : Expr();
}

// These complete the catalogue's two: a kernel may read the tables in either layout.
Expr pair_halves_with_their_angles(const FormulaSite& /*site*/, const Expr& node) {
  const std::optional<RopeMatch> match = match_rope(node);
  if (!match || match->distance != 1) return {};
  const Index half = node->shape.back() / 2;
  const auto deinterleave = [&](const Expr& table) {
    return transpose(reshape(table, {kTokenAxis, half, 2}));
  };
  return rope(match->x, deinterleave(match->cosine), deinterleave(match->signed_sine), half);
}

Expr pair_neighbors_with_same_tables(const FormulaSite& /*site*/, const Expr& node) {
  const std::optional<RopeMatch> match = match_rope(node);
  return match && match->distance > 1 ? rope(match->x, match->cosine, match->signed_sine, 1) : Expr();
}

}  // namespace

std::span<const Fault> list_call_faults() {
  using enum Verdict;
  using Band = std::optional<KeyBand>;
  static const std::vector<Fault> faults = {
      {"weight-transposed", "the result is right if the weight is read as [K, N]", wrong,
       at_kind<op::MatMul>(transpose_weight)},
      {"causal-mask-top-left", "the queries are taken as the first positions, not the last", wrong,
       at_causal_mask(
           [](KeyBand band, Index) { return band.first_position == 0 ? Band() : KeyBand{band.window}; })},
      {"causal-mask-missing", "the result is right with causal=False", wrong,
       at_causal_mask([](KeyBand, Index key_count) -> Band { return KeyBand{.key_count = key_count}; })},
      {"own-key-masked", "the causal mask hides each query's own key", wrong,
       at_causal_mask([](KeyBand band, Index) {
         return band.first_position == 0 ? Band() : KeyBand{band.window, band.first_position - 1};
       })},
      {"mask-ignored", "every query attends to every key", wrong, at_scalar(Scalar::add, drop_score_mask)},
      {"initial-state-ignored", "the recurrence starts from zero, not from the given state", wrong,
       at_initial_state([](const Expr& state, const Shape& shape) { return zeros(state->format, shape); })},
      {"initial-state-transposed", "the result is right if the state is read as [heads, value, key]", wrong,
       at_initial_state(
           [](const Expr& state, const Shape& shape) { return transpose(reshape(state, shape)); })},
      {"gain-missing", "the norm's gain is not applied", wrong,
       at_norm_parameter(1, [](const Expr&) { return constant(1); })},
      {"gain-plus-one", "the norm's gain is 1 + weight", wrong,
       at_norm_parameter(1, [](const Expr& gain) { return f(gain + constant(1)); })},
      {"norm-bias-missing", "the norm's bias is not added", wrong,
       at_norm_parameter(2, [](const Expr&) { return constant(0); })},
      {"mean-not-subtracted", "the norm does not subtract the mean", wrong,
       at_kind<op::Norm>(skip_centering)},
      {"rope-halves-paired", "RoPE pairs the halves of a head, not adjacent channels", wrong,
       at_nodes(pair_halves_with_their_angles)},
      {"rope-neighbors-paired", "RoPE pairs adjacent channels, not the halves of a head", wrong,
       at_nodes(pair_neighbors_with_same_tables)},
      {"gelu-by-sigmoid", "gelu is x·sigmoid(1.702·x)", wrong, at_nodes(approximate_gelu_by_sigmoid)},
      {"rope-direction-reversed", "RoPE rotates by the negated angle", wrong, at_nodes(reverse_rotation)},
  };
  return faults;
}

}  // namespace ulpgate
