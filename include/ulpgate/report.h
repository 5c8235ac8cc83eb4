#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ulpgate/judge.h"

// What a report says, apart from how it is shown. Every string is plain text, and each renderer escapes it.
namespace ulpgate {

std::string_view get_version();

struct DeviceUsage {
  std::string name;
  Index cpu_result_count = 0;  // the results that it left to the CPU
};

// What a result was computed from, and how.
struct Provenance {
  std::string command;  // empty if a library call made it
  std::vector<std::string> cpu_paths;
  std::optional<std::uint64_t> seed;
  std::vector<std::pair<std::string, std::string>> inputs;  // such as {"model", its path}
  std::vector<std::pair<std::string, std::string>> digests;
  std::optional<DeviceUsage> device = {};  // the GPU, if one was used
};

struct Heading {
  std::string text;
};

struct Paragraph {
  std::string text;
};

// Lines in which the columns matter.
struct Listing {
  std::vector<std::string> lines;
};

struct Table {
  std::vector<std::string> header;
  std::vector<std::vector<std::string>> rows = {};
};

struct Axis {
  std::string label;  // with its unit
  bool logarithmic = false;
  std::vector<std::string> categories = {};  // if given, the values are indices into these
};

struct Series {
  enum class Mark : std::uint8_t { line, dashes, bars };
  std::string name;
  std::vector<double> x = {};
  std::vector<double> y = {};  // a value that is not finite leaves a gap
  Mark mark = Mark::line;
};

struct Plot {
  std::string title;
  Axis x;
  Axis y;
  std::vector<Series> series = {};
};

struct HeatMap {
  struct Cell {
    Index column;
    Index row;
    double value;
    std::string label;
    bool is_alarm = false;
    bool is_marked = false;
  };
  std::string title;
  Axis x;
  Axis y;
  std::string unit;
  std::string alarm;  // what an alarm means
  std::vector<Cell> cells = {};
  bool is_low_worse = false;  // the worse end is the dark one
};

// Where a block appears. Plots are on a page alone.
enum class Detail : std::uint8_t {
  brief,    // everywhere
  verbose,  // on a page, and on the terminal on request
  page,
};

// One entry of a JUnit report.
struct TestCase {
  std::string category;
  std::string name;
  Outcome outcome = Outcome::pass;
  std::string message = {};
  std::vector<std::string> details = {};  // lines, shown unless it passed
  double seconds = 0;
};

struct Document {
  struct Block {
    std::variant<Heading, Paragraph, Listing, Table, Plot, HeatMap> content;
    Detail detail = Detail::brief;
  };

  std::string title;
  std::optional<Outcome> outcome;
  Provenance provenance;
  // Opens a page, and closes the terminal's output.
  std::vector<Block> conclusion = {};
  std::vector<Block> body = {};
  std::vector<TestCase> test_cases = {};

  template <typename Content>
  void add(Content content, Detail detail = Detail::brief) {
    body.push_back({std::move(content), detail});
  }
  void conclude(std::string sentence) { conclusion.push_back({Paragraph{std::move(sentence)}}); }
};

// For one operator.
Document to_document(const StageVerdict& verdict, Verdict required);
Document to_document(const KernelReport& report);
std::string to_json(const StageVerdict& verdict, Verdict required);
std::string to_json(const KernelReport& report);

std::string to_terminal(const Document& document, bool verbose = false, bool colour = false);
// What closes the terminal's output.
std::vector<std::string> list_conclusion_lines(const Document& document);
std::string to_junit(const Document& document);
// Short, for a pull request.
std::string to_markdown(const Document& document);
// One file that needs no network.
std::string to_html(const Document& document);

}  // namespace ulpgate
