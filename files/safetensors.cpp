#include "files/safetensors.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "files/byte_reader.h"
#include "files/json.h"
#include "files/strided.h"

namespace ulpgate {
namespace {

constexpr Index kLengthBytes = 8;
constexpr std::size_t kMaxBadEntryCount = 1000;  // after which the header is not worth reading
constexpr Index kMaxCount = Index{1} << 50;      // of elements or bytes, so that no product overflows

Shape read_counts(const Json& entry, const char* key) {
  const auto is_count = [](const Json& item) {
    return item.is_number_unsigned() && item.get<std::uint64_t>() <= kMaxCount;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_count)) {
    fail("{} must be a list of whole numbers up to 2^50", key);
  }
  return list->get<Shape>();
}

Declared parse_entry(const std::string& name, const Json& entry) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string()) fail("has no dtype");
  const auto dtype = entry["dtype"].get<std::string>();
  const std::optional<Index> bits = get_dtype_bits(dtype);
  if (!bits || dtype == "C128") fail("has the unknown dtype {}", format_excerpt(entry["dtype"]));
  const Shape shape = read_counts(entry, "shape");
  const Shape offsets = read_counts(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) fail("data_offsets must be a start and an end");
  check_shape(shape, name);
  const Index needed = ceil_div(count_elements(shape) * *bits, 8);
  if (needed != offsets[1] - offsets[0]) {
    fail("{} {} needs {} bytes, but its offsets span {}", dtype, describe(shape), needed,
         offsets[1] - offsets[0]);
  }
  return {name, dtype, shape, {offsets[0], offsets[1]}};
}

}  // namespace

Container read_safetensors(const MappedFile& file, Problems& problems) {
  Container container;
  Json header;
  std::vector<std::string> duplicates;
  bool has_bare_literal = false;
  ByteReader in(file.text());
  const auto reject = [&](std::string subject, std::string message) {
    container.loader_problems.push_back(
        {"safetensors-header", file.path(), std::move(subject), std::move(message)});
  };
  try {
    const auto header_bytes = in.read<std::uint64_t>();
    if (header_bytes > kMaxTextBytes)
      fail("is not a safetensors file: it declares a header of over {} bytes", kMaxTextBytes);
    const std::string_view text = in.take(header_bytes);
    header = parse_json(text, "header", kMaxJsonItemCount, &duplicates);
    if (text.starts_with(kByteOrderMark)) reject("", "has a byte-order mark at the start of its header");
    has_bare_literal = (text.contains("NaN") || text.contains("Infinity")) && !Json::accept(text);
    if (!header.is_object()) fail("header: is not a JSON object");
  } catch (const EndOfBytes& end) {
    problems.push_back(make_truncation_problem(file, end.needed));
    return container;
  } catch (const Error& error) {
    problems.push_back({"header", file.path(), "", error.what()});
    return container;
  }
  for (const std::string& name : duplicates)
    problems.push_back({"duplicate-name", file.path(), name, "is in the header twice"});
  std::vector<Declared> declared;
  for (const auto& [name, entry] : header.items()) {
    try {
      if (name != "__metadata__") {
        declared.push_back(parse_entry(name, entry));
        continue;
      }
      if (!entry.is_object() && !entry.is_null())
        reject(name, format_text("is {}; expected an object", format_excerpt(entry)));
      for (const auto& [key, value] : entry.items()) {
        if (value.is_string()) container.metadata[key] = value.get<std::string>();
        if (!value.is_string() && entry.is_object())
          reject(name,
                 format_text("has {} for {}; expected a string", format_excerpt(value), format_excerpt(key)));
      }
    } catch (const Error& error) {
      problems.push_back(to_problem("header", file.path(), name, error));
      container.lost.insert(name);
    }
    if (container.lost.size() > kMaxBadEntryCount) return {};
  }
  if (has_bare_literal && container.loader_problems.empty())
    reject("", "has a bare NaN or Infinity in its header");
  place_tensors(file, in.position(), std::move(declared), 0, container, problems);
  return container;
}

Tensors read_safetensors(const std::filesystem::path& path, Metadata* metadata) {
  Problems problems;
  Container container = read_safetensors(MappedFile(path), problems);
  fail_on_first(problems);
  if (metadata != nullptr) *metadata = std::move(container.metadata);
  return std::move(container.tensors);
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::vector<Tensor> layout,
                                     const Metadata& metadata)
    : file_(path) {
  // Widest elements first, so that every tensor is aligned with no gap.
  std::stable_sort(layout.begin(), layout.end(), [](const Tensor& a, const Tensor& b) {
    return get_dtype_bits(a.dtype) > get_dtype_bits(b.dtype);
  });
  Json header = Json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  Index data_bytes = 0;
  for (const Tensor& tensor : layout) {
    starts_[tensor.name] = data_bytes;
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {data_bytes, data_bytes + tensor.bytes()}}};
    data_bytes += tensor.bytes();
  }
  constexpr Index kAlignment = 64;
  std::string text = std::string(kLengthBytes, ' ') + header.dump();
  text.resize(ceil_div(std::ssize(text), kAlignment) * kAlignment, ' ');
  const Index header_bytes = std::ssize(text) - kLengthBytes;
  std::memcpy(text.data(), &header_bytes, kLengthBytes);
  for (auto& [name, start] : starts_) start += std::ssize(text);
  file_.require_space(std::ssize(text) + data_bytes);
  file_.write(text);
}

void SafetensorsWriter::write(const std::string& name, Index offset, std::span<const std::byte> bytes) const {
  file_.write(starts_.at(name) + offset, bytes);
}

void write_safetensors(const std::filesystem::path& path, const Tensors& tensors, const Metadata& metadata,
                       const Progress& progress) {
  constexpr Index kBlockBytes = 16 << 20;
  std::vector<Tensor> layout;
  double total = 0;
  for (const auto& [name, tensor] : tensors) {
    layout.push_back(tensor);
    layout.back().name = name;
    total += static_cast<double>(tensor.bytes());
  }
  SafetensorsWriter writer(path, layout, metadata);
  double written = 0;
  for (const Tensor& tensor : layout) {
    for_each_block({0, tensor.bytes()}, kBlockBytes, [&](Range bytes) {
      progress(tensor.name, written / total);
      writer.write(tensor.name, bytes.begin, tensor.fetch(bytes).span);
      written += static_cast<double>(bytes.size());
    });
  }
  writer.commit();
}

}  // namespace ulpgate
