#pragma once

#include "core/range.h"
#include "ulpgate/operators.h"

// What the implementations of Operators share. None of it rounds.
namespace ulpgate {

// The shape of an elementwise result.
struct Extent {
  Index rows = 1;
  Index cols = 1;
};
Extent broadcast_extent(std::span<const Matrix> inputs);

// The element of an input that an elementwise result reads at (row, col).
inline double get_broadcast(const Matrix& x, Index row, Index col) {
  return x.get(x.rows() == 1 ? 0 : row, col < x.cols() ? col : col % x.cols());
}

template <typename Number>
bool evaluate_comparison(Comparison comparison, const Number& a, const Number& b) {
  switch (comparison) {
    case Comparison::less: return a < b;
    case Comparison::less_equal: return a <= b;
    case Comparison::equal: return a == b;
    case Comparison::not_equal: return a != b;
  }
  std::unreachable();
}

// Operands of one shape, in int64 or bool. Fails on an overflow.
Matrix apply_to_integers(Scalar op, const Matrix& a, const Matrix& b);
// Integers as fp64, which any interpreter can cast. Fails on one that fp64 does not represent.
Matrix convert_integers_to_fp64(const Matrix& x);

// The maximum of each `group` columns, by a tree of Scalar::max.
Matrix reduce_max(const Operators& operators, Format format, const Matrix& x, Index group);

}  // namespace ulpgate
