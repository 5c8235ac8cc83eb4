
#include "core/text.h"
#include "reports/render/visit.h"
#include "reports/wording.h"
#include "ulpgate/report.h"

namespace ulpgate {
namespace {

constexpr std::size_t kMaxRowCount = 40;

// Entities rather than backslashes: they also keep a site from making links and mentions of the text.
std::string escaped(std::string_view words) {
  const std::string text = sanitize_text(words);
  const auto is_word = [&](std::size_t i) {
    return i < text.size() && std::isalnum(static_cast<unsigned char>(text[i])) != 0;
  };
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool is_markup = std::string_view("\\`*[]<>|~&#@$").find(text[i]) != std::string_view::npos ||
                           (text[i] == '_' && !(is_word(i - 1) && is_word(i + 1))) ||
                           text.compare(i, 3, "://") == 0 ||
                           (i == 0 && !is_word(0) && std::ispunct(static_cast<unsigned char>(text[0])) != 0);
    result += is_markup ? format_text("&#{};", static_cast<int>(text[i])) : std::string(1, text[i]);
  }
  return result;
}

std::string table_row(const std::vector<std::string>& cells) {
  std::string line = "|";
  for (const std::string& cell : cells) line += " " + escaped(cell) + " |";
  return line + "\n";
}

std::string table_text(const Table& table) {
  if (table.rows.empty()) return {};
  const std::size_t columns = table.rows[0].size();
  std::string text = table_row(table.header.empty() ? std::vector<std::string>(columns) : table.header) + "|";
  for (std::size_t c = 0; c < columns; ++c) text += "---|";
  text += "\n";
  for (std::size_t r = 0; r < std::min(kMaxRowCount, table.rows.size()); ++r)
    text += table_row(table.rows[r]);
  if (table.rows.size() > kMaxRowCount)
    text += format_text("\nAnd {} more.\n", table.rows.size() - kMaxRowCount);
  return text + "\n";
}

// A fence ends only at the start of a line, and these lines are indented past that.
std::string listing_text(const Listing& listing) {
  std::string text = "```text\n";
  for (const std::string& line : listing.lines) text += "    " + sanitize_text(line) + "\n";
  return text + "```\n\n";
}

}  // namespace

std::string to_markdown(const Document& document) {
  std::string text = format_text("## {}{}\n\n", escaped(document.title),
                                 document.outcome ? format_text(": {}", get_name(*document.outcome)) : "");
  for (const auto* blocks : {&document.conclusion, &document.body}) {
    for (const Document::Block& block : *blocks) {
      if (block.detail != Detail::brief) continue;
      text +=
          std::visit(Visitor{[](const Heading& heading) { return "### " + escaped(heading.text) + "\n\n"; },
                             [](const Paragraph& paragraph) { return escaped(paragraph.text) + "\n\n"; },
                             [](const Listing& listing) { return listing_text(listing); },
                             [](const Table& table) { return table_text(table); },
                             [](const auto& /*picture*/) { return std::string(); }},
                     block.content);
    }
  }
  const std::string& command = document.provenance.command;
  return text +
         format_text("Made by ulpgate {}{}\n", get_version(), command.empty() ? "" : ": " + escaped(command));
}

}  // namespace ulpgate
