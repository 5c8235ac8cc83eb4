#pragma once

#include "conformance/judge/measurement.h"

// Faults with a parameter that is fitted to the error, so that one entry covers a kind. A fit is only a
// candidate: cause.h decides whether it is the cause.
namespace ulpgate::judge {

// The parameter whose ideal result is nearest to `actual`, by Gauss-Newton steps from `initial`. Empty if a
// step removes little of the error.
std::optional<double> fit_parameter(const StageContext& context, const Region& sample, const Matrix& actual,
                                    const Matrix& scale, const std::function<Fault(double)>& make_fault,
                                    double initial);
// The value to 1, 2, 3 and 4 significant digits, and in full.
std::vector<double> list_roundings(double value);

// Each scalar constant of the formula, the result's scale and a norm's epsilon, in that order.
void add_constant_fits(const BlockMeasurement& block, std::vector<Fault>& fits);
// Each fp32 step of the formula rounded to 16 bits.
void add_narrowed_steps(const StageContext& context, std::vector<Fault>& fits);
// A linear map whose output channels are the right ones in another order.
void add_channel_order(const BlockMeasurement& block, std::vector<Fault>& fits);
// A recurrence that forgets its state after each chunk.
void add_state_reset(const BlockMeasurement& block, const BoundViolations& violations,
                     std::vector<Fault>& fits);
// NaN just where exp(-Σ log decay) overflows within chunks of some length. This one is verified already.
std::optional<Fault> find_decay_overflow(const BlockMeasurement& block);

// Both for a linear map: partial sums in 16 bits, of any length; and any number of last terms left out.
std::vector<Fault> fit_partial_sums(const BlockMeasurement& block);
std::optional<Fault> fit_dropped_terms(const BlockMeasurement& block);

}  // namespace ulpgate::judge
