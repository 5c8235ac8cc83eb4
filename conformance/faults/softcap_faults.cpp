#include "conformance/faults/operator_faults.h"
#include "core/formulas.h"

namespace ulpgate {
namespace {

// `replace` gets the match of a tanh softcap.
FaultRewrite at_tanh_softcap(Expr (*replace)(const TanhSoftcapMatch&)) {
  return at_nodes([replace](const FormulaSite&, const Expr& node) {
    const std::optional<TanhSoftcapMatch> match = match_tanh_softcap(node);
    return match ? replace(*match) : Expr();
  });
}

}  // namespace

void add_softcap_faults(std::vector<Fault>& faults) {
  using enum Verdict;
  using Match = const SoftcapMatch&;
  // `replace` gets the rounding to the run's format.
  const auto add = [&](std::string name, std::string description, Verdict verdict,
                       Expr (*replace)(Match, Rounding)) {
    const auto replace_match = [replace](const FormulaSite& site, const Expr& node) {
      const std::optional<SoftcapMatch> match = match_softcap(node);
      return match ? replace(*match, {site.dtype}) : Expr();
    };
    faults.push_back(
        {std::move(name), std::move(description), verdict, at_nodes(replace_match), {}, "softcap"});
  };

  add("softcap-missing", "the softcap is not applied", wrong, [](Match cap, Rounding) { return f(cap.x); });
  add("softcap-doubled", "the softcap is applied twice", wrong,
      [](Match cap, Rounding) { return f(cap.a * f(sigmoid(f(f(f(cap.a * cap.gate) + cap.b) / cap.c)))); });
  add("softcap-in-16-bits", "every step of the softcap is rounded to 16 bits", wrong,
      [](Match cap, Rounding b) { return f(b(cap.a * b(sigmoid(b(b(cap.x + cap.b) / cap.c))))); });
  add("softcap-sigmoid-narrowed", "the softcap's sigmoid is cast to the head's dtype", wrong,
      [](Match cap, Rounding b) { return f(cap.a * b(cap.gate)); });
  add("softcap-by-tanh", "the softcap is a·tanh(x / a), as in other models", wrong,
      [](Match cap, Rounding) { return f(cap.a * f(tanh(f(cap.x / cap.a)))); });
  add("softcap-by-reciprocal", "the softcap multiplies by 1/c, as CUDA does", conforming,
      [](Match cap, Rounding) {
        return f(cap.a * f(sigmoid(f(cap.shifted * constant(1 / match_constant(cap.c).value())))));
      });

  faults.push_back({"tanh-softcap-missing", "the softcap is not applied", wrong,
                    at_tanh_softcap([](const TanhSoftcapMatch& match) { return match.x; })});
  faults.push_back({"tanh-softcap-unscaled", "the softcap is cap·tanh(x), without the division by cap", wrong,
                    at_tanh_softcap([](const TanhSoftcapMatch& match) {
                      const Rounding b{match.x->format};
                      return b(b(tanh(match.x)) * constant(match.cap));
                    })});
}

}  // namespace ulpgate
