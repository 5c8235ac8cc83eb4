#include "files/tokens.h"

#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>

#include "core/error.h"
#include "core/text.h"
#include "files/json.h"
#include "files/npy.h"

namespace ulpgate {

namespace {

Index to_token_id(double id, std::size_t position, std::string_view spelling, std::string_view origin) {
  if (id != std::floor(id) || std::abs(id) > 0x1p53)
    fail("{}: token {} is {}, not a token id", origin, position, spelling);
  return static_cast<Index>(id);
}

// The words between spaces, commas and semicolons, without their quotes. A cell with no word gives an empty
// one.
void for_each_word(std::string_view line, const std::function<void(std::string_view)>& visit) {
  constexpr std::string_view kSpaces = " \t\r\n\"";
  for (bool has_word = false; !line.empty();) {
    const std::string_view word = line.substr(0, line.find_first_of(" \t\r\n\",;"));
    const bool ends_cell = word.empty() && !kSpaces.contains(line[0]);
    if (!word.empty() || (ends_cell && !has_word)) visit(word);
    has_word = !ends_cell && (has_word || !word.empty());
    line.remove_prefix(std::max<std::size_t>(1, word.size()));
  }
}

std::optional<double> parse_number(std::string_view word) {
  double value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  return error == std::errc() && end == word.data() + word.size() ? std::optional(value) : std::nullopt;
}

void append_token(std::vector<Index>& tokens, std::string_view word, std::string_view origin) {
  if (std::ssize(tokens) == kMaxPromptLength)
    fail("{}: has over {} tokens, which is the limit", origin, kMaxPromptLength);
  if (word.empty()) fail("{}: the cell of token {} is empty", origin, tokens.size());
  if (word == "...")
    fail("{}: the array was printed with \"...\", so ids are missing after token {}", origin, tokens.size());
  const std::optional<double> id = parse_number(word);
  tokens.push_back(to_token_id(id.value_or(kNaN), tokens.size(),
                               id ? word : format_excerpt(Json(word.substr(0, 100))), origin));
}

// A row, or a column that may have a header and, as pandas writes it, an index. Rows with several ids
// continue each other only after a comma; otherwise they could be a batch.
std::vector<Index> parse_table(std::string_view text, std::string_view origin) {
  std::vector<Index> tokens;
  Index line_count = 0;
  Index list_count = 0;  // of lines that do not continue the one before
  Index max_word_count = 0;
  bool has_index = false;
  bool is_continued = false;
  std::string_view header;
  for (std::size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.size(), text.find_first_of("\r\n", begin));
    std::string_view line = text.substr(begin, end - begin);
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    if (line.empty() || (line_count > 0 && line.find_first_not_of(",;") == std::string_view::npos)) continue;
    const std::size_t first_separator = line.find_first_of(",;\t");
    if (line_count++ == 0) {
      const bool has_two_cells =
          first_separator != std::string_view::npos && first_separator == line.find_last_of(",;\t");
      has_index = has_two_cells && line.find_first_not_of('"') == first_separator &&
                  first_separator + 1 < line.size();
      // "nan" and "..." stand for missing ids.
      if (line.find_first_of("0123456789,;\t") == std::string_view::npos && !parse_number(line) &&
          line != "...")
        header = line;
      if (has_index || !header.empty()) continue;
    }
    if (has_index) line.remove_prefix(first_separator + 1);
    Index word_count = 0;
    for_each_word(line, [&](std::string_view word) { ++word_count, append_token(tokens, word, origin); });
    if (word_count == 0) append_token(tokens, "", origin);
    max_word_count = std::max(max_word_count, word_count);
    list_count += std::exchange(is_continued, line.ends_with(',')) ? 0 : 1;
    if (list_count > 1 && max_word_count > 1)
      fail(
          "{}: has several lines, with several ids on one, so it could be a table or a batch; put one prompt "
          "on one line, or one id on each",
          origin);
  }
  if (tokens.empty() && !header.empty()) append_token(tokens, header, origin);
  return tokens;
}

// Lists as JSON, NumPy or PyTorch prints them.
Corpus parse_lists(std::string_view text, std::string_view origin) {
  if (std::ranges::count(text, '[') != std::ranges::count(text, ']'))
    fail("{}: has unbalanced brackets, so it may be truncated", origin);
  Corpus lists;
  do {
    const std::size_t end = text.find(']', text.find('['));
    const std::size_t begin = text.rfind('[', end);
    const std::string_view gap = text.substr(0, begin);
    if (begin == std::string_view::npos || end == std::string_view::npos ||
        gap.find_first_of("0123456789") != std::string_view::npos || gap.contains("..."))
      fail("{}: must hold one list of token ids, such as [1, 2, 3], or a list of such lists", origin);
    std::vector<Index>& tokens = lists.emplace_back();
    for_each_word(text.substr(begin + 1, end - begin - 1),
                  [&](std::string_view word) { append_token(tokens, word, origin); });
    text.remove_prefix(end + 1);
  } while (text.substr(0, text.rfind(']') + 1).find_first_of("[0123456789") != std::string_view::npos);
  return lists;
}

// A tokenizer's result, without the padding that its attention_mask marks.
Corpus parse_encoding(std::string_view text, const std::string& origin) {
  const Json file = parse_json(text, origin, kMaxPromptLength + 8);
  if (!file.contains("input_ids"))
    fail("{}: must hold a list of token ids, such as [1, 2, 3], or have input_ids", origin);
  Corpus prompts = parse_lists(file["input_ids"].dump(), origin);
  if (!file.contains("attention_mask")) return prompts;
  Corpus masks = parse_lists(file["attention_mask"].dump(), origin + ": attention_mask");
  masks.resize(prompts.size());
  for (const auto& [ids, mask] : std::views::zip(prompts, masks)) {
    if (mask.size() != ids.size())
      fail("{}: attention_mask has {} values; expected {}", origin, mask.size(), ids.size());
    ids = std::views::zip(ids, mask) |
          std::views::filter([](const auto& pair) { return std::get<1>(pair) != 0; }) | std::views::keys |
          std::ranges::to<std::vector>();
  }
  return prompts;
}

}  // namespace

void check_tokens(std::span<const Index> tokens, Index vocabulary, std::string_view origin) {
  if (tokens.empty()) fail("{}: the token list is empty", origin);
  if (std::ssize(tokens) > kMaxPromptLength)
    fail("{}: has {} tokens; the limit is {}", origin, tokens.size(), kMaxPromptLength);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= vocabulary) {
      fail("{}: token {} is {}, outside the vocabulary (0 to {})", origin, i, tokens[i], vocabulary - 1);
    }
  }
}

std::vector<Index> read_token_tensor(const Tensor& ids, Index vocabulary, std::string_view origin) {
  if (ids.size() > 0 && (ids.shape.empty() || ids.size() != ids.shape.back())) {
    fail("{}: has shape {}, but must be one sequence: [T] or [1, T]", origin, describe(ids.shape));
  }
  if (ids.size() > kMaxPromptLength)
    fail("{}: has {} tokens; the limit is {}", origin, ids.size(), kMaxPromptLength);
  std::vector<Index> tokens;
  if (ids.format() >= Format::fp32) {
    for (const double id : ids.read_rows({0, 1}, ids.size()).values(0))
      tokens.push_back(to_token_id(id, tokens.size(), format_text("{}", id), origin));
  } else {
    tokens = ids.read_integers();
  }
  check_tokens(tokens, vocabulary, origin);
  return tokens;
}

Corpus read_corpus(const std::filesystem::path& path, Index vocabulary) {
  const std::string origin = path.string();
  if (path.extension() == ".npy") {
    Tensor ids = read_npy(MappedFile(path), "ids");
    if (ids.shape.size() != 2 || ids.shape[1] < 2) return {read_token_tensor(ids, vocabulary, origin)};
    const Index length = std::exchange(ids.shape, {ids.size()})[1];
    return std::ranges::to<Corpus>(read_token_tensor(ids, vocabulary, origin) | std::views::chunk(length));
  }
  const std::string contents = read_text_file(path);
  const std::string_view text =
      std::string_view(contents).substr(contents.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  const Corpus prompts = text.contains('{')   ? parse_encoding(text, origin)
                         : text.contains('[') ? parse_lists(text, origin)
                                              : Corpus{parse_table(text, origin)};
  for (const auto& [index, tokens] : std::views::enumerate(prompts))
    check_tokens(tokens, vocabulary,
                 prompts.size() == 1 ? origin : format_text("{}: prompt {}", origin, index));
  if (prompts.size() > 1 &&
      std::ranges::all_of(prompts, [](const auto& tokens) { return tokens.size() == 1; }))
    fail("{}: has several lists of one id, so it could be a column or a batch; expected one list", origin);
  return prompts;
}

std::vector<Index> read_tokens(const std::filesystem::path& path, Index vocabulary) {
  Corpus prompts = read_corpus(path, vocabulary);
  if (prompts.size() > 1)
    fail("{}: has several lists, so it could be a batch; expected one list", path.string());
  return std::move(prompts[0]);
}

}  // namespace ulpgate
