#include "conformance/results/export_comparison.h"

#include <cmath>

namespace ulpgate {

namespace {
constexpr double kBinsPerOctave = 35;
}

void KlDistribution::add(double kl) {
  ++counts_[static_cast<int>(std::lround(kBinsPerOctave * std::log2(std::clamp(kl, 0x1p-60, 0x1p60))))];
  ++total_;
}

double KlDistribution::get_quantile(double fraction) const {
  for (Index count = 0; const auto& [bin, bin_count] : counts_) {
    count += bin_count;
    if (static_cast<double>(count) >= fraction * static_cast<double>(total_))
      return std::exp2(bin / kBinsPerOctave);
  }
  return kNaN;
}

const ExportRun* ExportComparison::find_smallest() const {
  const ExportRun* smallest = nullptr;
  for (const ExportRun& run : runs) {
    if (run.byte_count > 0 && is_within_limit(run) &&
        (smallest == nullptr || run.byte_count < smallest->byte_count))
      smallest = &run;
  }
  return smallest;
}

std::optional<Outcome> ExportComparison::get_outcome() const {
  if (!max_kl) return std::nullopt;
  return std::ranges::all_of(runs, [&](const ExportRun& run) { return is_within_limit(run); })
             ? Outcome::pass
             : Outcome::fail;
}

}  // namespace ulpgate
