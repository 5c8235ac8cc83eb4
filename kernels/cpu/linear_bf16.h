#pragma once

#include "kernels/cpu/engine.h"

namespace ulpgate::kernels {

// Whether the CPU has AVX-512's bf16 dot product.
bool has_bf16_dot();

// y = x · weightᵀ with all three in bf16, reading the weights where they lie.
void linear_bf16(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y);

// The same for single tokens, from a packed copy of the weights. Null if they do not pack.
PackedGemv prepare_weight_bf16(const std::shared_ptr<Engine>& engine, const Matrix& weight);

}  // namespace ulpgate::kernels
