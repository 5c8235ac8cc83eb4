#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "core/random.h"
#include "ulpgate/matrix.h"

// Seeded inputs that are built to find the faults that dense random ones hide.
namespace ulpgate {

enum class Pattern : std::uint8_t {
  normal,
  positive,      // so that errors of one sign add up
  outliers,      // a few channels a thousand times the rest
  cancellation,  // results far smaller than their terms, or exactly zero
  ties,          // results exactly on, and barely off, the middle between two numbers
  sparse,        // single terms and bare ties, which any order of summation gets exactly
  absorbed,      // terms that an accumulator drops whole, sized to exhaust an error bound
  extremes,      // the format's largest and smallest numbers, subnormals and zeros of both signs
  non_finite,
};

inline constexpr std::array kPatterns = {Pattern::normal,       Pattern::positive, Pattern::outliers,
                                         Pattern::cancellation, Pattern::ties,     Pattern::sparse,
                                         Pattern::absorbed,     Pattern::extremes, Pattern::non_finite};

std::string_view get_name(Pattern pattern);

// Numbers of the pattern, misaligned.
Matrix generate_matrix(Pattern pattern, Format format, Index rows, Index cols, Random& random);

// Every bit pattern of a 16-bit format, in order, as 256 rows.
Matrix enumerate_values(Format format);

// Elements from `value`, in rows that start at odd addresses, an odd stride apart.
template <typename Value>
Matrix make_misaligned(Format format, Index rows, Index cols, const Value& value) {
  Matrix elements = Matrix::zeros(format, rows, (cols + 1) | 1).slice_cols({1, cols + 1});
  for (Index r = 0; r < rows; ++r) {
    for (Index c = 0; c < cols; ++c) elements.set(r, c, value(r, c));
  }
  return elements;
}

template <typename Item>
Item choose_from(std::initializer_list<Item> items, Random& random) {
  return items.begin()[random.below(std::ssize(items))];
}

}  // namespace ulpgate
