#include "core/tensor_view.h"

#include <cstring>

#include "core/device.h"
#include "core/error.h"
#include "core/layout.h"

namespace ulpgate {

TensorView TensorView::from_matrix(const Matrix& matrix, Shape shape) {
  if (count_elements(shape) != matrix.size())
    fail("shape {} does not have {} elements", describe(shape), matrix.size());
  const auto flat = std::make_shared<Matrix>(matrix.reshaped(1, matrix.size()));
  Shape strides = get_row_major_strides(shape);
  return {matrix.format(), std::move(shape),      std::move(strides), matrix.device(), flat,
          flat->at(0),     matrix.element_bytes()};
}

TensorView TensorView::from_strides(const Matrix& matrix, Shape shape, Shape strides, Index offset) {
  return {matrix.format(), std::move(shape),     std::move(strides),    matrix.device(),
          nullptr,         matrix.at(0, offset), matrix.element_bytes()};
}

TensorView TensorView::permute(std::span<const Index> axes) const {
  TensorView result = *this;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    result.shape.at(i) = shape.at(axes[i]);
    result.strides[i] = strides[axes[i]];
  }
  return result;
}

TensorView TensorView::broadcast_to(const Shape& target) const {
  if (broadcast_shapes(shape, target) != target)
    fail("shape {} does not broadcast to {}", describe(shape), describe(target));
  TensorView result = *this;
  result.shape = target;
  result.strides.insert(result.strides.begin(), target.size() - shape.size(), 0);
  for (std::size_t i = 1; i <= shape.size(); ++i) {
    if (shape[shape.size() - i] == 1) result.strides[target.size() - i] = 0;
  }
  return result;
}

Matrix TensorView::to_matrix(Index row_count) const {
  const Index element_count = count_elements(shape);
  const Index column_count = row_count == 0 ? 0 : element_count / row_count;
  Matrix view = Matrix::view(dtype, row_count, column_count, data, owner, element_bytes, device);

  // The last axes that are contiguous form a run, which is copied at once.
  Index axis_count = std::ssize(shape);
  Index run_length = 1;
  while (axis_count > 0 && (shape[axis_count - 1] == 1 || strides[axis_count - 1] == run_length))
    run_length *= shape[--axis_count];
  if (axis_count == 0 || element_count == 0) return view;

  Matrix result = view.like(row_count, column_count);
  if (device != nullptr) {
    device->copy(*this, result);
    return result;
  }
  // A line is the runs along the next axis.
  const Index line_length = shape[--axis_count];
  const Index step = strides[axis_count] * element_bytes;
  Shape index(axis_count);
  for (Index offset = 0, copied_count = 0; copied_count < element_count;
       copied_count += line_length * run_length) {
    with_constant_size(run_length * element_bytes,
                       [from = data + offset * element_bytes, to = result.at(0, copied_count), line_length,
                        step](auto size) {
                         for (Index i = 0; i < line_length; ++i)
                           std::memcpy(to + i * size, from + i * step, size);
                       });
    for (Index axis = axis_count - 1; axis >= 0; --axis) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) break;
      offset -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
  return result;
}

}  // namespace ulpgate
