#pragma once

// NVRTC has no standard library. Under it, each standard header that device code includes stands for this
// file, so that the GPU compiles the same formats, roundings and bounds as the CPU.
#ifdef __CUDACC_RTC__
namespace std {

using size_t = unsigned long;
using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
enum class byte : unsigned char {};

using ::abs, ::copysign, ::cos, ::erf, ::erfc, ::exp, ::exp2, ::expm1, ::floor, ::fmaf, ::ilogb, ::isfinite,
    ::isnan, ::log, ::log1p, ::logb, ::nearbyint, ::nextafter, ::pow, ::signbit, ::sin, ::sqrt, ::tanh;

template <typename To, typename From>
constexpr To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}
template <typename Enum>
constexpr int to_underlying(Enum value) {
  return static_cast<int>(value);
}
[[noreturn]] inline void unreachable() { __builtin_unreachable(); }

template <typename T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <typename T>
constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <typename T>
struct numeric_limits;
template <>
struct numeric_limits<double> {
  static constexpr double infinity() { return bit_cast<double>(0x7ff0000000000000UL); }
  static constexpr double quiet_NaN() { return bit_cast<double>(0x7ff8000000000000UL); }
};

namespace numbers {
inline constexpr double pi = 0x1.921fb54442d18p1;
inline constexpr double sqrt2 = 0x1.6a09e667f3bcdp0;
}  // namespace numbers

template <typename T, size_t kSize>
struct array {
  T elements[kSize];
  constexpr T& operator[](size_t index) { return elements[index]; }
  constexpr const T& operator[](size_t index) const { return elements[index]; }
};

enum nullopt_t { nullopt };
template <typename T>
class optional {
 public:
  optional(T value) : value_(value), has_value_(true) {}
  optional(nullopt_t) {}
  explicit operator bool() const { return has_value_; }
  T operator*() const { return value_; }
  T value_or(T fallback) const { return has_value_ ? value_ : fallback; }

 private:
  T value_{};
  bool has_value_ = false;
};

// The shared headers name these, and device code does not use them.
struct string_view {
  constexpr string_view(const char* = nullptr) {}
};
struct runtime_error {};
class string;
template <typename T>
class vector;

}  // namespace std
#endif
