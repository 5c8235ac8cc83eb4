#pragma once

#include <memory>
#include <span>

#include "core/shape.h"
#include "ulpgate/matrix.h"

namespace ulpgate {

// An N-d tensor over memory that `owner` keeps alive. Copies share the elements, as a span does.
struct TensorView {
  Format dtype = Format::fp32;
  Shape shape;
  Shape strides;  // in elements; 0 repeats one
  const Device* device = nullptr;
  std::shared_ptr<const void> owner = nullptr;
  const std::byte* data = nullptr;
  Index element_bytes = get_storage(dtype).byte_count;

  // The elements of a matrix in row-major order. Copies them only if its rows are not contiguous.
  static TensorView from_matrix(const Matrix& matrix, Shape shape);
  // Any elements of a matrix; `offset` is the column of the first. The matrix must outlive the view.
  static TensorView from_strides(const Matrix& matrix, Shape shape, Shape strides, Index offset = 0);

  // Axis i of the result is axes[i] of this.
  [[nodiscard]] TensorView permute(std::span<const Index> axes) const;
  // By NumPy's rule. Fails if the shape does not broadcast to `target`.
  [[nodiscard]] TensorView broadcast_to(const Shape& target) const;
  // The elements in row-major order, as `row_count` rows. Copies them unless they are stored in that order.
  [[nodiscard]] Matrix to_matrix(Index row_count) const;
};

}  // namespace ulpgate
