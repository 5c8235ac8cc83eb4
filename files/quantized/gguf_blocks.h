#pragma once

#include "files/quantized/quantization.h"

namespace ulpgate {

// A ggml tensor type. Those with blocks of one element are plain dtypes.
struct GgufType {
  std::uint32_t code;
  std::string_view name;
  Index block_size;
  Index block_bytes;
  void (*decode_block)(const std::uint8_t* block, float* values) = nullptr;
  Range scale_bytes = {};  // of a block: its fp16 scale and offset, or its E8M0 scale
  // The largest error of a value is run_error·(the largest magnitude among its `run_length` neighbours,
  // which share the innermost scale) + block_error·(that of its block) + absolute_error.
  Index run_length = 0;
  float run_error = 0;
  float block_error = 0;
  float absolute_error = 0;  // from fp16 scales that are subnormal
};

// Null if ggml has no such type.
const GgufType* find_gguf_type(std::uint32_t code);

// The values of a tensor of blocks, bit for bit as ggml computes them, if the type has a decoder.
Tensor decode_gguf_blocks(Tensor blocks, const GgufType& type, bool is_calibrated);

}  // namespace ulpgate
