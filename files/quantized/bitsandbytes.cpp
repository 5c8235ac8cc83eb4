#include "files/quantized/bitsandbytes.h"

#include <cmath>
#include <numeric>

#include "core/range.h"

namespace ulpgate::bitsandbytes {

Int8Matrix Int8Matrix::encode(const Matrix& weights) {
  Int8Matrix encoded;
  for (Index r = 0; r < weights.rows(); ++r) {
    const auto largest = static_cast<float>(get_max_magnitude(weights.slice_rows({r, r + 1})));
    encoded.row_scales.push_back(largest);
    for (const double weight : weights.values(r)) {
      const float code = std::nearbyint(static_cast<float>(weight) * (127 * (1 / largest)));
      encoded.codes.push_back(static_cast<std::int8_t>(std::isfinite(code) ? code : 0));
    }
  }
  return encoded;
}

Matrix Int8Matrix::decode() const {
  const Index rows = std::ssize(row_scales);
  const Index cols = std::ssize(codes) / rows;
  return Matrix::generate(Format::fp32, rows, cols,
                          [&](Index r, Index c) { return decode_int8(codes[r * cols + c], row_scales[r]); });
}

std::vector<float> nf4_map() {
  return {-1.0F,
          -0.6961928009986877F,
          -0.5250730514526367F,
          -0.39491748809814453F,
          -0.28444138169288635F,
          -0.18477343022823334F,
          -0.09105003625154495F,
          0.0F,
          0.07958029955625534F,
          0.16093020141124725F,
          0.24611230194568634F,
          0.33791524171829224F,
          0.44070982933044434F,
          0.5626170039176941F,
          0.7229568362236023F,
          1.0F};
}

std::vector<float> fp4_map() {
  std::vector<float> map;
  for (const float sign : {1.0F, -1.0F}) {
    for (const float level : {0.0F, 0.0625F, 8.0F, 12.0F, 4.0F, 6.0F, 2.0F, 3.0F})
      map.push_back(sign * level / 12 + 0.0F);
  }
  return map;
}

// For each of seven decades, twice as many levels as the one below, at the middles of equal steps.
std::vector<float> dynamic_map() {
  std::vector<float> map = {0, 1};
  double decade = 1e-6;
  for (int levels = 1; levels <= 64; levels *= 2, decade *= 10) {
    for (int i = 0; i < levels; ++i) {
      const auto level = static_cast<float>(decade * (0.1 + 0.9 * (i + 0.5) / levels));
      map.insert(map.end(), {level, -level});
    }
  }
  std::sort(map.begin(), map.end());
  return map;
}

Blockwise Blockwise::encode(std::span<const float> values, std::vector<float> map, Index block) {
  Blockwise encoded{{}, {}, std::move(map), block};
  for_each_block({0, std::ssize(values)}, block, [&](Range range) {
    const std::span<const float> block_values = values.subspan(range.begin, range.size());
    float largest = 0;
    for (const float value : block_values) largest = std::max(largest, std::abs(value));
    encoded.scales.push_back(largest);
    for (const float value : block_values) {
      const float scaled = largest == 0 ? 0 : value * (1 / largest);
      const auto nearest = std::min_element(encoded.map.begin(), encoded.map.end(), [&](float a, float b) {
        return std::abs(a - scaled) < std::abs(b - scaled);
      });
      encoded.codes.push_back(static_cast<std::uint8_t>(nearest - encoded.map.begin()));
    }
  });
  return encoded;
}

std::vector<float> Blockwise::decode() const {
  std::vector<float> values(codes.size());
  for (std::size_t i = 0; i < codes.size(); ++i) values[i] = map[codes[i]] * scales[i / block];
  return values;
}

NestedScales NestedScales::encode(std::span<const float> scales, std::vector<float> map) {
  const auto mean = static_cast<float>(std::accumulate(scales.begin(), scales.end(), 0.0) /
                                       static_cast<double>(scales.size()));
  std::vector<float> centered(scales.begin(), scales.end());
  for (float& scale : centered) scale -= mean;
  return {Blockwise::encode(centered, std::move(map), kScaleBlock), mean};
}

std::vector<float> NestedScales::decode() const {
  std::vector<float> scales = centered.decode();
  for (float& scale : scales) scale += offset;
  return scales;
}

Matrix through_4_bits(const Matrix& weights, std::vector<float> map, std::vector<float> scale_map) {
  std::vector<float> flat(weights.size());
  for (Index r = 0; r < weights.rows(); ++r) weights.read(r, {0, weights.cols()}, &flat[r * weights.cols()]);
  Blockwise encoded = Blockwise::encode(flat, std::move(map), kWeightBlock);
  if (!scale_map.empty())
    encoded.scales = NestedScales::encode(encoded.scales, std::move(scale_map)).decode();
  flat = encoded.decode();
  return Matrix::view(Format::fp32, weights.rows(), weights.cols(), flat.data()).clone();
}

}  // namespace ulpgate::bitsandbytes
