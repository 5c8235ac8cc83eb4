#include "conformance/faults/operator_faults.h"
#include "core/formulas.h"

namespace ulpgate {
namespace {

Expr narrow_angles(const FormulaSite& site, const Expr& node) {
  return match_rope_angles(node) ? round_trip(site.dtype, node) : Expr();
}

Expr count_positions_from_one(const FormulaSite& /*site*/, const Expr& node) {
  const Expr original = match_rope_angles(node);
  if (!original) return {};
  return replace_nodes(node, [&](const Expr& part) {
    return part == original ? positions(original->get<op::Positions>().first + 1) : Expr();
  });
}

Expr pair_halves(const FormulaSite& /*site*/, const Expr& node) {
  const std::optional<RopeMatch> match = match_rope(node);
  const Index half = node->shape.empty() ? 0 : node->shape.back() / 2;
  if (!match || match->distance == half) return {};
  return rope(match->x, match->cosine, match->signed_sine, half);
}

// Channels 2i and 2i + 1 get the frequency and the signs of channels i and i + D/2.
Expr pair_neighbors(const FormulaSite& /*site*/, const Expr& node) {
  const std::optional<RopeMatch> match = match_rope(node);
  if (!match || match->distance == 1) return {};
  const auto interleave = [&](const Expr& table) {
    return transpose(reshape(table, {kTokenAxis, 2, match->distance}));
  };
  return rope(match->x, interleave(match->cosine), interleave(match->signed_sine), 1);
}

}  // namespace

void add_rope_faults(std::vector<Fault>& faults) {
  using enum Verdict;
  faults.append_range(std::vector<Fault>{
      {"rope-phase-in-16-bits", "RoPE's angle is rounded to 16 bits", wrong, at_nodes(narrow_angles)},
      {"rope-position-off-by-one", "positions count from 1", wrong, at_nodes(count_positions_from_one)},
      {"rope-halves-paired",
       "RoPE pairs the halves of a head, not adjacent channels",
       wrong,
       at_nodes(pair_halves),
       {},
       "rope"},
      {"rope-neighbors-paired", "RoPE pairs adjacent channels, not the halves of a head", wrong,
       at_nodes(pair_neighbors)},
  });
}

}  // namespace ulpgate
