#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ulpgate/base.h"
#include "ulpgate/format.h"

namespace ulpgate {

class Device;

// A row-major matrix of one format. Copies and slices share the elements, as a span does.
// The host can slice and copy one that is on a device, but reads its elements through to_host().
class Matrix {
 public:
  Matrix() = default;
  // Uninitialized elements.
  Matrix(Format format, Index rows, Index cols, const Device* device = nullptr);
  // Uninitialized elements of Format::opaque. All-zero bytes must mean +0.
  static Matrix opaque(Index element_bytes, Index rows, Index cols);
  static Matrix zeros(Format format, Index rows, Index cols);
  // Values that the format represents, row after row.
  static Matrix of(Format format, std::span<const double> values, Index rows = 1);
  static Matrix scalar(Format format, double value) { return of(format, {&value, 1}); }
  // Contiguous elements that `owner` keeps alive, aligned to their own size.
  static Matrix view(Format format, Index rows, Index cols, const void* elements,
                     std::shared_ptr<const void> owner = nullptr);
  // The same for any format and device: `element_bytes` is the size of an opaque element.
  static Matrix view(Format format, Index rows, Index cols, const void* elements,
                     std::shared_ptr<const void> owner, Index element_bytes, const Device* device = nullptr);
  template <typename Value>
  static Matrix generate(Format format, Index rows, Index cols, const Value& value) {
    Matrix result(format, rows, cols);
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < cols; ++c) result.set(r, c, value(r, c));
    }
    return result;
  }

  [[nodiscard]] Format format() const { return format_; }
  [[nodiscard]] Index rows() const { return rows_; }
  [[nodiscard]] Index cols() const { return cols_; }
  [[nodiscard]] Index size() const { return rows_ * cols_; }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] Index element_bytes() const { return element_bytes_; }
  [[nodiscard]] Index bytes() const { return size() * element_bytes_; }
  // Elements from one row to the next.
  [[nodiscard]] Index stride() const { return stride_; }
  [[nodiscard]] bool is_contiguous() const { return rows_ <= 1 || stride_ == cols_; }
  // Null for the host's memory.
  [[nodiscard]] const Device* device() const { return device_; }

  template <typename Element = std::byte>
  [[nodiscard]] Element* at(Index row, Index col = 0) const {
    return reinterpret_cast<Element*>(elements_ + (row * stride_ + col) * element_bytes_);
  }
  [[nodiscard]] double get(Index row, Index col) const {
    if (element_bytes_ == 2) return decode(format_, *at<std::uint16_t>(row, col));
    if (element_bytes_ == 4) return *at<float>(row, col);
    if (format_ == Format::fp64) return *at<double>(row, col);
    return decode(format_, element_bytes_ == 1 ? *at<std::uint8_t>(row, col) : *at<std::int64_t>(row, col));
  }
  // Stores a value that the format represents.
  void set(Index row, Index col, double value) const;
  // Widens part of a row into floats or doubles.
  template <typename Number>
  void read(Index row, Range cols, Number* out) const {
    const auto loop = [&](const auto* elements, const auto& value) {
      for (Index c = 0; c < cols.size(); ++c) out[c] = static_cast<Number>(value(elements[c]));
    };
    switch (format_) {
      case Format::bf16:
        return loop(at<std::uint16_t>(row, cols.begin), [](auto bits) { return decode(Format::bf16, bits); });
      case Format::fp16:
        return loop(at<std::uint16_t>(row, cols.begin), [](auto bits) { return decode(Format::fp16, bits); });
      case Format::fp32: return loop(at<float>(row, cols.begin), std::identity());
      case Format::fp64: return loop(at<double>(row, cols.begin), std::identity());
      case Format::int64: return loop(at<std::int64_t>(row, cols.begin), std::identity());
      case Format::boolean: return loop(at<std::uint8_t>(row, cols.begin), std::identity());
      case Format::opaque: throw Error("opaque elements cannot be read as numbers");
    }
  }
  [[nodiscard]] std::vector<double> values(Index row, Range cols) const;
  [[nodiscard]] std::vector<double> values(Index row) const { return values(row, {0, cols_}); }

  [[nodiscard]] Matrix slice_rows(Range rows) const;
  [[nodiscard]] Matrix slice_cols(Range cols) const;
  // The same elements in the same order. Copies only if the rows are not contiguous.
  [[nodiscard]] Matrix reshaped(Index rows, Index cols) const;
  // Uninitialized elements of this kind, on the same device.
  [[nodiscard]] Matrix like(Index rows, Index cols) const;
  [[nodiscard]] Matrix clone() const;
  // Copies the elements only if they are elsewhere.
  [[nodiscard]] Matrix to(const Device* device) const;
  [[nodiscard]] Matrix to_host() const { return to(nullptr); }
  // Takes a source of this shape and kind, on any device.
  void copy_from(const Matrix& source) const;
  void fill_zero() const;

 private:
  Matrix(Format format, Index element_bytes, Index rows, Index cols, const Device* device);

  Format format_ = Format::fp32;
  Index element_bytes_ = 4;
  Index rows_ = 0;
  Index cols_ = 0;
  Index stride_ = 0;
  std::byte* elements_ = nullptr;
  const Device* device_ = nullptr;
  std::shared_ptr<const void> owner_;
};

// NaN if any element is.
double get_max_magnitude(const Matrix& matrix);

// Contiguous elements in which every NaN has the contract's one pattern. Copies only if it must.
Matrix canonicalize_nans(const Matrix& matrix);

}  // namespace ulpgate
