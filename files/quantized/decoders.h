#pragma once

#include "files/json.h"
#include "files/quantized/quantization.h"

// A decoder for each way of storing a quantized matrix in several tensors. Each removes the tensors that it
// uses, and fails if one is missing or does not fit the others.
namespace ulpgate {

// Removes a tensor that must be there, with this dtype and element count if they are given.
Tensor take_tensor(Tensors& tensors, const std::string& name, std::string_view dtype = "",
                   std::optional<Index> size = {});

Tensor decode_bitsandbytes_int8(Tensors& tensors, const std::string& module);
Tensor decode_bitsandbytes_4_bits(Tensors& tensors, const std::string& name, const std::string& state_name);

// qweight, qzeros and scales.
Tensor decode_gptq_or_awq(Tensors& tensors, const std::string& module, const Json& settings);
// weight, scales and biases.
Tensor decode_mlx(Tensors& tensors, const std::string& module, const Json& settings);
// Codes in fp8, int8, fp4 or packed integers, with a scale for the tensor, each row or each block.
Tensor decode_scaled(Tensors& tensors, const std::string& name, const std::string& scale_name,
                     const Json& settings);

}  // namespace ulpgate
