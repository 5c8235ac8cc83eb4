#include "files/quantized/quantization.h"

#include <cmath>

#include "core/parallel.h"

namespace ulpgate {

Tensor make_decoded_tensor(const Tensor& codes, Shape shape, Quantization quantization,
                           std::function<void(Range, std::span<float>)> decode) {
  const Index size = count_elements(shape);
  const auto produce = [size, unit = quantization.row_length, decode = std::move(decode)](Range elements) {
    if (elements.size() == 0) return Matrix(Format::fp32, 1, 0);
    const Range rows{elements.begin / unit * unit, std::min(size, ceil_div(elements.end, unit) * unit)};
    const Matrix values(Format::fp32, 1, rows.size());
    decode(rows, std::span(values.at<float>(0), rows.size()));
    return values.slice_cols(elements.shifted(-rows.begin));
  };
  if (quantization.byte_count == 0) {
    quantization.byte_count = count_stored_bytes(codes);
    for (const Tensor& parameter : quantization.parameters)
      quantization.byte_count += count_stored_bytes(parameter);
  }
  Tensor decoded = Tensor::from_generator(codes.name, std::move(shape), Format::fp32, produce);
  decoded.file = codes.file;
  decoded.quantization = std::make_shared<Quantization>(std::move(quantization));
  return decoded;
}

std::vector<float> read_floats(const Tensor& tensor, Range elements) {
  std::vector<float> values(elements.size());
  if (!values.empty())
    tensor.read_rows(elements, 1).reshaped(1, elements.size()).read(0, {0, elements.size()}, values.data());
  return values;
}

float get_max_magnitude(std::span<const float> values) {
  // As integers, magnitudes keep their order, and the loop vectorizes.
  std::int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, std::bit_cast<std::int32_t>(std::abs(value)));
  return std::bit_cast<float>(largest);
}

float reduce_magnitudes(Index count, Index grain, const std::function<float(Range)>& bound) {
  std::vector<float> bounds(ceil_div(count, grain));
  parallel_for(count, grain, [&](Range part) { bounds[part.begin / grain] = bound(part); });
  return get_max_magnitude(bounds);
}

float bound_magnitude(const Tensor& tensor) {
  if (tensor.quantization && tensor.quantization->bound_magnitude)
    return tensor.quantization->bound_magnitude();
  return reduce_magnitudes(tensor.size(), 1 << 16,
                           [&](Range elements) { return get_max_magnitude(read_floats(tensor, elements)); });
}

}  // namespace ulpgate
