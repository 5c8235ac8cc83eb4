#pragma once

#include "kernels/cuda/device/copy.h"
#include "kernels/cuda/device/digits.h"
#include "kernels/cuda/device/elementwise.h"
#include "kernels/cuda/device/norm.h"
#include "kernels/cuda/device/products.h"
#include "kernels/cuda/device/softmax.h"

// Calls X with each kernel.
// clang-format off
#define ULPGATE_CUDA_KERNELS(X) \
  X(ComputeRowLosses)           \
  X(ComputeSoftmax)             \
  X(ContextDots)                \
  X(CopyListed)                 \
  X(CopyStrided)                \
  X(EncodeDigits)               \
  X(LinearDots)                 \
  X(ListedDots)                 \
  X(MeasureLengths)             \
  X(NormalizeGroups)            \
  X(QueryKeyDots)               \
  X(RoundLevels)                \
  X(RunRecurrence)              \
  X(RunSteps)
// clang-format on

// The function that the host launches. Four blocks on a multiprocessor leave each thread 64 registers.
#define ULPGATE_DEFINE_ENTRY(Kernel)                                                            \
  extern "C" __global__ void __launch_bounds__(ulpgate::cuda::kMaxBlockSize, 4)                 \
      Kernel(const __grid_constant__ ulpgate::cuda::Kernel kernel, ulpgate::Index item_count) { \
    ulpgate::cuda::run_items(kernel, item_count);                                               \
  }
