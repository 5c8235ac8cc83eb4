#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ulpgate/matrix.h"

// The Int8, NF4 and FP4 encodings of bitsandbytes, with its own fp32 roundings.
namespace ulpgate::bitsandbytes {

struct Int8Matrix {
  std::vector<std::int8_t> codes;
  std::vector<float> row_scales;  // SCB: the largest magnitude of each row

  static Int8Matrix encode(const Matrix& weights);
  // In fp32.
  [[nodiscard]] Matrix decode() const;
};

inline float decode_int8(std::int8_t code, float row_scale) {
  return static_cast<float>(code) * row_scale * (1.0F / 127);
}

std::vector<float> nf4_map();
std::vector<float> fp4_map();
// The 256 levels of nested scales, by their definition. A file's own may differ in the last bit.
std::vector<float> dynamic_map();

// Each value as the index of a level of `map`, relative to the largest magnitude of its block.
struct Blockwise {
  std::vector<std::uint8_t> codes;  // one to a byte
  std::vector<float> scales;
  std::vector<float> map;
  Index block = 0;

  static Blockwise encode(std::span<const float> values, std::vector<float> map, Index block);
  [[nodiscard]] std::vector<float> decode() const;
};

inline constexpr Index kWeightBlock = 64;
inline constexpr Index kScaleBlock = 256;

// Double quantization: the scales less their mean are encoded in turn.
struct NestedScales {
  Blockwise centered;
  float offset = 0;

  static NestedScales encode(std::span<const float> scales, std::vector<float> map);
  [[nodiscard]] std::vector<float> decode() const;
};

// The weights after encoding with `map` and decoding, in fp32. The scales are nested if `scale_map` has
// levels.
Matrix through_4_bits(const Matrix& weights, std::vector<float> map, std::vector<float> scale_map);

}  // namespace ulpgate::bitsandbytes
