#define Eigen Eigen_avx512
#define ULPGATE_VARIANT avx512
#include "conformance/interpreters/eigen/product-inl.h"
