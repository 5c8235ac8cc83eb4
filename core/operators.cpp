#include "core/operators.h"

#include <cstring>

#include "core/error.h"
#include "core/model.h"

namespace ulpgate {
namespace {

Index get_integer(const Matrix& x, Index row, Index col) {
  return x.format() == Format::boolean ? *x.at<std::uint8_t>(row, col) : *x.at<Index>(row, col);
}

template <typename Element, typename Value>
Matrix map_elements(Format format, const Matrix& like, const Value& value) {
  Matrix result(format, like.rows(), like.cols());
  for (Index r = 0; r < like.rows(); ++r) {
    for (Index c = 0; c < like.cols(); ++c) *result.at<Element>(r, c) = value(r, c);
  }
  return result;
}

Index apply_to_integer(Scalar op, Index a, Index b) {
  Index result = op == Scalar::max ? std::max(a, b) : a;
  const bool overflows =
      (op == Scalar::add && __builtin_add_overflow(a, b, &result)) ||
      (op == Scalar::subtract && __builtin_sub_overflow(a, b, &result)) ||
      (op == Scalar::negate && __builtin_sub_overflow(0, a, &result)) ||
      ((op == Scalar::multiply || op == Scalar::square) && __builtin_mul_overflow(a, b, &result));
  if (overflows) fail("{} of {} and {} overflows int64", get_name(op), a, b);
  return result;
}

}  // namespace

Matrix Operators::apply(Scalar op, Format format, const Matrix& x) const {
  return elementwise(std::array{Step{op, format, 0, 0}}, {&x, 1});
}

Matrix Operators::apply(Scalar op, Format format, const Matrix& a, const Matrix& b) const {
  return elementwise(std::array{Step{op, format, 0, 1}}, std::array{a, b});
}

Matrix Operators::compare(Comparison comparison, const Matrix& a, const Matrix& b) const {
  return map_elements<std::uint8_t>(Format::boolean, a, [&](Index r, Index c) {
    return is_floating_point(a.format())
               ? evaluate_comparison(comparison, a.get(r, c), b.get(r, c))
               : evaluate_comparison(comparison, get_integer(a, r, c), get_integer(b, r, c));
  });
}

Matrix Operators::select(const Matrix& condition, const Matrix& if_true, const Matrix& if_false) const {
  Matrix result = if_false.clone();
  for (Index r = 0; r < result.rows(); ++r) {
    for (Index c = 0; c < result.cols(); ++c) {
      if (get_integer(condition, r, c) != 0)
        std::memcpy(result.at(r, c), if_true.at(r, c), result.element_bytes());
    }
  }
  return result;
}

Expr Backend::compile(const FormulaSite& site) const { return site.formula; }

Extent broadcast_extent(std::span<const Matrix> inputs) {
  Extent extent;
  for (const Matrix& input : inputs) {
    if (input.rows() != 1) extent.rows = input.rows();
    if (extent.cols == 1 || input.cols() > extent.cols) extent.cols = input.cols();
  }
  return extent;
}

Matrix apply_to_integers(Scalar op, const Matrix& a, const Matrix& b) {
  if (a.format() == Format::opaque || b.format() == Format::opaque)
    fail("{}: this interpreter cannot convert its comparisons to int64", get_name(op));
  return map_elements<Index>(Format::int64, a, [&](Index r, Index c) {
    return apply_to_integer(op, get_integer(a, r, c), get_integer(b, r, c));
  });
}

Matrix convert_integers_to_fp64(const Matrix& x) {
  return map_elements<double>(Format::fp64, x, [&](Index r, Index c) {
    constexpr Index kMaxExact = Index{1} << 53;
    const Index value = get_integer(x, r, c);
    if (value > kMaxExact || value < -kMaxExact) fail("cast: the integer {} is beyond 2^53", value);
    return static_cast<double>(value);
  });
}

Matrix reduce_max(const Operators& operators, Format format, const Matrix& x, Index group) {
  Matrix maxima = x.reshaped(x.size() / group, group);
  // The halves overlap if the count is odd, which a maximum tolerates.
  for (Index count = group; count > 1; count = maxima.cols()) {
    const Index half = ceil_div(count, 2);
    maxima = operators.apply(Scalar::max, format, maxima.slice_cols({0, half}),
                             maxima.slice_cols({count - half, count}));
  }
  return maxima.reshaped(x.rows(), x.cols() / group);
}

}  // namespace ulpgate
