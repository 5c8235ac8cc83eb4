#pragma once

#include "conformance/kernel_check/saved_case.h"
#include "ulpgate/judge.h"

// check_kernel, for any language: a kernel is anything that can be run on a call in some memory layout.
namespace ulpgate {

struct KernelUnderTest {
  // Must not let the kernel change the call's matrices. Throws Error if the kernel rejects the inputs.
  std::function<Matrix(const OperatorCall&, MemoryLayout)> run;
  std::vector<MemoryLayout> strided_layouts;  // those that it can pass, besides the contiguous one
  std::vector<std::size_t> input_counts;      // that the kernel takes, from the usual one
  Shape first_shape = {};                     // of the example's first tensor, if the kernel takes tensors
};

// `examples` is the user's one, or those of make_builtin_examples.
KernelReport run_kernel_check(const std::vector<OperatorCall>& examples, bool are_builtin,
                              const KernelUnderTest& kernel, const KernelSettings& settings);

}  // namespace ulpgate
