#include <ranges>
#include <unordered_map>

#include "core/expression.h"
#include "core/graph.h"
#include "core/text.h"

namespace ulpgate {
namespace {

using Texts = std::unordered_map<const Node*, std::string>;

// The text of a node without its rounding, given those of its arguments.
class Printer {
 public:
  Printer(const Node& node, const Texts& texts) : node_(node), texts_(texts) {}

  std::string operator()(const op::StageInput& input) const { return input.name; }
  std::string operator()(const op::Stored& stored) const { return stored.tensor->name; }
  std::string operator()(const op::Literal& literal) const { return literal.name; }
  std::string operator()(const op::TokenIds&) const { return "input_ids"; }
  std::string operator()(const op::Positions& kind) const {
    return kind.first == 0 ? "t" : format_text("(t + {})", kind.first);
  }
  std::string operator()(const op::BandMask& mask) const {
    return mask.band.window == kNoWindow ? "causal" : format_text("{} keys", mask.band.window + 1);
  }
  std::string operator()(const op::Reshape&) const { return print_arg(0); }
  std::string operator()(const op::Expand& kind) const { return print_call("expand", describe(kind.shape)); }
  std::string operator()(const op::Permute& kind) const {
    return kind.axes == Shape{1, 0} ? print_call("transpose") : print_call("permute", describe(kind.axes));
  }
  std::string operator()(const op::Slice& kind) const {
    std::string text = print_arg(0) + "[";
    for (Index axis = 0; axis < kind.axis; ++axis) text += ":, ";
    return text + format_text("{}:{}]", kind.range.begin, kind.range.end);
  }
  std::string operator()(const op::Concat& kind) const {
    return print_call("concat", format_text("axis {}", kind.axis));
  }
  std::string operator()(const op::SwapPairs& kind) const {
    return print_call("swap_pairs", kind.distance == 1 ? "" : format_text("{} apart", kind.distance));
  }
  std::string operator()(const op::Previous&) const { return print_arg(0) + "[t-1]"; }
  std::string operator()(const op::Gather&) const {
    return format_text("{}[{}]", print_arg(0), print_arg(1));
  }
  std::string operator()(const op::Compare& kind) const {
    constexpr std::array kSigns = {"<", "<=", "==", "!="};
    return print_infix(kSigns.at(std::to_underlying(kind.comparison)));
  }
  std::string operator()(const op::Select&) const { return print_call("select"); }
  std::string operator()(const op::Elementwise& kind) const {
    if (kind.scalar == Scalar::cast) return print_arg(0);
    if (kind.scalar == Scalar::negate) return "-" + print_arg(0);
    if (kind.scalar == Scalar::square) return print_arg(0) + "^2";
    const std::string_view sign = get_spec(kind.scalar).infix;
    return sign.empty() ? print_call(get_name(kind.scalar)) : print_infix(sign);
  }
  std::string operator()(const op::MatMul&) const { return print_call("linear"); }
  std::string operator()(const op::Norm& norm) const {
    return print_call(norm.is_centered ? "layer_norm" : "rms_norm",
                      format_text("over {}, eps {}", node_.shape.back(), static_cast<float>(norm.epsilon)));
  }
  std::string operator()(const op::Reduce& reduce) const {
    constexpr std::array kNames = {"sum", "length", "max"};
    return print_call(kNames.at(std::to_underlying(reduce.kind)),
                      format_text("over {}", node_.args[0]->shape.back()));
  }
  std::string operator()(const op::QueryKey&) const { return print_call("query_key"); }
  std::string operator()(const op::Softmax&) const {
    return node_.format == Format::fp32 ? print_call("softmax") : "f(" + print_call("softmax") + ")";
  }
  std::string operator()(const op::Context&) const {
    return print_call("context", (*this)(op::BandMask{node_.band}));
  }
  std::string operator()(const op::Wkv&) const { return print_call("wkv"); }
  std::string operator()(const op::WkvState&) const { return print_call("wkv_state"); }
  std::string operator()(const op::Loss&) const { return print_call("cross_entropy", "input_ids"); }

 private:
  [[nodiscard]] std::string print_arg(std::size_t index) const { return texts_.at(&*node_.args[index]); }

  [[nodiscard]] std::string print_infix(std::string_view sign) const {
    return format_text("{} {} {}", print_arg(0), sign, print_arg(1));
  }

  [[nodiscard]] std::string print_call(std::string_view function, std::string_view suffix = "") const {
    const auto print = [&](const Expr& arg) { return texts_.at(&*arg); };
    return format_text("{}({}{}{})", function, join(node_.args | std::views::transform(print), ", "),
                       suffix.empty() ? "" : ", ", suffix);
  }

  const Node& node_;
  const Texts& texts_;
};

char get_rounding_letter(Format format) {
  switch (format) {
    case Format::bf16: return 'b';
    case Format::fp16: return 'h';
    case Format::fp32: return 'f';
    case Format::fp64: return 'd';
    case Format::int64:
    case Format::boolean:
    case Format::opaque: break;
  }
  return 'i';
}

std::string print_node(const Node& node, const Texts& texts) {
  std::string text = std::visit(Printer(node, texts), node.kind);
  const bool is_exact = node.is(Scalar::negate) || node.is(Scalar::max);
  if (is_exact || !(node.is_reduction() || node.is<op::Elementwise>())) return text;
  return format_text("{}({})", get_rounding_letter(node.format), text);
}

}  // namespace

// A long subexpression that is used twice gets a name, so the text grows linearly with the graph.
std::string to_text(const Expr& expr) {
  constexpr std::size_t kMaxRepeatedLength = 24;
  const std::vector<Expr> nodes = sort_topologically(expr);
  std::unordered_map<const Node*, Index> use_counts;
  for (const Expr& node : nodes) {
    for (const Expr& arg : node->args) ++use_counts[&*arg];
  }
  Texts texts;
  std::vector<std::string> definitions;
  for (const Expr& node : nodes) {
    std::string& text = texts[&*node] = print_node(*node, texts);
    if (use_counts[&*node] < 2 || text.size() <= kMaxRepeatedLength || !text.contains('(')) continue;
    const std::string name = format_text("v{}", definitions.size() + 1);
    definitions.push_back(name + " = " + std::exchange(text, name));
  }
  return texts.at(&*expr) + (definitions.empty() ? "" : ", where " + join(definitions, "; "));
}

}  // namespace ulpgate
