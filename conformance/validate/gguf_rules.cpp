#include <nlohmann/json.hpp>
#include <unordered_map>

#include "conformance/validate/inspection.h"
#include "files/gguf.h"

// What llama.cpp's model loader requires of every architecture. A family adds the rules of its own.
namespace ulpgate {
namespace {

struct KeyType {
  std::string pattern;
  std::string_view type;
  enum class Arity : std::uint8_t { scalar, array, by_layer } arity = Arity::scalar;
};

// The loader converts nothing: a key of another type is an error.
const std::vector<KeyType>& list_key_types() {
  using enum KeyType::Arity;
  static const std::vector<KeyType> types = {{"general.architecture", "STRING"},
                                             {"general.name", "STRING"},
                                             {"general.alignment", "UINT32"},
                                             {"split.no", "UINT16"},
                                             {"split.count", "UINT16"},
                                             {"split.tensors.count", "INT32"},
                                             {"tokenizer.ggml.model", "STRING"},
                                             {"tokenizer.ggml.pre", "STRING"},
                                             {"tokenizer.ggml.tokens", "STRING", array},
                                             {"tokenizer.ggml.merges", "STRING", array},
                                             {"tokenizer.ggml.token_type", "INT32", array},
                                             {"tokenizer.ggml.*_token_id", "UINT32"},
                                             {"tokenizer.ggml.add_*", "BOOL"},
                                             {"*.context_length", "UINT32"},
                                             {"*.embedding_length", "UINT32"},
                                             {"*.block_count", "UINT32"},
                                             {"*.vocab_size", "UINT32"},
                                             {"*.feed_forward_length", "UINT32", by_layer},
                                             {"*.attention.head_count", "UINT32", by_layer},
                                             {"*.attention.head_count_kv", "UINT32", by_layer},
                                             {"*.attention.key_length", "UINT32"},
                                             {"*.attention.value_length", "UINT32"},
                                             {"*.attention.sliding_window", "UINT32"},
                                             {"*.attention.layer_norm_*epsilon", "FLOAT32"},
                                             {"*.expert_count", "UINT32"},
                                             {"*.rope.dimension_count", "UINT32"},
                                             {"*.rope.freq_base", "FLOAT32"},
                                             {"*.rope.scaling.type", "STRING"},
                                             {"*.rope.scaling.factor", "FLOAT32"},
                                             {"*.rope.scaling.original_context_length", "UINT32"},
                                             {"*_logit_softcapping", "FLOAT32"},
                                             {"*.wkv.head_size", "UINT32"},
                                             {"*_extra_dim", "UINT32"},
                                             {"*.rescale_every_n_layers", "UINT32"}};
  return types;
}

class GgufCheck {
 public:
  GgufCheck(const Inspection& inspection, Problems& findings)
      : inspection_(inspection), header_(*inspection.checkpoint.gguf), findings_(findings) {}

  void check_key_types() const {
    for (const auto& [key, field] : header_.fields) {
      const auto expected = std::ranges::find_if(
          list_key_types(), [&](const KeyType& type) { return matches_any({&type.pattern, 1}, key); });
      if (expected == list_key_types().end() ||
          (expected->arity == KeyType::Arity::by_layer && field.is_array))
        continue;
      const bool needs_array = expected->arity == KeyType::Arity::array;
      if (field.type != expected->type || field.is_array != needs_array) {
        report(key, format_text("is {}{}; expected {}{}", field.is_array ? "an array of " : "", field.type,
                                needs_array ? "an array of " : "", expected->type));
      }
    }
  }

  // A model's parameters are under its architecture's name.
  void check_architecture() const {
    require_key("general.architecture");
    const std::string architecture = header_.get_architecture();
    for (const auto& [key, field] : header_.fields) {
      const std::string prefix = key.substr(0, key.find('.'));
      if (key == prefix + ".block_count" && !header_.fields.contains(architecture + ".block_count") &&
          !architecture.empty())
        report("general.architecture", format_text("is {}, but the parameters are those of {}",
                                                   format_excerpt(architecture), format_excerpt(prefix)));
    }
  }

  void require_key(const std::string& key) const {
    if (!header_.fields.contains(key)) report(key, "is missing");
  }

  void check_tokenizer() const {
    const Json kind = header_.values->value("tokenizer.ggml.model", Json());
    if (!kind.is_string()) return;
    if (inspection_.family != nullptr &&
        !std::ranges::contains(list_gguf_tokenizers(), kind.get<std::string>()))
      return report("tokenizer.ggml.model", format_text("is {}; expected one of {}", format_excerpt(kind),
                                                        join(list_gguf_tokenizers(), ", ")));
    const bool has_tokens = kind != "none" && kind != "no_vocab";
    const std::string size_key =
        has_tokens ? "tokenizer.ggml.tokens" : header_.get_architecture() + ".vocab_size";
    require_key(size_key);
    if (kind == "gpt2") require_key("tokenizer.ggml.merges");
    const Json stated_size = header_.values->value(size_key, Json());
    if (has_tokens ? !inspection_.vocabulary : !stated_size.is_number_integer()) return;
    const Index token_count =
        has_tokens ? std::ssize(inspection_.vocabulary->tokens) : stated_size.get<Index>();

    if (const Index row_count = header_.count_vocabulary_rows(); row_count > 1 && row_count != token_count) {
      findings_.push_back(
          {"vocabulary-size", header_.file.path(), size_key,
           format_text("gives {} tokens, but the embedding has {} rows", token_count, row_count)});
      return;
    }
    for (const auto& [key, field] : header_.fields) {
      if ((key == "tokenizer.ggml.scores" || key == "tokenizer.ggml.token_type") && field.count < token_count)
        report(key, format_text("has {} entries for {} tokens", field.count, token_count));
      const Json id = header_.values->value(key, Json());
      if (has_tokens && key.starts_with("tokenizer.ggml.") && key.ends_with("_token_id") && id.is_number() &&
          id >= token_count) {
        findings_.push_back({"token-id", header_.file.path(), key,
                             format_text("is {}, but there are {} tokens", format_excerpt(id), token_count)});
      }
    }
    if (has_tokens) check_distinct_tokens();
  }

  // The CPU kernels add and multiply by fp32 operands alone.
  void check_vector_types() const {
    for (const auto& [name, tensor] : header_.tensors) {
      if (tensor.dtype != "F32" &&
          std::ranges::count_if(tensor.shape, [](Index extent) { return extent > 1; }) < 2)
        findings_.push_back({"gguf-tensor-type", header_.file.path(), name,
                             format_text("is a vector in {}, on which llama.cpp aborts", tensor.dtype)});
    }
  }

 private:
  void report(const std::string& key, std::string message) const {
    findings_.push_back({"gguf-key", header_.file.path(), key, std::move(message)});
  }

  void check_distinct_tokens() const {
    std::unordered_map<std::string_view, Index> ids;
    for (const auto& [id, token] : inspection_.vocabulary->tokens) {
      if (const auto [first, is_new] = ids.emplace(token.text, id); !is_new && !token.text.empty())
        return report("tokenizer.ggml.tokens",
                      format_text("has {} at both {} and {}", format_excerpt(token.text), first->second, id));
    }
  }

  const Inspection& inspection_;
  const GgufHeader& header_;
  Problems& findings_;
};

}  // namespace

void check_gguf(const Inspection& inspection, Validation& result) {
  const GgufCheck check(inspection, result.findings);
  const std::string architecture = inspection.checkpoint.gguf->get_architecture();
  check.check_architecture();
  check.check_key_types();
  check.check_tokenizer();
  if (inspection.family == nullptr) {
    result.unchecked.push_back("the keys that llama.cpp requires of " + format_excerpt(architecture));
    return;
  }
  check.require_key(architecture + ".context_length");
  check.require_key("tokenizer.ggml.model");
  check.check_vector_types();
}

}  // namespace ulpgate
