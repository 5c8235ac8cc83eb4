
#include "core/text.h"
#include "reports/render/svg.h"
#include "reports/render/visit.h"
#include "reports/wording.h"
#include "ulpgate/report.h"

namespace ulpgate {
namespace {

constexpr std::string_view kStyle =
#include "page.css.inc"
    ;
constexpr std::string_view kScript =
#include "page.js.inc"
    ;

std::string element(std::string_view tag, std::string_view text) {
  return format_text("<{0}>{1}</{0}>", tag, escape_markup(text));
}

std::string table_html(const Table& table) {
  std::string html = "<div class=\"table\"><table>";
  if (!table.header.empty()) {
    html += "<thead><tr>";
    for (const std::string& name : table.header) html += "<th>" + element("button", name) + "</th>";
    html += "</tr></thead>";
  }
  html += "<tbody>\n";
  for (const std::vector<std::string>& row : table.rows) {
    html += "<tr>";
    for (const std::string& cell : row) html += element("td", cell);
    html += "</tr>\n";
  }
  return html + "</tbody></table></div>";
}

std::string listing_html(const Listing& listing) {
  std::string html = "<pre>";
  for (const std::string& line : listing.lines) html += escape_markup(line) + "\n";
  return html + "</pre>";
}

std::string blocks_html(const std::vector<Document::Block>& blocks) {
  std::string html;
  Palette palette;
  for (const Document::Block& block : blocks) {
    html += std::visit(Visitor{[](const Heading& heading) { return element("h2", heading.text); },
                               [](const Paragraph& paragraph) { return element("p", paragraph.text); },
                               [](const Listing& listing) { return listing_html(listing); },
                               [](const Table& table) { return table_html(table); },
                               [&](const Plot& plot) {
                                 return "<figure>" + element("figcaption", plot.title) +
                                        to_svg(plot, palette) + "</figure>";
                               },
                               [](const HeatMap& map) {
                                 return "<figure class=\"wide\">" + element("figcaption", map.title) +
                                        to_svg(map) + "</figure>";
                               }},
                       block.content) +
            "\n";
  }
  return html;
}

Table provenance_table(const Provenance& provenance) {
  Table table{{}, {{"version", "ulpgate " + std::string(get_version())}}};
  if (!provenance.command.empty()) table.rows.push_back({"command", provenance.command});
  for (const auto& [name, value] : provenance.inputs) table.rows.push_back({name, value});
  if (provenance.seed) table.rows.push_back({"seed", std::to_string(*provenance.seed)});
  if (!provenance.cpu_paths.empty()) table.rows.push_back({"path", join(provenance.cpu_paths, ", ")});
  if (provenance.device) table.rows.push_back({"GPU", describe(*provenance.device)});
  for (const auto& [name, value] : provenance.digests) table.rows.push_back({"digest of " + name, value});
  return table;
}

}  // namespace

std::string to_html(const Document& document) {
  const std::string badge =
      document.outcome ? format_text(" <span class=\"{0}\">{0}</span>", get_name(*document.outcome)) : "";
  return format_text(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">
<title>{0}</title><style>{1}</style></head>
<body><main><h1>{0}{2}</h1>
<section>{3}</section>
{4}<h2>How this was made</h2>{5}
</main><script>{6}</script></body></html>
)",
                     escape_markup(document.title), kStyle, badge, blocks_html(document.conclusion),
                     blocks_html(document.body), table_html(provenance_table(document.provenance)), kScript);
}

}  // namespace ulpgate
