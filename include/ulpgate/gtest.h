#pragma once

#include <gtest/gtest.h>

#include "ulpgate/ulpgate.h"

// Assertions for GoogleTest. A failure names the cause and shows one element in full:
//
//   EXPECT_TRUE(ulpgate::conforms("linear", output, {x, weight}));
namespace ulpgate {

inline ::testing::AssertionResult to_assertion(const Document& document) {
  return ::testing::AssertionResult(document.outcome == Outcome::pass) << "\n" << to_terminal(document);
}

inline ::testing::AssertionResult conforms(std::string name, const Matrix& output, std::vector<Matrix> inputs,
                                           const OperatorOptions& options = {},
                                           Verdict required = Verdict::wider) {
  return to_assertion(
      to_document(judge_call({std::move(name), std::move(inputs), options}, output), required));
}

inline ::testing::AssertionResult conforms(const Expr& formula, const Matrix& output,
                                           Verdict required = Verdict::wider) {
  return to_assertion(to_document(judge_formula(formula, output), required));
}

// Drives the kernel with hard inputs at the example's widths.
inline ::testing::AssertionResult kernel_conforms(const OperatorCall& example, const UserKernel& kernel,
                                                  const KernelSettings& settings = {}) {
  return to_assertion(to_document(check_kernel(example, kernel, settings)));
}

// The same at built-in widths.
inline ::testing::AssertionResult kernel_conforms(const std::string& name, const UserKernel& kernel,
                                                  Format format, const OperatorOptions& options = {},
                                                  Verdict required = Verdict::wider) {
  return to_assertion(to_document(check_kernel(name, kernel, format, options, required)));
}

}  // namespace ulpgate
