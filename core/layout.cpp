#include "core/layout.h"

#include <cstring>

#include "core/device.h"
#include "core/parallel.h"

namespace ulpgate {
namespace {

template <typename Body>
void for_each_row(const Matrix& result, const Body& body) {
  parallel_for_each(result.rows(), choose_grain(result.cols(), 1 << 16), body);
}

// On a device, each rearrangement is one strided copy.
Matrix copy_on_device(const Matrix& result, const TensorView& source) {
  result.device()->copy(source, result);
  return result;
}

constexpr Index kTileRows = 32;
constexpr Index kSquare = 8;

// Three perfect shuffles transpose 8 x 8 elements of two bytes. The steps are from row to row, in bytes.
void transpose_square(const std::byte* from, Index from_step, std::byte* to, Index to_step) {
  using Row [[gnu::vector_size(2 * kSquare)]] = std::uint16_t;
  Row rows[kSquare];
  for (Index i = 0; i < kSquare; ++i) std::memcpy(&rows[i], from + i * from_step, sizeof(Row));
  for (int round = 0; round < 3; ++round) {
    Row shuffled[kSquare];
    for (Index i = 0; i < kSquare / 2; ++i) {
      shuffled[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      shuffled[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
    for (Index i = 0; i < kSquare; ++i) rows[i] = shuffled[i];
  }
  for (Index i = 0; i < kSquare; ++i) std::memcpy(to + i * to_step, &rows[i], sizeof(Row));
}

}  // namespace

Matrix concat_cols(std::span<const Matrix> parts) {
  if (parts.size() == 1) return parts[0];
  Index cols = 0;
  for (const Matrix& part : parts) cols += part.cols();
  Matrix result = parts[0].like(parts[0].rows(), cols);
  const auto copy_rows = [&](Range rows) {
    Index first = 0;
    for (const Matrix& part : parts) {
      result.slice_rows(rows).slice_cols({first, first + part.cols()}).copy_from(part.slice_rows(rows));
      first += part.cols();
    }
  };
  parallel_for(result.rows(), result.device() != nullptr ? result.rows() : choose_grain(cols, 1 << 16),
               copy_rows);
  return result;
}

Matrix stack_rows(std::span<const Matrix> parts) {
  if (parts.size() == 1) return parts[0];
  Index rows = 0;
  for (const Matrix& part : parts) rows += part.rows();
  Matrix result = parts[0].like(rows, parts[0].cols());
  Index first = 0;
  for (const Matrix& part : parts) {
    result.slice_rows({first, first + part.rows()}).copy_from(part);
    first += part.rows();
  }
  return result;
}

Matrix transpose_matrix(const Matrix& x) {
  Matrix result = x.like(x.cols(), x.rows());
  if (x.device() != nullptr)
    return copy_on_device(result, TensorView::from_strides(x, {x.cols(), x.rows()}, {1, x.stride()}));
  with_constant_size(x.element_bytes(), [&](auto element) {
    const Index step = x.stride() * element;
    for_each_block({0, x.rows()}, kTileRows, [&](Range rows) {
      for (Index r = rows.end; r < std::min(x.rows(), rows.end + kTileRows); ++r) {
        for (Index line = 0; line < std::min<Index>(x.cols() * element, 256); line += 64)
          __builtin_prefetch(x.at(r) + line);
      }
      Index c = 0;
      for (; element == 2 && rows.size() == kTileRows && c + kSquare <= x.cols(); c += kSquare) {
        for (Index r = rows.begin; r < rows.end; r += kSquare)
          transpose_square(x.at(r, c), step, result.at(c, r), result.stride() * element);
      }
      for (; c < x.cols(); ++c) {
        const std::byte* from = x.at(rows.begin, c);
        std::byte* to = result.at(c, rows.begin);
        for (Index i = 0; i < rows.size(); ++i) std::memcpy(to + i * element, from + i * step, element);
      }
    });
  });
  return result;
}

Matrix repeat_blocks(const Matrix& x, Index block, Index times) {
  Matrix result = x.like(x.rows(), x.cols() * times);
  if (x.device() != nullptr) {
    return copy_on_device(result, TensorView::from_strides(x, {x.rows(), x.cols() / block, times, block},
                                                           {x.stride(), block, 0, 1}));
  }
  with_constant_size(x.element_bytes(), [&](auto element) {
    for_each_row(result, [&, block, times](Index r) {
      for (Index first = 0; first < x.cols(); first += block) {
        const std::byte* __restrict from = x.at(r, first);
        std::byte* __restrict to = result.at(r, first * times);
        if (block == 1) {
          for (Index i = 0; i < times; ++i) std::memcpy(to + i * element, from, element);
        } else {
          for (Index i = 0; i < times; ++i) std::memcpy(to + i * block * element, from, block * element);
        }
      }
    });
  });
  return result;
}

Matrix swap_column_pairs(const Matrix& x, Index distance) {
  Matrix result = x.like(x.rows(), x.cols());
  if (x.device() != nullptr) {
    return copy_on_device(result,
                          TensorView::from_strides(x, {x.rows(), x.cols() / (2 * distance), 2, distance},
                                                   {x.stride(), 2 * distance, -distance, 1}, distance));
  }
  const Index row_bytes = x.cols() * x.element_bytes();
  const Index half_bytes = distance * x.element_bytes();
  for_each_row(result, [&](Index r) {
    const std::byte* __restrict from = x.at(r);
    std::byte* __restrict to = result.at(r);
    Index offset = 0;
    if (half_bytes == 2) {
      using Pairs [[gnu::vector_size(16)]] = std::uint32_t;
      for (const Index end = row_bytes - 16; offset <= end; offset += 16) {
        Pairs pairs;
        std::memcpy(&pairs, from + offset, sizeof pairs);
        pairs = pairs << 16 | pairs >> 16;
        std::memcpy(to + offset, &pairs, sizeof pairs);
      }
    }
    for (; offset < row_bytes; offset += 2 * half_bytes) {
      std::memcpy(to + offset, from + offset + half_bytes, half_bytes);
      std::memcpy(to + offset + half_bytes, from + offset, half_bytes);
    }
  });
  return result;
}

Matrix gather_columns(const Matrix& x, std::span<const Index> cols) {
  if (cols.empty()) return x;
  Matrix result = x.like(x.rows(), std::ssize(cols));
  for (Index r = 0; r < x.rows(); ++r) {
    for (Index c = 0; c < result.cols(); ++c)
      std::memcpy(result.at(r, c), x.at(r, cols[c]), x.element_bytes());
  }
  return result;
}

Matrix remap_key_range(const Matrix& x, Range from, Range to) {
  if (from == to) return x;
  const Index heads = x.cols() / from.size();
  const Range common = from.within(to);
  Matrix result = x.like(x.rows(), heads * to.size());
  if (common != to) result.fill_zero();
  for (Index h = 0; h < heads && common.size() > 0; ++h) {
    result.slice_cols(common.shifted(h * to.size() - to.begin))
        .copy_from(x.slice_cols(common.shifted(h * from.size() - from.begin)));
  }
  return result;
}

}  // namespace ulpgate
