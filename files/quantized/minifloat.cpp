#include "files/quantized/minifloat.h"

#include <cmath>

namespace ulpgate {

float Minifloat::decode(unsigned code) const {
  const unsigned sign_bit = 1U << (exponent_bits + fraction_bits);
  const unsigned magnitude = code & (sign_bit - 1);
  const auto exponent = static_cast<int>(magnitude >> fraction_bits);
  const unsigned fraction = magnitude & ((1U << fraction_bits) - 1);
  // E8M0 has neither a sign nor subnormals.
  double value = exponent == 0 && fraction_bits > 0
                     ? std::ldexp(fraction, 1 - bias - fraction_bits)
                     : std::ldexp(fraction + (1U << fraction_bits), exponent - bias - fraction_bits);
  if (specials == Specials::ieee && exponent == (1 << exponent_bits) - 1)
    value = fraction == 0 ? kInfinity : kNaN;
  if (specials == Specials::all_ones && magnitude == sign_bit - 1) value = kNaN;
  if (specials == Specials::negative_zero && code == sign_bit) value = kNaN;
  return static_cast<float>((code & sign_bit) != 0 ? -value : value);
}

float Minifloat::bound_rounding_error(float value) const {
  return std::max(std::abs(value), static_cast<float>(power_of_two(1 - bias))) *
         static_cast<float>(power_of_two(-1 - fraction_bits));
}

const Minifloat* find_fp8_type(std::string_view dtype) {
  using enum Minifloat::Specials;
  static constexpr auto kTypes = std::to_array<Minifloat>({{"F8_E4M3", 4, 3, 7, all_ones},
                                                           {"F8_E5M2", 5, 2, 15, ieee},
                                                           {"F8_E4M3FNUZ", 4, 3, 8, negative_zero},
                                                           {"F8_E5M2FNUZ", 5, 2, 16, negative_zero},
                                                           {"F8_E8M0", 8, 0, 127, all_ones}});
  const auto* type = std::ranges::find(kTypes, dtype, &Minifloat::dtype);
  return type == kTypes.end() ? nullptr : type;
}

Tensor decode_minifloats(const Tensor& codes, const Minifloat& type) {
  const Index per_byte = type.dtype == kE2m1.dtype ? 2 : 1;
  const auto table = std::make_shared<std::array<float, 256>>();
  for (unsigned code = 0; code < table->size(); ++code) (*table)[code] = type.decode(code);
  Shape shape = codes.shape;
  if (per_byte == 2) shape.back() *= 2;
  Quantization quantization{std::string(type.dtype), "", per_byte};
  quantization.bound_errors = [type](Index, std::span<const float> source, std::span<float> limits) {
    std::ranges::transform(source, limits.begin(),
                           [&](float value) { return type.bound_rounding_error(value); });
  };
  quantization.bound_magnitude = [=] {
    if (per_byte == 2) return (*table)[7];
    return reduce_magnitudes(codes.size(), 256 << 10, [&](Range elements) {
      // Magnitudes are in the order of their codes. The least signed byte is NaN in some types.
      std::uint8_t largest = 0;
      std::int8_t least = 0;
      const std::uint8_t mask = type.fraction_bits == 0 ? 0xff : 0x7f;
      const Bytes bytes = codes.fetch(elements);
      for (const std::byte code : bytes.span) {
        largest = std::max<std::uint8_t>(largest, static_cast<std::uint8_t>(code) & mask);
        least = std::min(least, static_cast<std::int8_t>(code));
      }
      return get_max_magnitude(std::array{(*table)[largest], (*table)[static_cast<std::uint8_t>(least)]});
    });
  };
  return make_decoded_tensor(
      codes, shape, std::move(quantization), [=](Range elements, std::span<float> values) {
        const Bytes bytes = codes.fetch({elements.begin / per_byte, elements.end / per_byte});
        float* value = values.data();
        for (const std::byte byte : bytes.span) {
          const auto code = static_cast<unsigned>(byte);
          if (per_byte == 2) *value++ = (*table)[code & 15];
          *value++ = (*table)[per_byte == 2 ? code >> 4 : code];
        }
      });
}

}  // namespace ulpgate
