#pragma once

#include <expected>
#include <string>

#include "ulpgate/base.h"

namespace ulpgate {

// Symbolic extents, which an expression's shape may have because they are known only at evaluation.
inline constexpr Index kTokenAxis = -(Index{1} << 40);  // first axis: an index for each token
inline constexpr Index kSummaryAxis = kTokenAxis - 1;   // first axis: one index, for all the tokens so far
inline constexpr Index kKeyAxis =
    kTokenAxis - 2;  // last axis: an index for each key that the queries attend to

constexpr bool is_symbolic(Index extent) { return extent <= kTokenAxis && extent >= kKeyAxis; }

// The product of the extents that are not symbolic.
Index count_elements(const Shape& shape);
// Such as "[T, 2, 64]".
std::string describe(const Shape& shape);
// The strides of a contiguous row-major tensor, in elements.
Shape get_row_major_strides(const Shape& shape);
// The index of the element at `offset` in row-major order.
Shape unravel_index(Index offset, const Shape& shape);

// NumPy's rule: axes align from the last, and an extent of 1 stretches. The error names both shapes.
std::expected<Shape, std::string> broadcast_shapes(const Shape& a, const Shape& b);

}  // namespace ulpgate
