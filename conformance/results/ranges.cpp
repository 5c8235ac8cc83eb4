#include "conformance/results/ranges.h"

#include <cmath>

#include "core/text.h"

namespace ulpgate {

double StageRange::headroom_bits() const {
  return infinities + nans > 0 ? 0 : std::log2(get_max_finite(format) / largest);
}

std::optional<Overflow> Ranges::first_overflow() const {
  for (const StageRange& stage : stages) {
    if (stage.first_overflow) return stage.first_overflow;
  }
  return std::nullopt;
}

const StageRange& Ranges::tightest() const {
  return *std::min_element(stages.begin(), stages.end(), [](const auto& a, const auto& b) {
    return a.headroom_bits() < b.headroom_bits();
  });
}

std::string describe(const Ranges& ranges) {
  if (const std::optional<Overflow> first = ranges.first_overflow()) {
    return format_text("the first overflow is {} in {}, at token {}, channel {}", first->value, first->stage,
                       first->token, first->channel);
  }
  return format_text("nothing overflows; {} has the least headroom, {:.1f} bits", ranges.tightest().name,
                     ranges.tightest().headroom_bits());
}

}  // namespace ulpgate
