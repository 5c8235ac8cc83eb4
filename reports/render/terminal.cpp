#include <sstream>

#include "core/text.h"
#include "reports/render/visit.h"
#include "reports/wording.h"
#include "ulpgate/report.h"

namespace ulpgate {
namespace {

std::string aligned(const Table& table) {
  std::vector<std::vector<std::string>> rows = table.rows;
  if (!table.header.empty()) rows.insert(rows.begin(), table.header);
  std::vector<std::size_t> widths;
  for (std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t c = 0; c < row.size(); ++c)
      widths[c] = std::max(widths[c], (row[c] = sanitize_text(row[c])).size());
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (std::size_t c = 0; c < row.size(); ++c) line += format_text("  {:{}}", row[c], widths[c]);
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace

std::string to_terminal(const Document& document, bool verbose, bool colour) {
  const auto styled = [&](std::string_view code, const std::string& words) {
    return colour ? format_text("\x1b[{}m{}\x1b[0m", code, words) : words;
  };
  std::string text;
  const auto write = [&](const Document::Block& block) {
    if (block.detail > (verbose ? Detail::verbose : Detail::brief)) return;
    std::visit(Visitor{[&](const Heading& heading) {
                         text += (text.empty() ? "" : "\n") + styled("1", sanitize_text(heading.text)) + "\n";
                       },
                       [&](const Paragraph& paragraph) { text += sanitize_text(paragraph.text) + "\n"; },
                       [&](const Listing& listing) {
                         for (const std::string& line : listing.lines)
                           text += "  " + sanitize_text(line) + "\n";
                       },
                       [&](const Table& table) { text += aligned(table); }, [](const auto& /*picture*/) {}},
               block.content);
  };
  std::for_each(document.body.begin(), document.body.end(), write);
  if (!text.empty() && !document.conclusion.empty()) text += "\n";
  if (document.outcome == Outcome::pass) text += styled("1;32", "PASS") + " ";
  if (document.outcome == Outcome::fail) text += styled("1;31", "FAIL") + " ";
  if (document.outcome == Outcome::inconclusive) text += styled("1;33", "INCONCLUSIVE") + " ";
  std::for_each(document.conclusion.begin(), document.conclusion.end(), write);
  return text;
}

std::vector<std::string> list_conclusion_lines(const Document& document) {
  std::istringstream text(to_terminal({document.title, document.outcome, {}, document.conclusion}));
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

}  // namespace ulpgate
