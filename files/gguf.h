#pragma once

#include <filesystem>

#include "files/container.h"
#include "files/json.h"

namespace ulpgate {

// A key's value, as the file has it.
struct GgufField {
  std::string_view type;  // such as "UINT32"; of an array, that of its items
  bool is_array = false;
  Index count = 1;
  std::string_view bytes = {};

  // For a field of strings.
  [[nodiscard]] std::vector<std::string_view> list_strings() const;
};

struct GgufHeader {
  MappedFile file;  // owns the fields' bytes
  std::map<std::string, GgufField, std::less<>> fields = {};
  std::map<std::string, Declared, std::less<>> tensors = {};  // of all parts, readable or not
  std::shared_ptr<const Json> values = {};  // the fields that are not arrays or long strings

  [[nodiscard]] std::string get_architecture() const;
  // The value of "ARCHITECTURE.key"; null if it has none.
  [[nodiscard]] Json get_parameter(std::string_view key) const;
  // Of the embedding, or else of the head; 1 if it has neither.
  [[nodiscard]] Index count_vocabulary_rows() const;
};

// Shapes are turned to row-major order, and blocks are decoded. `header` is that of a split model's first
// part, which gains the tensors of each later one; it must be null for that part.
Container read_gguf(const MappedFile& file, std::shared_ptr<GgufHeader>& header, Problems& problems);

// The parts of a split model, if the name is like NAME-00002-of-00005.gguf; otherwise the path alone.
std::vector<std::filesystem::path> list_gguf_parts(const std::filesystem::path& path);

// The parameters that GGUF and Transformers both have, under Transformers' names.
Json translate_gguf_parameters(const GgufHeader& header);

// Transformers' name for a tensor that has one of GGUF's standard names for decoders; otherwise empty.
std::string map_gguf_decoder_name(std::string_view name);

}  // namespace ulpgate
