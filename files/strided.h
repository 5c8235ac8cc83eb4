#pragma once

#include "core/tensor.h"

namespace ulpgate {

// A row-major tensor over the bytes of another: element (i, j, ...) is at offset + i·strides[0] + ...,
// counted in elements. Fails if that leaves the storage, or if the shape is absurd.
Tensor make_strided_view(const Tensor& storage, std::string name, std::string dtype, Shape shape,
                         const Shape& strides, Index offset);

// Fails on a negative extent, more than 16 axes or more than 2^50 elements.
void check_shape(const Shape& shape, std::string_view origin);

// The bytes of `storage` from `first` on, under another name, dtype and shape.
Tensor view_tensor_at(const Tensor& storage, Index first, std::string name, std::string dtype, Shape shape);

inline std::string_view view_text(const Bytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.span.data()), bytes.span.size()};
}

}  // namespace ulpgate
