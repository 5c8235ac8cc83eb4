#pragma once

#include "conformance/judge/measurement.h"

// A cause is a claim: it is named only if its replay accounts for the error and leaves only rounding.
namespace ulpgate::judge {

// True if its replay removes half of the sample's squared error.
bool reduces_error(const BlockMeasurement& block, const Fault& variant);
// The fault or variant, catalogued or fitted, that has nearly all of the sample's bits.
std::optional<Fault> find_reproducing_cause(const BlockMeasurement& block);
// For values that are known to be wrong: the fault that removes nearly all of their error.
std::optional<Fault> find_explaining_cause(const BlockMeasurement& block, const BoundViolations& violations);

// Such as "from token 16 on". Empty if the indices are scattered, or are all that there are.
std::string describe_indices(const std::vector<Index>& indices, Range all, const std::string& axis_name);

// "cause unknown: " and what can be seen of these wrong elements of some rows: their values, where they lie,
// and by what factor they are off.
std::string describe_symptom(const StageContext& context, Range rows, const Matrix& contract,
                             const Matrix& actual, std::span<const Element> elements,
                             std::string_view bound_name);

}  // namespace ulpgate::judge
