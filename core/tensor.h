#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/range.h"
#include "core/shape.h"
#include "ulpgate/matrix.h"

namespace ulpgate {

// Bytes that stay readable while `owner` lives.
struct Bytes {
  std::span<const std::byte> span;
  std::shared_ptr<const void> owner;
};

struct Quantization;

// A named tensor whose contents are fetched on demand: from a mapped file, a decoder or a generator.
struct Tensor {
  std::string name;   // as its file has it
  std::string dtype;  // as safetensors spells it: "BF16", "I64", ...
  Shape shape;
  std::string file;  // for messages
  // A range of the row-major, little-endian bytes. Safe to call from any thread.
  std::function<Bytes(Range bytes)> fetch;
  // How the file quantized it, if it did. Without a format(), it could not be decoded.
  std::shared_ptr<const Quantization> quantization = {};

  // A tensor over the elements of a matrix.
  static Tensor from_matrix(std::string name, Shape shape, const Matrix& elements);
  // A tensor whose elements `produce` makes, as a matrix of `format`, each time that they are read.
  static Tensor from_generator(std::string name, Shape shape, Format format,
                               std::function<Matrix(Range elements)> produce);

  [[nodiscard]] Index size() const { return count_elements(shape); }
  [[nodiscard]] Index bytes() const;
  // Empty unless the dtype is one of the four floating-point formats.
  [[nodiscard]] std::optional<Format> format() const;
  // The same, but fails where that is empty.
  [[nodiscard]] Format require_format() const;
  // Rows of the tensor seen as a matrix `width` wide. Fails unless it has a format.
  [[nodiscard]] Matrix read_rows(Range rows, Index width) const;
  // All of it, with one row for each index of the first axis.
  [[nodiscard]] Matrix read() const;
  // All of a tensor of integers.
  [[nodiscard]] std::vector<Index> read_integers() const;
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

// The size of one element of a safetensors dtype; empty for an unknown name.
std::optional<Index> get_dtype_bits(std::string_view dtype);

}  // namespace ulpgate
