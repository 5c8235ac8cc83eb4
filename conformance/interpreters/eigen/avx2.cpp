#define Eigen Eigen_avx2
#define ULPGATE_VARIANT avx2
#include "conformance/interpreters/eigen/product-inl.h"
