#pragma once

#include "files/quantized/quantization.h"

// Floating-point formats of 8 bits or fewer, which fp32 represents exactly.
namespace ulpgate {

struct Minifloat {
  std::string_view dtype;
  int exponent_bits;
  int fraction_bits;
  int bias;
  // The codes that are not finite: as in IEEE 754, all ones, the one for -0, or none.
  enum class Specials : std::uint8_t { ieee, all_ones, negative_zero, none } specials;

  [[nodiscard]] float decode(unsigned code) const;
  // Half the distance between the numbers around `value`, or more.
  [[nodiscard]] float bound_rounding_error(float value) const;
};

inline constexpr Minifloat kE2m1{"F4", 2, 1, 1, Minifloat::Specials::none};

// Null unless the dtype is one of the fp8 types.
const Minifloat* find_fp8_type(std::string_view dtype);

// The values of a tensor's bytes. Of E2M1, each byte has two, the first in its low bits.
Tensor decode_minifloats(const Tensor& codes, const Minifloat& type);

}  // namespace ulpgate
