#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <utility>

// The number formats, their encodings, and the names of the operations on one number. Nothing here rounds to
// nearest: the reference and the kernels each do that in their own code, so that they cannot share a bug in
// it.
namespace ulpgate {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// A set of binary floating-point values, with subnormals. Rounding depends on nothing else, so it also
// serves sets that no tensor stores, such as TF32.
struct ValueSet {
  int precision = 0;     // significand bits, the hidden one included
  int min_exponent = 0;  // of the smallest normal number
  int max_exponent = 0;
  double max_finite = 0;
  // The magnitude of a result that rounds past max_finite: infinity, NaN, or max_finite to saturate.
  double overflow = kInfinity;
};

// How an element is stored.
struct Storage {
  std::string_view safetensors_name;
  int byte_count = 0;
};

enum class Format : std::uint8_t {
  bf16,
  fp16,
  fp32,
  fp64,
  int64,
  boolean,
  opaque,  // elements that only the interpreter that created them can read, such as intervals
};

struct FormatSpec {
  std::string_view name;
  Storage storage;
  ValueSet values = {};  // only for floating-point formats
};

inline constexpr std::array<FormatSpec, 7> kFormatSpecs{{
    {"bf16", {"BF16", 2}, {8, -126, 127, 0x1.fep127}},
    {"fp16", {"F16", 2}, {11, -14, 15, 0x1.ffcp15}},
    {"fp32", {"F32", 4}, {24, -126, 127, 0x1.fffffep127}},
    {"fp64", {"F64", 8}, {53, -1022, 1023, 0x1.fffffffffffffp1023}},
    {"int64", {"I64", 8}},
    {"bool", {"BOOL", 1}},
    {"opaque", {}},
}};

constexpr std::string_view get_name(Format format) { return kFormatSpecs[std::to_underlying(format)].name; }
constexpr const Storage& get_storage(Format format) {
  return kFormatSpecs[std::to_underlying(format)].storage;
}
constexpr const ValueSet& get_value_set(Format format) {
  return kFormatSpecs[std::to_underlying(format)].values;
}
constexpr bool is_floating_point(Format format) { return get_value_set(format).precision > 0; }
constexpr bool is_16_bit(Format format) { return get_storage(format).byte_count == 2; }
// True for the formats that the correctly rounded operators take and return.
constexpr bool is_operand_format(Format format) {
  return is_floating_point(format) && format != Format::fp64;
}

// 2^exponent, for an exponent in the normal range of a double.
constexpr double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

constexpr double get_min_normal(Format format) { return power_of_two(get_value_set(format).min_exponent); }
constexpr double get_max_finite(Format format) { return get_value_set(format).max_finite; }

// The value of a bit pattern. Exact, except for integers beyond 2^53.
inline double decode(Format format, std::uint64_t bits) {
  switch (format) {
    case Format::bf16: return std::bit_cast<float>(static_cast<std::uint32_t>(bits << 16));
    case Format::fp16: {
      // Without a branch, so that loops vectorize: a subnormal is 2^-14·(1 + fraction) - 2^-14.
      const auto exponent = static_cast<std::uint32_t>(bits) & 0x7c00;
      const std::uint32_t bias = exponent == 0x7c00 ? 224 : exponent == 0 ? 113 : 112;
      const float shifted =
          std::bit_cast<float>(((static_cast<std::uint32_t>(bits) & 0x7fff) << 13) + (bias << 23));
      const auto magnitude =
          std::bit_cast<std::uint32_t>(shifted - std::bit_cast<float>(exponent == 0 ? 113U << 23 : 0U));
      const std::uint32_t sign = (static_cast<std::uint32_t>(bits) & 0x8000) << 16;
      return std::bit_cast<float>((magnitude & 0x7fffffff) | sign);
    }
    case Format::fp32: return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
    case Format::fp64: return std::bit_cast<double>(bits);
    case Format::int64:
    case Format::boolean: return static_cast<double>(static_cast<std::int64_t>(bits));
    case Format::opaque: break;
  }
  return kNaN;
}

// The bit pattern of a value that the format represents; every NaN gets the contract's one pattern.
// Other values lose their low bits, and those from 2^(max_exponent + 1) become infinite.
inline std::uint64_t encode(Format format, double value) {
  if (!is_floating_point(format)) return static_cast<std::int64_t>(value);
  const auto wide = std::bit_cast<std::uint64_t>(std::isnan(value) ? kNaN : value);
  if (format == Format::fp64) return wide;

  const ValueSet& target = get_value_set(format);
  const int fraction_bits = target.precision - 1;
  const std::uint64_t sign = wide >> 63 << (8 * get_storage(format).byte_count - 1);
  const std::uint64_t infinity = static_cast<std::uint64_t>(2 * target.max_exponent + 1) << fraction_bits;
  if (std::isnan(value)) return infinity | 1ULL << (fraction_bits - 1);

  const int exponent = static_cast<int>(wide >> 52 & 2047) - 1023;
  if (exponent > target.max_exponent) return sign | infinity;
  const int kept_exponent = std::max(exponent, target.min_exponent);
  const int dropped = std::min(63, 52 - fraction_bits + kept_exponent - exponent);
  const std::uint64_t significand = ((wide & ((1ULL << 52) - 1)) | 1ULL << 52) >> dropped;
  // A normal number's hidden bit carries into the exponent field.
  return sign |
         ((static_cast<std::uint64_t>(kept_exponent - target.min_exponent) << fraction_bits) + significand);
}

// `value` without the bits that the format cannot represent.
inline double truncate_to(Format format, double value) { return decode(format, encode(format, value)); }

// Equality of the contract: the sign of a zero counts, and any NaN equals any NaN.
inline bool is_same_value(double a, double b) {
  return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b) || (a != a && b != b);
}

// The distance from |value| to the next larger number of the format.
inline double get_ulp(Format format, double value) {
  const ValueSet& values = get_value_set(format);
  const int exponent = static_cast<int>(std::bit_cast<std::uint64_t>(value) >> 52 & 2047) - 1023;
  return power_of_two(std::clamp(exponent, values.min_exponent, values.max_exponent)) *
         power_of_two(1 - values.precision);
}

// Such as "0x3f80", and "0x3f80 (1)".
std::string format_hex_bits(Format format, double value);
std::string describe_bits(Format format, double value);

// Operations on one element.
enum class Scalar : std::uint8_t {
  cast,
  negate,
  square,
  exp,
  sigmoid,
  silu,
  gelu,
  gelu_tanh,  // x/2 · (1 + tanh(sqrt(2/π) · (x + 0.044715·x³))), with exact constants
  tanh,
  cos,
  sin,
  log,
  log1p,
  expm1,
  sqrt,
  rsqrt,
  erf,
  floor,
  rint,    // the nearest integer, ties to even
  binade,  // 2^floor(log2 |x|), or 0
  add,
  subtract,
  multiply,
  divide,
  max,  // NaN if either operand is; +0 is above -0
  pow,
};

struct ScalarSpec {
  std::string_view name;
  int operand_count;
  bool is_transcendental;  // supplied by a maths library, not by IEEE 754 arithmetic
  std::string_view infix = {};
};

inline constexpr std::array<ScalarSpec, std::to_underlying(Scalar::pow) + 1> kScalarSpecs{{
    {"cast", 1, false},
    {"negate", 1, false},
    {"square", 1, false},
    {"exp", 1, true},
    {"sigmoid", 1, true},
    {"silu", 1, true},
    {"gelu", 1, true},
    {"gelu_tanh", 1, true},
    {"tanh", 1, true},
    {"cos", 1, true},
    {"sin", 1, true},
    {"log", 1, true},
    {"log1p", 1, true},
    {"expm1", 1, true},
    {"sqrt", 1, true},
    {"rsqrt", 1, true},
    {"erf", 1, true},
    {"floor", 1, true},
    {"rint", 1, true},
    {"binade", 1, true},
    {"add", 2, false, "+"},
    {"subtract", 2, false, "-"},
    {"multiply", 2, false, "*"},
    {"divide", 2, false, "/"},
    {"max", 2, false},
    {"pow", 2, true},
}};

constexpr const ScalarSpec& get_spec(Scalar op) { return kScalarSpecs[std::to_underlying(op)]; }
constexpr std::string_view get_name(Scalar op) { return get_spec(op).name; }
constexpr bool is_binary(Scalar op) { return get_spec(op).operand_count == 2; }
constexpr bool is_transcendental(Scalar op) { return get_spec(op).is_transcendental; }

// One rounded operation of an elementwise formula. Operands are numbered: the formula's inputs
// first, then the results of its steps. A unary step has `right` equal to `left`.
struct Step {
  Scalar op;
  Format format;
  int left;
  int right;
  friend bool operator==(const Step&, const Step&) = default;
};

}  // namespace ulpgate
