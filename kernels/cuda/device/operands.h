#pragma once

#include <optional>

#include "kernels/cuda/device/team.h"

// The arguments that kernels share.
namespace ulpgate::cuda {

template <Format kFormat>
float decode_16_bits(std::uint16_t bits) {
  return kFormat == Format::fp16 ? decode_fp16(bits) : static_cast<float>(decode(Format::bf16, bits));
}

inline double load_number(Format format, const std::byte* address) {
  if (format == Format::bf16) return decode_16_bits<Format::bf16>(load<std::uint16_t>(address));
  if (format == Format::fp16) return decode_16_bits<Format::fp16>(load<std::uint16_t>(address));
  return format == Format::fp32 ? load<float>(address) : load<double>(address);
}

// A Matrix of floating-point numbers in device memory. One that is absent has no data.
struct MatrixView {
  std::byte* data = nullptr;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;
  int element_bytes = 0;
  Format format = Format::fp32;

  [[nodiscard]] bool is_absent() const { return data == nullptr; }
  [[nodiscard]] std::byte* at(Index row, Index col = 0) const {
    return data + (row * stride + col) * element_bytes;
  }
  [[nodiscard]] double get(Index row, Index col) const { return load_number(format, at(row, col)); }
  // Stores a value that the format represents. The constant formats spare the table of formats.
  void set(Index row, Index col, double value) const {
    std::byte* address = at(row, col);
    if (format == Format::bf16)
      return store(address, static_cast<std::uint16_t>(encode(Format::bf16, value)));
    if (format == Format::fp16)
      return store(address, static_cast<std::uint16_t>(encode(Format::fp16, value)));
    if (format == Format::fp32)
      return store(address, static_cast<std::uint32_t>(encode(Format::fp32, value)));
    store(address, value);
  }
};

// The results that a tier has not decided, as row · cols + col, in any order. Its memory holds int64: their
// count, and then as many of them as fit.
struct UndecidedList {
  std::byte* data = nullptr;
  Index capacity = 0;

  [[nodiscard]] Index get_count() const { return load<Index>(data); }
  [[nodiscard]] Index get(Index position) const { return load<Index>(data + (1 + position) * sizeof(Index)); }

  // Stores a result that is decided, and lists one that is not.
  void set_or_list(const MatrixView& y, Index row, Index col, std::optional<double> result) const {
    if (result) return y.set(row, col, *result);
    const Index position = increment_atomically(data);
    if (position < capacity) store(data + (1 + position) * sizeof(Index), row * y.cols + col);
  }
};

// An Attention, as a function of the row.
struct HeadLayout {
  Index head_count;
  Index head_size;
  Index key_count;
  Range first_visible;  // of row 0, and not yet cut off at key 0
  bool is_ordered;

  [[nodiscard]] Range get_visible(Index row) const {
    return first_visible.shifted(is_ordered ? row : 0).within({0, key_count});
  }
  // The first column of the keys or values that a query head reads.
  [[nodiscard]] Index get_shared_column(const MatrixView& shared, Index head) const {
    return head * shared.cols / (head_count * head_size) * head_size;
  }
};

}  // namespace ulpgate::cuda
