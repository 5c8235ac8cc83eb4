#define ULPGATE_VARIANT portable
#include "conformance/interpreters/eigen/product-inl.h"
#include "ulpgate/backends.h"

namespace ulpgate::plain {

namespace avx512 {
template <typename Number>
void multiply(const Product<Number>& product);
}
namespace avx2 {
template <typename Number>
void multiply(const Product<Number>& product);
}

template <typename Number>
void multiply(const Product<Number>& product) {
#if defined(__x86_64__)
  static const Path path = list_available_paths().front();
  if (path <= Path::avx512) return avx512::multiply<Number>(product);
  if (path == Path::avx2) return avx2::multiply<Number>(product);
#endif
  portable::multiply<Number>(product);
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);

}  // namespace ulpgate::plain
