#pragma once

#include "core/tensor.h"

namespace ulpgate {

// How a file encodes a tensor that is not stored as plain floating-point numbers.
struct Quantization {
  // What the quantizer minimizes.
  enum class Objective : std::uint8_t {
    nearest,        // each value's error, under a scale that the block's range fixes
    least_squares,  // each block's error, over its scale too
    calibrated,     // possibly the error of the layer's output, so that the limits hold only in the RMS
  };

  std::string name;  // such as "NF4" or "Q4_K"
  std::string method =
      {};  // "bitsandbytes", "gptq", "awq", "mlx" or "scaled"; empty if a loader needs no config
  Index row_length = 1;  // blocks restart at each multiple of this
  Index block_size = 1;  // consecutive elements that share a scale
  // Writes the largest error that the format allows for each source value. `source` is whole rows, from
  // element `first` on. Null if the tensor cannot be decoded.
  std::function<void(Index first, std::span<const float> source, std::span<float> limits)> bound_errors = {};
  Objective objective = Objective::nearest;
  std::vector<Tensor> parameters = {};  // the scales and offsets that are stored as separate tensors
  // At least the largest magnitude, and not finite if some value is not. Integer codes are always finite, so
  // their scales alone give it, at a fraction of the cost of decoding.
  std::function<float()> bound_magnitude = {};
  Index byte_count = 0;  // in the file, with the scales; if 0, make_decoded_tensor adds it up
};

inline Index count_stored_bytes(const Tensor& tensor) {
  return tensor.quantization ? tensor.quantization->byte_count : tensor.bytes();
}
// Such as "Q4_K" or "BF16".
inline std::string get_storage_name(const Tensor& tensor) {
  return tensor.quantization ? tensor.quantization->name : tensor.dtype;
}

// True for a quantized tensor that ulpgate has no decoder for.
inline bool is_undecodable(const Tensor& tensor) { return tensor.quantization && !tensor.format(); }

// An fp32 tensor with the name and file of `codes`. `decode` is called with whole rows of the quantization.
Tensor make_decoded_tensor(const Tensor& codes, Shape shape, Quantization quantization,
                           std::function<void(Range elements, std::span<float> values)> decode);

// Elements of a floating-point tensor, rounded to fp32.
std::vector<float> read_floats(const Tensor& tensor, Range elements);

// Each of these three is NaN if any value is.
float get_max_magnitude(std::span<const float> values);
// The largest result of `bound` on the parts of [0, count), which run in parallel.
float reduce_magnitudes(Index count, Index grain, const std::function<float(Range)>& bound);
// Quantization::bound_magnitude if the tensor has one, or else its largest magnitude.
float bound_magnitude(const Tensor& tensor);

}  // namespace ulpgate
