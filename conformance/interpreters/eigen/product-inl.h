// Included once for each instruction set, with Eigen and ULPGATE_VARIANT defined to names of its own.

#include <Eigen/Core>

#include "conformance/interpreters/eigen/product.h"

namespace ulpgate::plain::ULPGATE_VARIANT {

template <typename Number>
void multiply(const Product<Number>& product) {
  using Dense = Eigen::Matrix<Number, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const Eigen::Map<const Dense> x(product.x, product.rows, product.depth);
  const Eigen::Map<const Dense> weight(product.weight, product.outputs, product.depth);
  Eigen::Map<Dense, Eigen::Unaligned, Eigen::OuterStride<>> y(product.y, product.rows, product.outputs,
                                                              {product.y_stride});
  y.noalias() = x * weight.transpose();
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);

}  // namespace ulpgate::plain::ULPGATE_VARIANT
