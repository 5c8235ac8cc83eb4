#include "files/gguf.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "files/byte_reader.h"
#include "files/quantized/gguf_blocks.h"
#include "files/strided.h"

namespace ulpgate {
namespace {

constexpr std::uint64_t kMaxEntryCount = 1 << 18;   // keys, or tensors
constexpr std::uint64_t kMaxStringCount = 1 << 24;  // in one array

std::string_view read_string(ByteReader& in) { return in.take(in.read<std::uint64_t>()); }

struct ValueType {
  std::string_view name;
  std::uint64_t bytes;
  Json (*read)(ByteReader& in);
};

template <typename Number>
constexpr ValueType make_number_type(std::string_view name) {
  return {name, sizeof(Number), [](ByteReader& in) { return Json(in.read<Number>()); }};
}

Json read_short_string(ByteReader& in) {
  constexpr std::size_t kMaxKeptLength = 256;
  const std::string_view text = read_string(in);
  return text.size() > kMaxKeptLength ? Json() : Json(text);
}

// By their codes.
constexpr std::uint32_t kArrayCode = 9;
constexpr std::array kValueTypes = {
    make_number_type<std::uint8_t>("UINT8"),
    make_number_type<std::int8_t>("INT8"),
    make_number_type<std::uint16_t>("UINT16"),
    make_number_type<std::int16_t>("INT16"),
    make_number_type<std::uint32_t>("UINT32"),
    make_number_type<std::int32_t>("INT32"),
    make_number_type<float>("FLOAT32"),
    ValueType{"BOOL", 1, [](ByteReader& in) { return Json(in.read<std::uint8_t>() != 0); }},
    ValueType{"STRING", 0, read_short_string},
    ValueType{"ARRAY", 0, nullptr},
    make_number_type<std::uint64_t>("UINT64"),
    make_number_type<std::int64_t>("INT64"),
    make_number_type<double>("FLOAT64")};

std::string read_name(ByteReader& in) {
  constexpr std::size_t kMaxNameLength = 65535;
  const auto length = in.read<std::uint64_t>();
  if (length > kMaxNameLength) fail("declares a name of {} bytes", length);
  return std::string(in.take(length));
}

class GgufReader {
 public:
  GgufReader(const MappedFile& file, Problems& problems)
      : file_(file), in_(file.text()), problems_(problems) {}

  Container read(std::shared_ptr<GgufHeader>& first_header) && {
    in_.take(4);
    const auto version = in_.read<std::uint32_t>();
    if (version == std::byteswap(2U) || version == std::byteswap(3U)) {
      problems_.push_back(make_unsupported_problem(file_, "a big-endian GGUF file"));
      return {};
    }
    if (version != 2 && version != 3) fail("is GGUF version {}; expected 2 or 3", version);
    const auto tensor_count = in_.read<std::uint64_t>();
    const auto key_count = in_.read<std::uint64_t>();
    if (std::max(tensor_count, key_count) > kMaxEntryCount)
      fail("declares {} tensors and {} keys; the limit is {}", tensor_count, key_count, kMaxEntryCount);
    for (std::uint64_t i = 0; i < key_count; ++i) read_field();
    const Index alignment = read_alignment();
    for (std::uint64_t i = 0; i < tensor_count; ++i) read_tensor_info(alignment);

    const std::size_t known_count = problems_.size();
    place_tensors(file_, ceil_div(in_.position(), alignment) * alignment, declared_,
                  container_.lost.empty() ? alignment - 1 : file_.size(), container_, problems_);
    if (misplaced_ && problems_.size() == known_count && container_.lost.empty())
      container_.loader_problems.push_back(*misplaced_);

    if (const Json part = values_.value("split.no", Json()); part.is_number())
      container_.metadata["split.no"] = part.dump();
    if (!first_header) first_header = std::make_shared<GgufHeader>(file_, std::move(fields_));
    if (!first_header->values) first_header->values = std::make_shared<Json>(std::move(values_));
    for (const Declared& entry : declared_) first_header->tensors.emplace(entry.name, entry);
    const bool is_calibrated = first_header->fields.contains("quantize.imatrix.file");
    for (auto& [name, tensor] : container_.tensors)
      tensor = decode_gguf_blocks(tensor, *types_.at(tensor.dtype), is_calibrated);
    return std::move(container_);
  }

 private:
  void reject(std::string subject, std::string message) {
    container_.loader_problems.push_back(
        {"gguf-layout", file_.path(), std::move(subject), std::move(message)});
  }

  void read_field() {
    const std::string key = read_name(in_);
    auto code = in_.read<std::uint32_t>();
    const bool is_array = code == kArrayCode;
    if (is_array) code = in_.read<std::uint32_t>();
    if (code >= kValueTypes.size() || code == kArrayCode)
      fail("{}: has values of type {}; expected numbers or strings", key, code);
    const ValueType& type = kValueTypes[code];
    const std::uint64_t count = is_array ? in_.read<std::uint64_t>() : 1;
    if (count > (type.bytes == 0 ? kMaxStringCount : 1ULL << 50)) fail("{}: declares {} items", key, count);

    const Index start = in_.position();
    if (!is_array) {
      if (Json value = type.read(in_); !value.is_null()) values_[key] = std::move(value);
    } else {
      for (std::uint64_t i = 0; type.bytes == 0 && i < count; ++i) read_string(in_);
      in_.take(count * type.bytes);
    }
    const GgufField field{type.name, is_array, static_cast<Index>(count),
                          file_.text().substr(start, in_.position() - start)};
    if (!fields_.insert_or_assign(key, field).second)
      container_.loader_problems.push_back({"duplicate-name", file_.path(), key, "is in the header twice"});
    if (key.empty() || key.contains('\0')) reject("", "has a key that is empty or contains NUL");
  }

  Index read_alignment() {
    constexpr const char* kKey = "general.alignment";
    const Json alignment = values_.value(kKey, Json(32U));
    if (!alignment.is_number_integer() || alignment < 1 || alignment > 1 << 30)
      fail("{}: is {}", kKey, format_excerpt(alignment));
    if (!std::has_single_bit(alignment.get<std::uint32_t>()))
      reject(kKey, format_text("is {}; expected a power of two", alignment.dump()));
    return alignment.get<Index>();
  }

  void read_tensor_info(Index alignment) {
    constexpr std::size_t kMaxLoadedNameLength = 63;
    constexpr std::uint32_t kMaxLoadedAxisCount = 4;
    Declared entry{read_name(in_), {}, {}, {}};
    const auto axis_count = in_.read<std::uint32_t>();
    if (axis_count > 8) fail("{}: declares {} axes", entry.name, axis_count);
    for (std::uint32_t axis = 0; axis < axis_count; ++axis)
      entry.shape.insert(entry.shape.begin(), in_.read<Index>());
    check_shape(entry.shape, entry.name);
    const auto code = in_.read<std::uint32_t>();
    const auto offset = in_.read<std::uint64_t>();
    if (offset > 1ULL << 50) fail("{}: declares the offset {}", entry.name, offset);
    if (!names_.insert(entry.name).second)
      problems_.push_back({"duplicate-name", file_.path(), entry.name, "is in the header twice"});
    if (entry.name.size() > kMaxLoadedNameLength)
      reject(entry.name,
             format_text("has a name of {} bytes; the limit is {}", entry.name.size(), kMaxLoadedNameLength));
    if (axis_count > kMaxLoadedAxisCount)
      reject(entry.name, format_text("has {} axes; the limit is {}", axis_count, kMaxLoadedAxisCount));

    const GgufType* type = find_gguf_type(code);
    const Index width = entry.shape.empty() ? 1 : entry.shape.back();
    if (type == nullptr || width % type->block_size != 0) {
      problems_.push_back({"header", file_.path(), entry.name,
                           type == nullptr ? format_text("has type {}, which is not a ggml type", code)
                                           : format_text("has rows of {} values; {} needs a multiple of {}",
                                                         width, type->name, type->block_size)});
      container_.lost.insert(entry.name);
      return;
    }
    entry.dtype = type->name;
    types_[entry.dtype] = type;
    entry.bytes = Range{0, count_elements(entry.shape) / type->block_size * type->block_bytes}.shifted(
        static_cast<Index>(offset));
    // ggml requires the data in the order of the header, with only padding between.
    const Index expected =
        declared_.empty() ? 0 : ceil_div(declared_.back().bytes.end, alignment) * alignment;
    if (entry.bytes.begin != expected && !misplaced_) {
      misplaced_ = {
          "gguf-layout", file_.path(), entry.name,
          format_text("has offset {}; expected {}, after the tensor listed before it", offset, expected)};
    }
    declared_.push_back(std::move(entry));
  }

  const MappedFile& file_;
  ByteReader in_;
  Problems& problems_;
  Container container_;
  decltype(GgufHeader::fields) fields_;
  Json values_ = Json::object();
  std::vector<Declared> declared_;
  std::set<std::string> names_;
  std::map<std::string, const GgufType*> types_;
  std::optional<Problem> misplaced_;
};

}  // namespace

std::vector<std::string_view> GgufField::list_strings() const {
  std::vector<std::string_view> strings;
  for (ByteReader in(bytes); std::ssize(strings) < count;) strings.push_back(read_string(in));
  return strings;
}

std::string GgufHeader::get_architecture() const {
  const Json name = values->value("general.architecture", Json());
  return name.is_string() ? name.get<std::string>() : "";
}

Json GgufHeader::get_parameter(std::string_view key) const {
  return values->value(format_text("{}.{}", get_architecture(), key), Json());
}

Index GgufHeader::count_vocabulary_rows() const {
  for (const char* name : {"token_embd.weight", "output.weight"}) {
    const auto found = tensors.find(name);
    if (found != tensors.end() && found->second.shape.size() > 1) return found->second.shape.end()[-2];
  }
  return 1;
}

Container read_gguf(const MappedFile& file, std::shared_ptr<GgufHeader>& header, Problems& problems) {
  try {
    return GgufReader(file, problems).read(header);
  } catch (const EndOfBytes& end) {
    problems.push_back(make_truncation_problem(file, end.needed));
  } catch (const Error& error) {
    problems.push_back({"header", file.path(), "", error.what()});
  }
  return {};
}

std::vector<std::filesystem::path> list_gguf_parts(const std::filesystem::path& path) {
  constexpr int kMaxPartCount = 65535;
  const std::string name = path.string();
  const std::size_t stem_length =
      name.size() - std::min(name.size(), std::string_view("-00001-of-00005.gguf").size());
  int count = 0;
  if (matches_any(std::array<std::string, 1>{"-[0-9][0-9][0-9][0-9][0-9]-of-?????.gguf"},
                  name.substr(stem_length)))
    std::from_chars(&name[name.size() - 10], &name[name.size() - 5], count);
  if (count < 1 || count > kMaxPartCount) return {path};
  std::vector<std::filesystem::path> parts;
  for (int i = 1; i <= count; ++i)
    parts.emplace_back(format_text("{}-{:05}-of-{:05}.gguf", name.substr(0, stem_length), i, count));
  return parts;
}

Json translate_gguf_parameters(const GgufHeader& header) {
  Json config = Json::object();
  for (const auto& [key, field] : {std::pair("block_count", "num_hidden_layers"),
                                   {"embedding_length", "hidden_size"},
                                   {"feed_forward_length", "intermediate_size"},
                                   {"attention.head_count", "num_attention_heads"},
                                   {"attention.head_count_kv", "num_key_value_heads"},
                                   {"attention.key_length", "head_dim"},
                                   {"attention.layer_norm_epsilon", "layer_norm_epsilon"},
                                   {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
                                   {"rope.freq_base", "rope_theta"}}) {
    if (Json value = header.get_parameter(key); !value.is_null()) config[field] = std::move(value);
  }
  return config;
}

std::string map_gguf_decoder_name(std::string_view name) {
  static const std::map<std::string_view, std::string_view> modules = {
      {"token_embd", "model.embed_tokens"},
      {"output_norm", "model.norm"},
      {"output", "lm_head"},
      {"attn_norm", "input_layernorm"},
      {"attn_q", "self_attn.q_proj"},
      {"attn_k", "self_attn.k_proj"},
      {"attn_v", "self_attn.v_proj"},
      {"attn_output", "self_attn.o_proj"},
      {"attn_q_norm", "self_attn.q_norm"},
      {"attn_k_norm", "self_attn.k_norm"},
      {"ffn_norm", "post_attention_layernorm"},
      {"ffn_gate", "mlp.gate_proj"},
      {"ffn_up", "mlp.up_proj"},
      {"ffn_down", "mlp.down_proj"}};
  const std::optional<LayerName> layer = split_layer_name(name);
  const std::string_view rest = layer ? layer->rest : name;
  const std::size_t dot = rest.rfind('.');
  const auto module = modules.find(rest.substr(0, dot));
  if (module == modules.end() || dot == std::string_view::npos || (layer && layer->stack != "blk")) return "";
  return format_text("{}{}{}", layer ? format_text("model.layers.{}.", layer->index) : "", module->second,
                     rest.substr(dot));
}

}  // namespace ulpgate
