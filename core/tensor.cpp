#include "core/tensor.h"

#include <cstring>

#include "core/error.h"
#include "core/text.h"

namespace ulpgate {
namespace {

static_assert(std::endian::native == std::endian::little, "stored tensors are read in place");

template <typename Integer>
std::vector<Index> convert_integers(std::span<const std::byte> bytes) {
  std::vector<Integer> stored(bytes.size() / sizeof(Integer));
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<std::byte*>(stored.data()));
  return {stored.begin(), stored.end()};
}

}  // namespace

std::optional<Index> get_dtype_bits(std::string_view dtype) {
  static const std::map<std::string_view, Index> bits = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},          {"I8", 8},
      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"U16", 16},
      {"I16", 16},    {"F16", 16},    {"BF16", 16},   {"U32", 32},        {"I32", 32},        {"F32", 32},
      {"U64", 64},    {"I64", 64},    {"F64", 64},    {"C64", 64},        {"C128", 128}};
  const auto found = bits.find(dtype);
  return found == bits.end() ? std::nullopt : std::optional(found->second);
}

Tensor Tensor::from_matrix(std::string name, Shape shape, const Matrix& elements) {
  return from_generator(
      std::move(name), std::move(shape), elements.format(),
      [flat = elements.reshaped(1, elements.size())](Range range) { return flat.slice_cols(range); });
}

Tensor Tensor::from_generator(std::string name, Shape shape, Format format,
                              std::function<Matrix(Range)> produce) {
  const Index element = get_storage(format).byte_count;
  auto fetch = [element, produce = std::move(produce)](Range bytes) {
    const Range elements{bytes.begin / element, ceil_div(bytes.end, element)};
    const auto values = std::make_shared<Matrix>(produce(elements).reshaped(1, elements.size()));
    return Bytes{{values->at(0) + bytes.begin % element, static_cast<std::size_t>(bytes.size())}, values};
  };
  return {std::move(name), std::string(get_storage(format).safetensors_name), std::move(shape), "memory",
          std::move(fetch)};
}

Index Tensor::bytes() const { return ceil_div(size() * get_dtype_bits(dtype).value_or(0), 8); }

std::optional<Format> Tensor::format() const {
  for (const Format format : {Format::bf16, Format::fp16, Format::fp32, Format::fp64}) {
    if (dtype == get_storage(format).safetensors_name) return format;
  }
  return std::nullopt;
}

Format Tensor::require_format() const {
  const std::optional<Format> stored = format();
  if (!stored) fail("{}: {}: has dtype {}; expected floating-point numbers", file, name, dtype);
  return *stored;
}

Matrix Tensor::read_rows(Range rows, Index width) const {
  const Format stored = require_format();
  const Index element = get_storage(stored).byte_count;
  Bytes fetched = fetch({rows.begin * width * element, rows.end * width * element});
  if (reinterpret_cast<std::uintptr_t>(fetched.span.data()) % element == 0) {
    return Matrix::view(stored, rows.size(), width, fetched.span.data(), std::move(fetched.owner));
  }
  Matrix aligned(stored, rows.size(), width);
  std::memcpy(aligned.at(0), fetched.span.data(), fetched.span.size());
  return aligned;
}

Matrix Tensor::read() const {
  const Index rows = shape.size() < 2 || shape[0] == 0 ? 1 : shape[0];
  return read_rows({0, rows}, size() / rows);
}

std::vector<Index> Tensor::read_integers() const {
  const Bytes all = fetch({0, bytes()});
  if (dtype == "I64" || dtype == "U64") return convert_integers<std::int64_t>(all.span);
  if (dtype == "I32") return convert_integers<std::int32_t>(all.span);
  if (dtype == "U32") return convert_integers<std::uint32_t>(all.span);
  if (dtype == "I16") return convert_integers<std::int16_t>(all.span);
  if (dtype == "U16") return convert_integers<std::uint16_t>(all.span);
  if (dtype == "I8") return convert_integers<std::int8_t>(all.span);
  if (dtype == "U8" || dtype == "BOOL") return convert_integers<std::uint8_t>(all.span);
  fail("{}: {}: has dtype {}; expected integers", file, name, dtype);
}

}  // namespace ulpgate
