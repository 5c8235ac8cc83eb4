#include "files/npy.h"

#include <charconv>
#include <cstring>

#include "core/error.h"
#include "core/text.h"
#include "files/strided.h"
#include "files/zip_archive.h"

namespace ulpgate {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// The header is a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
std::string_view get_value(std::string_view header, std::string_view key, std::string_view closers,
                           const std::string& origin) {
  const std::size_t name = header.find(format_text("'{}':", key));
  const std::size_t start =
      name == std::string_view::npos ? name : header.find_first_not_of(" '(", name + key.size() + 3);
  if (start == std::string_view::npos) fail("{}: the .npy header has no {}", origin, key);
  return header.substr(start, header.find_first_of(closers, start) - start);
}

// Empty unless it is a little-endian number.
std::string get_dtype(std::string_view descr) {
  // ml_dtypes saves bf16 as two bytes of no type.
  static const std::map<std::string_view, std::string> dtypes = {
      {"f2", "F16"}, {"f4", "F32"}, {"f8", "F64"}, {"V2", "BF16"}, {"i1", "I8"},
      {"i2", "I16"}, {"i4", "I32"}, {"i8", "I64"}, {"u1", "U8"},   {"u2", "U16"},
      {"u4", "U32"}, {"u8", "U64"}, {"b1", "BOOL"}};
  const auto found = descr.find_first_of("<|=") == 0 ? dtypes.find(descr.substr(1)) : dtypes.end();
  return found == dtypes.end() ? "" : found->second;
}

Shape get_shape(std::string_view text, const std::string& origin) {
  Shape shape;
  for (std::size_t i = text.find_first_not_of(", "); i != std::string_view::npos;
       i = text.find_first_not_of(", ", i)) {
    const auto [end, error] =
        std::from_chars(text.data() + i, text.data() + text.size(), shape.emplace_back());
    if (error != std::errc()) fail("{}: the .npy header's shape is not a list of numbers", origin);
    i = end - text.data();
  }
  check_shape(shape, origin);
  return shape;
}

Tensor parse_npy(const Tensor& contents, const std::string& name) {
  constexpr Index kMaxHeaderBytes = 1 << 16;
  const std::string origin = contents.file + ": " + name;
  const Bytes start = contents.fetch({0, std::min(contents.bytes(), kMaxHeaderBytes)});
  const std::string_view text = view_text(start);
  if (text.size() < 12 || !text.starts_with(kMagic)) fail("{}: is not an .npy array", origin);
  const Index length_bytes = text[6] == 1 ? 2 : 4;
  Index length = 0;
  std::memcpy(&length, &text[8], length_bytes);
  const Index data_start = 8 + length_bytes + length;
  if (data_start > std::ssize(text))
    fail("{}: the .npy header is truncated, or over {} bytes long", origin, kMaxHeaderBytes);

  std::string header(text.substr(8 + length_bytes, length));
  std::ranges::replace(header, '"', '\'');
  const Shape shape = get_shape(get_value(header, "shape", ")", origin), origin);
  const std::string descr(get_value(header, "descr", "'", origin).substr(0, 20));
  // A dump may hold other things too, such as its prompt, so only reading one is an error.
  if (get_dtype(descr).empty()) {
    return {name, "'" + descr + "'", shape, contents.file, [=](Range) -> Bytes {
              fail("{}: has the dtype '{}', but only little-endian numbers can be read", origin, descr);
            }};
  }
  Shape strides = get_row_major_strides(shape);
  if (get_value(header, "fortran_order", ",}", origin) == "True") {
    strides = get_row_major_strides({shape.rbegin(), shape.rend()});
    std::reverse(strides.begin(), strides.end());
  }
  const Tensor data = view_tensor_at(contents, data_start, name, "U8", {contents.bytes() - data_start});
  return make_strided_view(data, name, get_dtype(descr), shape, strides, 0);
}

}  // namespace

Tensor read_npy(const MappedFile& file, const std::string& name) {
  return parse_npy(file.tensor(name, "U8", {file.size()}, 0), name);
}

Tensors read_npz(const MappedFile& file) {
  Tensors arrays;
  for (const auto& [member, contents] : read_zip(file)) {
    if (!member.ends_with(".npy")) continue;
    const std::string name = member.substr(0, member.size() - 4);
    arrays[name] = parse_npy(contents, name);
  }
  return arrays;
}

}  // namespace ulpgate
