#include "ulpgate/matrix.h"

#include <sys/mman.h>

#include <cassert>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <new>

#include "core/device.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#endif

namespace ulpgate {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kHugePage = 2 << 20;

// Aligns by hand: memalign would keep the allocator from reusing the blocks of one forward pass.
std::shared_ptr<void> allocate(std::size_t bytes) {
  // Once glibc has freed a block this large, it keeps smaller ones for reuse, rather than returning their
  // pages to the system after each operator: see M_MMAP_THRESHOLD in mallopt(3).
  [[maybe_unused]] static const bool is_primed = [] {
    void* volatile large = std::malloc(8 * kHugePage);
    std::free(large);
    return true;
  }();
  const std::size_t alignment = bytes >= 4 * kHugePage ? kHugePage : kCacheLine;
  std::size_t room = bytes + alignment;
  void* block = std::malloc(room);
  if (block == nullptr) throw std::bad_alloc();
  std::shared_ptr<void> owner(block, std::free);
  std::align(alignment, bytes, block, room);
  if (alignment == kHugePage) madvise(block, bytes, MADV_HUGEPAGE);
#if __has_include(<sanitizer/asan_interface.h>)
  ASAN_POISON_MEMORY_REGION(static_cast<std::byte*>(block) + bytes, room - bytes);
#endif
  return {std::move(owner), block};
}

// As integers, magnitudes keep their order, and NaNs come after infinity.
template <typename Bits>
double largest_by_bits(const Matrix& matrix) {
  Bits largest = 0;
  for (Index r = 0; r < matrix.rows(); ++r) {
    const std::byte* elements = matrix.at(r);
    for (Index c = 0, cols = matrix.cols(); c < cols; ++c) {
      Bits bits;
      std::memcpy(&bits, elements + c * sizeof bits, sizeof bits);
      largest = std::max(largest, static_cast<Bits>(bits & std::numeric_limits<Bits>::max()));
    }
  }
  return decode(matrix.format(), largest);
}

}  // namespace

Matrix::Matrix(Format format, Index element_bytes, Index rows, Index cols, const Device* device)
    : format_(format),
      element_bytes_(element_bytes),
      rows_(rows),
      cols_(cols),
      stride_(cols),
      device_(device) {
  std::shared_ptr<void> block = device != nullptr ? device->allocate(bytes()) : allocate(bytes());
  elements_ = static_cast<std::byte*>(block.get());
  owner_ = std::move(block);
}

Matrix::Matrix(Format format, Index rows, Index cols, const Device* device)
    : Matrix(format, get_storage(format).byte_count, rows, cols, device) {}

Matrix Matrix::opaque(Index element_bytes, Index rows, Index cols) {
  return {Format::opaque, element_bytes, rows, cols, nullptr};
}

Matrix Matrix::zeros(Format format, Index rows, Index cols) {
  Matrix result(format, rows, cols);
  result.fill_zero();
  return result;
}

Matrix Matrix::of(Format format, std::span<const double> values, Index rows) {
  const Index cols = std::ssize(values) / rows;
  return generate(format, rows, cols, [&](Index r, Index c) { return values[r * cols + c]; });
}

Matrix Matrix::view(Format format, Index rows, Index cols, const void* elements,
                    std::shared_ptr<const void> owner) {
  return view(format, rows, cols, elements, std::move(owner), get_storage(format).byte_count);
}

Matrix Matrix::view(Format format, Index rows, Index cols, const void* elements,
                    std::shared_ptr<const void> owner, Index element_bytes, const Device* device) {
  Matrix result;
  result.format_ = format;
  result.element_bytes_ = element_bytes;
  result.rows_ = rows;
  result.cols_ = result.stride_ = cols;
  result.elements_ = static_cast<std::byte*>(const_cast<void*>(elements));
  result.device_ = device;
  result.owner_ = std::move(owner);
  return result;
}

void Matrix::set(Index row, Index col, double value) const {
  const std::uint64_t bits = encode(format_, value);
  if (element_bytes_ == 2) {
    *at<std::uint16_t>(row, col) = static_cast<std::uint16_t>(bits);
  } else if (element_bytes_ == 4) {
    *at<float>(row, col) = std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  } else if (format_ == Format::fp64) {
    *at<double>(row, col) = std::bit_cast<double>(bits);
  } else if (format_ == Format::int64) {
    *at<std::int64_t>(row, col) = static_cast<std::int64_t>(bits);
  } else {
    *at<std::uint8_t>(row, col) = static_cast<std::uint8_t>(bits);
  }
}

std::vector<double> Matrix::values(Index row, Range cols) const {
  std::vector<double> result(cols.size());
  read(row, cols, result.data());
  return result;
}

Matrix Matrix::slice_rows(Range rows) const {
  assert(rows.begin >= 0 && rows.end <= rows_);
  Matrix result = *this;
  result.elements_ = at(rows.begin);
  result.rows_ = rows.size();
  return result;
}

Matrix Matrix::slice_cols(Range cols) const {
  assert(cols.begin >= 0 && cols.end <= cols_);
  Matrix result = *this;
  result.elements_ = at(0, cols.begin);
  result.cols_ = cols.size();
  return result;
}

Matrix Matrix::reshaped(Index rows, Index cols) const {
  assert(rows * cols == size());
  if (rows == rows_ && cols == cols_) return *this;
  Matrix result = is_contiguous() ? *this : clone();
  result.rows_ = rows;
  result.cols_ = result.stride_ = cols;
  return result;
}

Matrix Matrix::like(Index rows, Index cols) const { return {format_, element_bytes_, rows, cols, device_}; }

Matrix Matrix::clone() const {
  Matrix result = like(rows_, cols_);
  result.copy_from(*this);
  return result;
}

Matrix Matrix::to(const Device* device) const {
  if (device == device_) return *this;
  if (device != nullptr && device_ != nullptr) return to_host().to(device);
  Matrix result(format_, element_bytes_, rows_, cols_, device);
  if (empty()) return result;
  const Matrix source = is_contiguous() ? *this : clone();
  const auto byte_count = static_cast<std::size_t>(bytes());
  if (device != nullptr) {
    device->upload({source.elements_, byte_count}, result.elements_);
  } else {
    device_->download(source.elements_, {result.elements_, byte_count});
  }
  return result;
}

void Matrix::copy_from(const Matrix& source) const {
  if (empty()) return;
  if (source.device_ != device_) return copy_from(source.to(device_));
  if (device_ != nullptr)
    return device_->copy(TensorView::from_strides(source, {rows_, cols_}, {source.stride_, 1}), *this);
  for (Index r = 0; r < rows_; ++r) std::memcpy(at(r), source.at(r), cols_ * element_bytes_);
}

void Matrix::fill_zero() const {
  if (empty()) return;
  if (device_ != nullptr) return device_->copy({format_, {size()}, {0}}, *this);
  for (Index r = 0; r < rows_; ++r) std::memset(at(r), 0, cols_ * element_bytes_);
}

double get_max_magnitude(const Matrix& matrix) {
  if (matrix.element_bytes() == 2) return largest_by_bits<std::int16_t>(matrix);
  return matrix.element_bytes() == 4 ? largest_by_bits<std::int32_t>(matrix)
                                     : largest_by_bits<std::int64_t>(matrix);
}

Matrix canonicalize_nans(const Matrix& matrix) {
  if (!std::isnan(get_max_magnitude(matrix))) return matrix.is_contiguous() ? matrix : matrix.clone();
  return Matrix::generate(matrix.format(), matrix.rows(), matrix.cols(),
                          [&](Index r, Index c) { return matrix.get(r, c); });
}

}  // namespace ulpgate
