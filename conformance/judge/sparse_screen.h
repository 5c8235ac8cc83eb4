#pragma once

#include "conformance/judge/measurement.h"

namespace ulpgate::judge {

// A correct 16-bit linear map differs from the contract in few elements, scattered over all rows and columns.
// This takes one dot product for each, in place of an interval for every element.
//
// Returns the width of an interval for each of `elements` that holds its actual value and lies within its
// worst-case interval. Nothing if there is an element for which it finds none.
std::optional<std::vector<double>> screen_linear_map(const BlockMeasurement& block, const Expr& formula,
                                                     std::span<const Element> elements);

}  // namespace ulpgate::judge
