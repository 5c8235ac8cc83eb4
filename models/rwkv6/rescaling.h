#pragma once

#include <string>
#include <vector>

#include "conformance/cases.h"
#include "conformance/comparison.h"
#include "conformance/range_tracker.h"
#include "models/rwkv6/rwkv6.h"

// What RWKV-6's rescale_every changes, and what it protects.
namespace ulpgate::rwkv6 {

// k such that the stage holds 2^-k of what it does with rescaling off. Only four roles are ever scaled.
Index get_scale_exponent(const Stage& stage, Index rescale_every);
bool is_scaled_role(std::string_view role);

// The model with the epsilon of each norm of the residual stream multiplied by 4^(sign·k).
Model with_scaled_epsilons(Model model, Index rescale_every, int sign);

// The logits with rescaling on against off, and each cause of that difference alone.
struct RescaleEffects {
  Distance together;
  Distance epsilon;      // the norms act as if theirs were 4^k times larger
  Distance weights;      // divided weights lose bits as subnormals
  Distance activations;  // and so do the scaled stages
};
RescaleEffects measure_rescale_effects(const Case& test_case, const Operators& operators,
                                       const Progress& progress = ignore_progress);

// The headroom that a run would have with other settings, predicted from one that does not overflow.
class RescaleForecast {
 public:
  RescaleForecast(const Case& test_case, const Operators& operators,
                  const Progress& progress = ignore_progress);

  // In bits; negative if something overflows.
  [[nodiscard]] double predict_headroom(Index rescale_every) const;
  // Which settings are safe, or which stage overflows whatever the setting, as part of a sentence.
  [[nodiscard]] std::string get_advice() const;

 private:
  [[nodiscard]] double get_stage_headroom(const StageRange& stage, Index rescale_every) const;

  Ranges unscaled_;
  Index layer_count_;
  double limit_;
};

}  // namespace ulpgate::rwkv6
