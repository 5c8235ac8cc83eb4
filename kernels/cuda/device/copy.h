#pragma once

#include "kernels/cuda/device/operands.h"

// The kernels that move elements without reading them. An item is an element.
namespace ulpgate::cuda {

// A null source is all zero bits.
inline void copy_element(const std::byte* source, std::byte* target, int byte_count) {
  const auto copy = [&](auto zero) {
    store(target, source == nullptr ? zero : load<decltype(zero)>(source));
  };
  if (byte_count == 1) copy(std::uint8_t{});
  if (byte_count == 2) copy(std::uint16_t{});
  if (byte_count == 4) copy(std::uint32_t{});
  if (byte_count == 8) copy(std::uint64_t{});
}

struct CopyStrided {
  static constexpr int kMaxRank = 16;
  const std::byte* source;
  MatrixView target;
  int rank = 0;
  std::array<Index, kMaxRank> extents = {};  // from the innermost axis
  std::array<Index, kMaxRank> strides = {};

  void run(const Team& /*team*/, Index item) const {
    Index offset = 0;
    Index rest = item;
    ULPGATE_UNROLL(1)
    for (int axis = 0; axis < rank; rest /= extents[axis++]) offset += rest % extents[axis] * strides[axis];
    copy_element(source == nullptr ? source : source + offset * target.element_bytes,
                 target.at(item / target.cols, item % target.cols), target.element_bytes);
  }
};

// Between the listed results of a matrix, which broadcasts to rows of `result_cols`, and one row of them.
struct CopyListed {
  MatrixView matrix;
  MatrixView listed;
  const std::byte* indices;  // int64, as in UndecidedList
  Index result_cols;
  bool is_scatter;

  void run(const Team& /*team*/, Index item) const {
    const auto index = load<Index>(indices + item * sizeof(Index));
    std::byte* element =
        matrix.at(matrix.rows == 1 ? 0 : index / result_cols, index % result_cols % matrix.cols);
    copy_element(is_scatter ? listed.at(0, item) : element, is_scatter ? element : listed.at(0, item),
                 matrix.element_bytes);
  }
};

}  // namespace ulpgate::cuda
