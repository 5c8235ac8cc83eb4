#include "conformance/validate/vocabulary.h"

#include <nlohmann/json.hpp>
#include <ranges>

#include "files/byte_reader.h"
#include "files/gguf.h"
#include "files/weights_files.h"

namespace ulpgate {
namespace {

std::optional<Vocabulary> read_gguf_vocabulary(const GgufHeader& header) {
  const auto find_array = [&](const char* key, std::string_view type) -> const GgufField* {
    const auto field = header.fields.find(key);
    return field != header.fields.end() && field->second.is_array && field->second.type == type
               ? &field->second
               : nullptr;
  };
  const GgufField* tokens = find_array("tokenizer.ggml.tokens", "STRING");
  if (tokens == nullptr) return std::nullopt;
  // Other kinds of tokenizer respell every token.
  const Json kind = header.values->value("tokenizer.ggml.model", Json());
  const bool keeps_spelling = kind != "bert" && kind != "t5";
  const GgufField* types = find_array("tokenizer.ggml.token_type", "INT32");
  ByteReader type_reader(types != nullptr ? types->bytes : "");
  Vocabulary vocabulary{header.file.path(), true};
  for (const auto& [id, text] : std::views::enumerate(tokens->list_strings())) {
    const bool is_normal = types == nullptr || id >= types->count || type_reader.read<std::int32_t>() == 1;
    vocabulary.tokens.emplace_hint(vocabulary.tokens.end(), id,
                                   Vocabulary::Token{std::string(text), is_normal && keeps_spelling});
  }
  if (const GgufField* merges = find_array("tokenizer.ggml.merges", "STRING");
      merges != nullptr && kind == "gpt2")
    vocabulary.merges = std::ranges::to<std::vector<std::string>>(merges->list_strings());
  return vocabulary;
}

// An object from tokens to ids, or a list of tokens with their scores.
void add_tokens(const Json& tokens, bool is_normal, Vocabulary& vocabulary) {
  for (Index index = 0; const auto& [key, value] : tokens.items()) {
    if (value.is_number_integer()) vocabulary.tokens[value.get<Index>()] = {key, is_normal};
    if (value.is_array()) vocabulary.tokens[index++] = {value.at(0).get<std::string>(), is_normal};
  }
}

void read_tokenizer_json(const Json& tokenizer, Vocabulary& vocabulary) {
  const Json& model = tokenizer.at("model");
  add_tokens(model.at("vocab"), true, vocabulary);
  for (const Json& token : tokenizer.value("added_tokens", Json()))
    vocabulary.tokens[token.at("id").get<Index>()] = {token.at("content").get<std::string>(), false};
  // The merges of a SentencePiece model are derived from its scores, in an order that versions differ on.
  if (!model.contains("merges") || model.value("byte_fallback", Json()) == true) return;
  for (const Json& merge : model["merges"])
    vocabulary.merges.push_back(merge.is_string() ? merge.get<std::string>()
                                                  : join(merge.get<std::vector<std::string>>(), " "));
}

void read_tokenizer_config(const Json& config, Vocabulary& vocabulary) {
  const Json end = config.value("eos_token", Json());
  if (!end.is_null()) vocabulary.end_token = (end.is_object() ? end.at("content") : end).get<std::string>();
}

}  // namespace

std::optional<Index> Vocabulary::find_end_id() const {
  const auto token =
      std::ranges::find_if(tokens, [&](const auto& entry) { return entry.second.text == end_token; });
  return end_token.empty() || token == tokens.end() ? std::nullopt : std::optional(token->first);
}

std::optional<Vocabulary> read_vocabulary(const Checkpoint& checkpoint, Problems& problems) {
  constexpr Index kMaxItemCount = 6'000'000;
  if (checkpoint.gguf) return read_gguf_vocabulary(*checkpoint.gguf);
  if (checkpoint.config_is_derived || !checkpoint.config_problems.empty()) return std::nullopt;
  Vocabulary vocabulary;
  const auto read = [&](const char* name, const auto& parse) {
    const std::string path = std::filesystem::path(checkpoint.config_file).replace_filename(name).string();
    if (!is_present(path)) return false;
    try {
      parse(read_json_file(path, kMaxItemCount), vocabulary);
    } catch (const Error& error) {
      problems.push_back(to_problem("tokenizer-unreadable", path, "", error));
    } catch (const Json::exception& error) {
      problems.push_back(
          {"tokenizer-unreadable", path, "", format_text("is not a tokenizer's file: {}", error.what())});
    }
    if (vocabulary.file.empty()) vocabulary.file = path;
    return true;
  };
  if (!read("tokenizer.json", read_tokenizer_json) &&
      read("vocab.json", [](const Json& tokens, Vocabulary& all) { add_tokens(tokens, true, all); }))
    read("added_tokens.json", [](const Json& tokens, Vocabulary& all) { add_tokens(tokens, false, all); });
  read("tokenizer_config.json", read_tokenizer_config);
  return vocabulary.tokens.empty() ? std::nullopt : std::optional(std::move(vocabulary));
}

void compare_vocabularies(const Vocabulary& exported, const Vocabulary& source, Problems& findings) {
  Index changed_count = 0;
  std::string first_change;
  for (const auto& [id, token] : source.tokens) {
    const auto other = exported.tokens.find(id);
    const bool is_absent = other == exported.tokens.end();
    const bool may_be_respelled =
        exported.is_gguf != source.is_gguf && (!token.is_normal || (!is_absent && !other->second.is_normal));
    if (may_be_respelled || (!is_absent && other->second.text == token.text) || changed_count++ > 0) continue;
    first_change =
        format_text("id {} is {}, but the source has {}", id,
                    is_absent ? "absent" : format_excerpt(other->second.text), format_excerpt(token.text));
  }
  if (changed_count > 0) {
    findings.push_back(
        {"tokenizer-changed", exported.file, "tokens",
         format_text("{} of {} differ; {}", changed_count, source.tokens.size(), first_change)});
  } else if (!exported.merges.empty() && !source.merges.empty() && exported.merges != source.merges) {
    findings.push_back(
        {"tokenizer-changed", exported.file, "merges",
         format_text("differ from the source's from index {} on; there are {}, and the source has {}",
                     std::ranges::mismatch(exported.merges, source.merges).in1 - exported.merges.begin(),
                     exported.merges.size(), source.merges.size())});
  }
}

}  // namespace ulpgate
