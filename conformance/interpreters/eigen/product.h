#pragma once

#include "core/range.h"

namespace ulpgate::plain {

// y = x · weightᵀ, all row-major; x and weight are contiguous.
template <typename Number>
struct Product {
  const Number* x;
  const Number* weight;
  Number* y;
  Index rows;
  Index outputs;
  Index depth;
  Index y_stride;
};

// By Eigen, with the widest vectors that this CPU has, on the calling thread. For float and double.
template <typename Number>
void multiply(const Product<Number>& product);

}  // namespace ulpgate::plain
