#pragma once

#include <span>
#include <type_traits>

#include "core/range.h"
#include "ulpgate/matrix.h"

// Operations that move elements without reading them, so that they serve every interpreter.
namespace ulpgate {

// Passes the size of an element as a constant where it can, so that copying one is a single move.
template <typename Body>
void with_constant_size(Index byte_count, const Body& body) {
  if (byte_count == 2) return body(std::integral_constant<Index, 2>());
  if (byte_count == 4) return body(std::integral_constant<Index, 4>());
  if (byte_count == 8) return body(std::integral_constant<Index, 8>());
  body(byte_count);
}

Matrix concat_cols(std::span<const Matrix> parts);
Matrix stack_rows(std::span<const Matrix> parts);
Matrix transpose_matrix(const Matrix& x);
// Each run of `block` columns, `times` times over: (a, b) becomes (a, a, b, b).
Matrix repeat_blocks(const Matrix& x, Index block, Index times);
// In each block of 2·distance columns, swaps the two halves.
Matrix swap_column_pairs(const Matrix& x, Index distance);
// Each row holds one run of columns for each head, covering the keys `from`. Returns the runs for
// the keys `to`, with +0 for those that `from` lacks.
Matrix remap_key_range(const Matrix& x, Range from, Range to);

// The listed columns, or all if none are listed, of a matrix in the host's memory.
Matrix gather_columns(const Matrix& x, std::span<const Index> cols);

}  // namespace ulpgate
