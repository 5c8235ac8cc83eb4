#include "files/strided.h"

#include <cstring>

#include "core/error.h"

namespace ulpgate {

void check_shape(const Shape& shape, std::string_view origin) {
  constexpr std::size_t kMaxAxisCount = 16;
  if (shape.size() > kMaxAxisCount) fail("{}: has more than {} axes", origin, kMaxAxisCount);
  double volume = 1;
  for (const Index extent : shape)
    volume *= extent < 0 ? kInfinity : static_cast<double>(std::max<Index>(extent, 1));
  if (volume > 0x1p50) fail("{}: has the shape {}, but the limit is 2^50 elements", origin, describe(shape));
}

Tensor view_tensor_at(const Tensor& storage, Index first, std::string name, std::string dtype, Shape shape) {
  return {std::move(name), std::move(dtype), std::move(shape), storage.file,
          [fetch = storage.fetch, first](Range bytes) { return fetch(bytes.shifted(first)); }};
}

Tensor make_strided_view(const Tensor& storage, std::string name, std::string dtype, Shape shape,
                         const Shape& strides, Index offset) {
  const std::string origin = storage.file + ": " + name;
  check_shape(shape, origin);
  if (strides.size() != shape.size())
    fail("{}: has {} axes, but {} strides", origin, shape.size(), strides.size());
  const Index element = ceil_div(get_dtype_bits(dtype).value_or(8), 8);
  const Shape contiguous = get_row_major_strides(shape);
  bool is_contiguous = true;
  double reach = offset < 0 ? kInfinity : static_cast<double>(offset) + 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    is_contiguous = is_contiguous && (shape[axis] == 1 || strides[axis] == contiguous[axis]);
    if (shape[axis] > 1)
      reach += strides[axis] < 0 ? kInfinity
                                 : static_cast<double>(strides[axis]) * static_cast<double>(shape[axis] - 1);
  }
  if (count_elements(shape) == 0)
    return view_tensor_at(storage, 0, std::move(name), std::move(dtype), std::move(shape));
  if (reach * static_cast<double>(element) > static_cast<double>(storage.bytes())) {
    fail("{}: is truncated: expected {:.0f} bytes, found {}", origin, reach * static_cast<double>(element),
         storage.bytes());
  }
  // A stride of 0 repeats elements, as an expanded mask does, but not without limit.
  constexpr Index kMaxRepeatedCount = Index{1} << 28;
  if (count_elements(shape) > std::max(kMaxRepeatedCount, storage.bytes()))
    fail("{}: repeats its {} bytes to fill the shape {}", origin, storage.bytes(), describe(shape));

  Tensor view = view_tensor_at(storage, offset * element, std::move(name), std::move(dtype), shape);
  if (is_contiguous) return view;
  view.fetch = [fetch = view.fetch, shape, strides, element,
                span = (static_cast<Index>(reach) - offset) * element](Range bytes) {
    const Bytes source = fetch({0, span});
    const Range elements{bytes.begin / element, ceil_div(bytes.end, element)};
    const auto gathered = std::make_shared<std::vector<std::byte>>(elements.size() * element);
    for (Index i = elements.begin; i < elements.end;) {
      Index from = 0;
      for (Index axis = std::ssize(shape) - 1, rest = i; axis >= 0; rest /= shape[axis--])
        from += rest % shape[axis] * strides[axis];
      for (const Index end = std::min(elements.end, (i / shape.back() + 1) * shape.back()); i < end;
           ++i, from += strides.back()) {
        std::memcpy(&(*gathered)[(i - elements.begin) * element], &source.span[from * element], element);
      }
    }
    return Bytes{std::span(*gathered).subspan(bytes.begin % element, bytes.size()), gathered};
  };
  return view;
}

}  // namespace ulpgate
