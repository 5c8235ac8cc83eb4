// The section of a drift report on the head: the other head mode, and how the softcap is used.

#include <cmath>

#include "conformance/drift/section.h"
#include "models/limite/limite.h"

namespace ulpgate::limite {
namespace {

struct TieCounts {
  double tied_fraction = kNaN;  // of the logits of the first rows, those that equal another of their row
  Index tied_top_count = 0;     // rows whose maximum is a tie
};

void count_ties(const StageRows& logits, TieCounts& counts) {
  constexpr Index kSortedRowCount = 16;
  Index tied_count = 0;
  Index sorted_count = 0;
  for (Index r = 0; r < logits.value.rows(); ++r) {
    if (std::isnan(get_max_magnitude(logits.value.slice_rows({r, r + 1})))) continue;
    std::vector<double> row = logits.value.values(r);
    counts.tied_top_count += std::ranges::count(row, std::ranges::max(row)) > 1 ? 1 : 0;
    if (logits.rows.begin > 0 || r >= kSortedRowCount) continue;
    std::ranges::sort(row);
    for (std::size_t i = 0; i < row.size(); ++i)
      tied_count += (i > 0 && row[i] == row[i - 1]) || (i + 1 < row.size() && row[i] == row[i + 1]) ? 1 : 0;
    sorted_count += std::ssize(row);
  }
  if (sorted_count > 0)
    counts.tied_fraction = static_cast<double>(tied_count) / static_cast<double>(sorted_count);
}

class HeadSection final : public DriftSection {
 public:
  explicit HeadSection(const Case& test_case) {
    const Config config = read_config(test_case.checkpoint, test_case.options);
    constants_ = config.softcap;
    bin_width_ = std::exp2(std::round(std::log2(std::max(std::abs(constants_.c), 0x1p-20) / 8)));
    contract_label = config.is_oracle_exact ? kOracleExact : kFp32Accumulate;
    RunOptions options = test_case.options;
    const std::string other_mode = options.overrides[kHeadModeOption] =
        config.is_oracle_exact ? kFp32Accumulate : kOracleExact;
    variants = {{"other-head", "with " + other_mode, options, false}};
  }

  void observe(const DriftRun& run, const StageRows& rows, Forward& /*pass*/) override {
    if (is_logits(*rows.stage)) count_ties(rows, ties_[run.name]);
    if (run.name != kContractRun) return;
    if (rows.stage->role == "head.raw") add_raw_logits(rows.value);
    if (is_logits(*rows.stage)) add_logits(rows.value);
  }

  void finish(Drift& drift) override {
    Table ties{
        {"run", "logits that tie with another (first 16 positions)", "positions whose top token is a tie"}};
    for (DriftRun& run : drift.runs) {
      const auto [tied_fraction, tied_top_count] = ties_[run.name];
      run.family_fields["ties"] = {{"share_of_logits", tied_fraction}, {"tied_top_tokens", tied_top_count}};
      if (!std::isnan(tied_fraction))
        ties.rows.push_back({run.label, format_percent(tied_fraction), format_integer(tied_top_count)});
    }
    drift.family_fields["softcap"] = {{"logits", logit_count_},         {"at_top", at_top_count_},
                                      {"at_zero", at_zero_count_},      {"near_top", near_top_count_},
                                      {"near_zero", near_zero_count_},  {"raw_bin_width", bin_width_},
                                      {"raw_histogram", raw_histogram_}};
    const auto format_part = [&](Index count) {
      return format_percent(static_cast<double>(count) / static_cast<double>(logit_count_));
    };
    const Paragraph saturation{
        format_text("{} of the logits are within 1% of the cap and {} within 1% of zero; {} are exactly "
                    "{:g}, and {} exactly 0.",
                    format_part(near_top_count_), format_part(near_zero_count_),
                    format_integer(at_top_count_), constants_.a, format_integer(at_zero_count_))};
    drift.family_blocks = {{Heading{"The head and the softcap"}, Detail::verbose},
                           {saturation, Detail::verbose},
                           {ties, Detail::verbose},
                           {plot_softcap(), Detail::page}};
  }

 private:
  void add_raw_logits(const Matrix& raw) {
    constexpr Index kMaxBinIndex = 400;
    std::vector<Index> counts(2 * kMaxBinIndex + 1);
    for (Index r = 0; r < raw.rows(); ++r) {
      for (const double x : raw.values(r)) {
        if (!std::isnan(x))
          ++counts[static_cast<Index>(
              std::clamp<double>(x / bin_width_ + kMaxBinIndex, 0, 2 * kMaxBinIndex))];
      }
    }
    for (Index bin = 0; bin < std::ssize(counts); ++bin) {
      if (counts[bin] > 0) raw_histogram_[bin - kMaxBinIndex] += counts[bin];
    }
  }

  void add_logits(const Matrix& logits) {
    const double cap = static_cast<float>(constants_.a);
    for (Index r = 0; r < logits.rows(); ++r) {
      for (const double x : logits.values(r)) {
        logit_count_ += std::isnan(x) ? 0 : 1;
        at_top_count_ += x == cap ? 1 : 0;
        at_zero_count_ += x == 0 ? 1 : 0;
        near_top_count_ += x / cap >= 0.99 ? 1 : 0;
        near_zero_count_ += x / cap <= 0.01 ? 1 : 0;
      }
    }
  }

  [[nodiscard]] Plot plot_softcap() const {
    const auto [a, b, c] = constants_;
    Series curve{"softcap"};
    Series density{"raw logits (density, scaled to fit)"};
    double max_count = 1;
    double low = -b - 6 * std::abs(c);
    double high = -b + 6 * std::abs(c);
    for (const auto& [bin, count] : raw_histogram_)
      max_count = std::max(max_count, static_cast<double>(count));
    for (const auto& [bin, count] : raw_histogram_) {
      density.x.push_back((static_cast<double>(bin) + 0.5) * bin_width_);
      density.y.push_back(a / 2 * static_cast<double>(count) / max_count);
      low = std::min(low, density.x.back());
      high = std::max(high, density.x.back());
    }
    for (int i = 0; i <= 200; ++i) {
      curve.x.push_back(std::lerp(low, high, i / 200.0));
      curve.y.push_back(a / (1 + std::exp(-(curve.x.back() + b) / c)));
    }
    return {"The softcap, and where the raw logits fall on it", {"raw logit"}, {"logit"}, {curve, density}};
  }

  SigmoidSoftcap constants_{};
  double bin_width_ = 1;
  std::map<Index, Index> raw_histogram_;   // bin i starts at i · bin_width_
  std::map<std::string, TieCounts> ties_;  // by run
  Index logit_count_ = 0;
  Index at_top_count_ = 0;
  Index at_zero_count_ = 0;
  Index near_top_count_ = 0;  // within 1% of a
  Index near_zero_count_ = 0;
};

}  // namespace

std::unique_ptr<DriftSection> make_drift_section(const Case& test_case) {
  return std::make_unique<HeadSection>(test_case);
}

}  // namespace ulpgate::limite
