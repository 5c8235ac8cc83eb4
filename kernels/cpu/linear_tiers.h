#pragma once

#include "kernels/cpu/engine.h"

// The first tiers of y = x · weightᵀ. Each decides every result, with the help of later ones.
namespace ulpgate::kernels {

// For every path and format.
void linear_fp64(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y);

// These two need all three matrices in one 16-bit format. The first is for a few tokens. The second needs
// Simd::digits, and leaves to linear_fp64 the rows that it would be slower on.
void linear_fp32(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y);
void linear_integer(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y);

}  // namespace ulpgate::kernels
