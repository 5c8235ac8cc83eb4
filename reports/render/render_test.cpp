#include "reports/render/svg.h"
#include "reports/wording.h"
#include "tools/testing/testing.h"
#include "ulpgate/report.h"

namespace ulpgate::testing {
namespace {

using ::testing::Not;

Document holding_everywhere(const std::string& text) {
  Document document{text, Outcome::fail, {text, {text}, 1, {{text, text}}, {{text, text}}}};
  document.conclude(text);
  document.add(Heading{text});
  document.add(Listing{{text}});
  document.add(Table{{text}, {{text}}});
  document.add(Plot{text, {text, false, {text}}, {text}, {{text, {0}, {1}}}});
  document.add(
      HeatMap{text, {text, false, {text}}, {text, false, {text}}, text, text, {{0, 0, 1, text, true, true}}});
  return document;
}

TEST(Render, KeepsUsersTextAsText) {
  const Document document = holding_everywhere(
      "\"'><img src=x onerror=alert(1)>\x1b[2J\xc2\x9b\n```\n| [a](http://b) @c 模型 \xff");
  const std::string html = to_html(document);
  EXPECT_THAT(
      html, AllOf(Not(HasSubstr("<img")), Not(HasSubstr("\"'>")), HasSubstr("模型"), Not(HasSubstr("\xff"))));
  EXPECT_THAT(to_terminal(document), AllOf(Not(HasSubstr("\x1b")), Not(HasSubstr("\xc2\x9b")),
                                           HasSubstr("\\x1b[2J"), HasSubstr("模型")));

  std::string markdown = to_markdown(document);
  const std::size_t fence = markdown.find("```text\n");
  markdown.erase(fence, markdown.find("\n```\n", fence) + 5 - fence);
  EXPECT_THAT(markdown, AllOf(Not(HasSubstr("<img")), Not(HasSubstr("```")), Not(HasSubstr("[a]")),
                              Not(HasSubstr("@c")), Not(HasSubstr("http://"))));
}

TEST(Render, DrawsValuesThatAreNotFiniteAsGaps) {
  Palette palette;
  const std::string svg =
      to_svg(Plot{"p", {"x"}, {"y", true}, {{"s", {0, 1, 2, 3, 4}, {1, kNaN, 0, kInfinity, 10}}, {"empty"}}},
             palette);
  EXPECT_THAT(svg, AllOf(HasSubstr("<path"), Not(HasSubstr("nan")), Not(HasSubstr("inf"))));
}

TEST(Wording, FormatsCountsAndRanges) {
  EXPECT_EQ(format_count(1030, "token"), "1,030 tokens");
  EXPECT_EQ(format_ranges({0, 1, 2, 5, 7, 8}), "0-2, 5, 7-8");
  EXPECT_EQ(format_number(0.000123456), "0.000123");
}

}  // namespace
}  // namespace ulpgate::testing
