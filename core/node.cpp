#include "core/node.h"

#include <ranges>

#include "core/error.h"

namespace ulpgate {
namespace {

// Infers the shape, the band and, for a node that does not round, the format. It has no catch-all, so a new
// kind does not compile without its rule.
class TypeInference {
 public:
  explicit TypeInference(Node& node) : node_(node), args_(node.args) {}

  void operator()(const op::StageInput&) const {}
  void operator()(const op::TokenIds&) const {}
  void operator()(const op::Positions&) const {}

  void operator()(const op::Stored& stored) const {
    const bool has_fixed_size = node_.shape.empty() || !is_symbolic(node_.shape[0]);
    require(!has_fixed_size || count_elements(node_.shape) == stored.tensor->size(), stored.tensor->name,
            "the view must have as many elements as the tensor");
  }

  void operator()(const op::Literal& literal) const {
    const bool has_token_axis = !node_.shape.empty() && node_.shape[0] == kTokenAxis;
    const Index element_count =
        count_elements(node_.shape) * (node_.has_key_axis() ? node_.band.key_count : 1);
    require(element_count == (has_token_axis ? literal.values.cols() : literal.values.size()), literal.name,
            "the shape must have as many elements as the values");
  }

  void operator()(const op::BandMask& mask) const {
    require(mask.band.window >= 0 && mask.band.first_position >= 0, "causal_mask",
            "window and first_position must not be negative");
    node_.band = mask.band;
  }

  void operator()(const op::Reshape& reshape) const {
    copy_first_type();
    const auto list_symbolic = [](const Shape& shape) {
      return shape | std::views::filter(is_symbolic) | std::ranges::to<Shape>();
    };
    if (count_elements(reshape.shape) != count_elements(node_.shape) ||
        list_symbolic(reshape.shape) != list_symbolic(node_.shape))
      fail("reshape: shape {} cannot become {}", describe(node_.shape), describe(reshape.shape));
    node_.shape = reshape.shape;
  }

  void operator()(const op::Expand& expand) const {
    copy_first_type();
    const bool adds_key_axis = std::ranges::contains(expand.shape, kKeyAxis) && !args_[0]->has_key_axis();
    if (broadcast_shapes(node_.shape, expand.shape) != expand.shape || adds_key_axis)
      fail("expand: shape {} does not broadcast to {}", describe(node_.shape), describe(expand.shape));
    node_.shape = expand.shape;
  }

  void operator()(const op::Permute& permute) const {
    copy_first_type();
    require(std::ranges::is_permutation(permute.axes, std::views::iota(Index{0}, args_[0]->rank())),
            "permute", "axes must list each axis once");
    node_.shape = permute.axes | std::views::transform([&](Index axis) { return args_[0]->shape[axis]; }) |
                  std::ranges::to<Shape>();
  }

  void operator()(const op::Slice& slice) const {
    copy_first_type();
    Index& extent = get_fixed_extent("slice", slice.axis);
    if (slice.range.begin < 0 || slice.range.size() <= 0 || slice.range.end > extent) {
      fail("slice: range [{}, {}) is empty or outside axis {} of shape {}", slice.range.begin,
           slice.range.end, slice.axis, describe(node_.shape));
    }
    extent = slice.range.size();
  }

  void operator()(const op::Concat& concat) const {
    copy_first_type();
    Index& extent = get_fixed_extent("concat", concat.axis);
    for (const Expr& part : args_ | std::views::drop(1)) {
      Shape expected = node_.shape;
      if (part->rank() == node_.rank()) expected[concat.axis] = part->shape[concat.axis];
      require(part->shape == expected && part->band == node_.band && !is_symbolic(expected[concat.axis]),
              "concat", "the parts must differ only in the concatenated axis");
      extent += expected[concat.axis];
      node_.format = get_common_format("concat", node_.format, part->format);
    }
  }

  void operator()(const op::SwapPairs& swap) const {
    copy_first_type();
    const Index extent = get_fixed_extent("swap_pairs", node_.rank() - 1);
    require(swap.distance > 0 && extent % (2 * swap.distance) == 0, "swap_pairs",
            "twice the distance must divide the last extent");
  }

  void operator()(const op::Previous&) const {
    copy_first_type();
    require(args_[0]->has_token_axis() && !args_[0]->has_key_axis(), "previous",
            "x must have a token axis and no key axis");
  }

  void operator()(const op::Gather&) const {
    copy_first_type();
    get_fixed_extent("gather", 0);
    require(args_.at(1)->format == Format::int64 && !args_[1]->has_key_axis(), "gather",
            "indices must be int64, with no key axis");
    node_.shape = args_[1]->shape;
    node_.shape.append_range(args_[0]->shape | std::views::drop(1));
  }

  void operator()(const op::Compare&) const {
    broadcast_args("compare");
    get_common_format("compare", args_[0]->format, args_.at(1)->format);
    node_.format = Format::boolean;
  }

  void operator()(const op::Select&) const {
    broadcast_args("select");
    require(args_[0]->format == Format::boolean, "select", "the condition must be bool");
    node_.format = get_common_format("select", args_.at(1)->format, args_.at(2)->format);
  }

  void operator()(const op::Elementwise& elementwise) const {
    const Scalar scalar = elementwise.scalar;
    const std::string_view name = get_name(scalar);
    require(args_.size() == (is_binary(scalar) ? 2 : 1), name, "the operand count is wrong");
    broadcast_args(name);
    if (is_floating_point(node_.format)) {
      if (scalar != Scalar::cast) require_floating_point(name);
      return;
    }
    const bool is_exact = !is_transcendental(scalar) && scalar != Scalar::divide;
    const auto is_integer = [](const Expr& arg) { return !is_floating_point(arg->format); };
    require(node_.format == Format::int64 && is_exact && std::ranges::all_of(args_, is_integer), name,
            "an int64 result needs integer operands and an exact operation");
  }

  void operator()(const op::MatMul&) const {
    require_floating_point("matmul");
    const Node& a = *args_[0];
    const Node& b = *args_.at(1);
    require(a.rank() >= 1 && b.rank() >= 2 && a.shape.back() > 0 && a.shape.back() == b.shape.back() &&
                b.shape[b.rank() - 2] > 0,
            "matmul", "a [..., M, K] and the transposed b [..., N, K] must have the same fixed K");
    const auto get_batch = [](const Node& x) { return x.shape | std::views::take(x.rank() - 2); };
    require(b.rank() == 2 || (a.rank() == b.rank() && std::ranges::equal(get_batch(a), get_batch(b))),
            "matmul", "a and b must have the same batch axes");
    node_.shape = a.shape;
    node_.shape.back() = b.shape[b.rank() - 2];
    require(args_.size() == 2 || args_[2]->shape == Shape{node_.shape.back()}, "matmul",
            "the bias must have shape [N]");
  }

  void operator()(const op::Norm& norm) const {
    require_floating_point("norm");
    node_.shape = args_[0]->shape;
    get_fixed_extent("norm", node_.rank() - 1);
    require(args_.size() <= (norm.is_centered ? 3 : 2), "norm", "only a centered norm has a bias");
    for (const Expr& parameter : args_ | std::views::drop(1)) {
      const bool varies_by_row = parameter->rank() == node_.rank() && parameter->row_count != 1;
      require(broadcast_shapes(node_.shape, parameter->shape) == node_.shape && !varies_by_row, "norm",
              "the gain and the bias must broadcast to one row of x");
    }
  }

  void operator()(const op::Reduce&) const {
    require_floating_point("reduce");
    node_.shape = args_[0]->shape;
    get_fixed_extent("reduce", node_.rank() - 1);
    node_.shape.pop_back();
  }

  void operator()(const op::QueryKey&) const {
    read_mask("query_key", 2);
    require_heads("query_key", *args_[0], *args_[1]);
    require(args_[0]->shape[2] == args_[1]->shape[2], "query_key", "q and k must have the same head size");
    node_.shape = {kTokenAxis, args_[0]->shape[1], kKeyAxis};
  }

  void operator()(const op::Softmax&) const {
    node_.shape = args_.at(0)->shape;
    require(is_floating_point(args_[0]->format), "softmax", "scores must be floating-point");
    if (args_[0]->has_key_axis()) return read_mask("softmax", 1);
    require(args_.size() == 1, "softmax", "only scores with a key axis take a mask");
    get_fixed_extent("softmax", node_.rank() - 1);
  }

  void operator()(const op::Context&) const {
    require(args_.at(0)->has_key_axis(), "context", "the probabilities must have a key axis");
    require_heads("context", *args_[0], *args_.at(1));
    node_.shape = {kTokenAxis, args_[0]->shape[1], args_[1]->shape[2]};
    node_.band = args_[0]->band;
  }

  void operator()(const op::Wkv&) const {
    copy_recurrence_shape("wkv", op::Wkv::bonus);
    require(args_.at(op::Wkv::bonus)->shape == Shape{node_.shape[1], node_.shape[2]}, "wkv",
            "the bonus must have shape [heads, S]");
    require(args_.size() == op::Wkv::state ||
                args_[op::Wkv::state]->shape == Shape{1, node_.shape[1] * node_.shape[2] * node_.shape[2]},
            "wkv", "the state must be one row of heads · S · S values");
  }

  void operator()(const op::WkvState&) const {
    copy_recurrence_shape("wkv_state", 3);
    node_.shape = {kSummaryAxis, node_.shape[1], node_.shape[2], node_.shape[2]};
  }

  void operator()(const op::Loss&) const {
    require_floating_point("loss");
    require(args_[0]->has_token_axis() && args_[0]->rank() == 2 && !args_[0]->has_key_axis(), "loss",
            "logits must have shape [T, V]");
    node_.shape = {kSummaryAxis, 1};
  }

 private:
  void require(bool condition, std::string_view name, std::string_view constraint) const {
    if (condition) return;
    const auto describe_type = [](const Expr& arg) {
      return format_text("{} {}", get_name(arg->format), describe(arg->shape));
    };
    fail("{}: {}{}{}", name, constraint, args_.empty() ? "" : "; the arguments are ",
         join(args_ | std::views::transform(describe_type), ", "));
  }

  void require_floating_point(std::string_view name) const {
    const auto is_float = [](const Expr& arg) { return is_floating_point(arg->format); };
    require(!args_.empty() && std::ranges::all_of(args_, is_float), name, "operands must be floating-point");
  }

  // `shared` is the keys or the values, of which each head may serve several query heads.
  void require_heads(std::string_view name, const Node& queries, const Node& shared) const {
    const auto has_heads = [](const Node& x) {
      return x.has_token_axis() && x.rank() == 3 && is_floating_point(x.format);
    };
    require(has_heads(queries) && has_heads(shared) && !shared.has_key_axis() &&
                queries.shape[1] % shared.shape[1] == 0,
            name,
            "operands must have shape [T, heads, ...], and the second head count must divide the first");
  }

  void copy_first_type() const {
    node_.format = args_.at(0)->format;
    node_.shape = args_[0]->shape;
    if (args_[0]->has_key_axis()) node_.band = args_[0]->band;
  }

  void copy_recurrence_shape(std::string_view name, Index sequence_count) const {
    require_floating_point(name);
    node_.shape = args_[0]->shape;
    for (Index i = 0; i < sequence_count; ++i) {
      const Node& sequence = *args_.at(i);
      require(sequence.shape == node_.shape && sequence.has_token_axis() && sequence.rank() == 3 &&
                  !sequence.has_key_axis(),
              name, "the sequences must have one shape [T, heads, S]");
    }
  }

  void broadcast_args(std::string_view name) const {
    node_.shape = args_.at(0)->shape;
    for (const Expr& arg : args_) {
      if (arg->has_key_axis()) node_.band = arg->band;
      if (arg->shape == node_.shape || arg->shape.empty()) continue;
      std::expected<Shape, std::string> shape = broadcast_shapes(node_.shape, arg->shape);
      if (!shape) fail("{}: {}", name, shape.error());
      node_.shape = *std::move(shape);
    }
  }

  void read_mask(std::string_view name, std::size_t index) const {
    require(args_.size() == index + 1 && args_[index]->is<op::BandMask>(), name,
            "the last argument must be a causal_mask");
    node_.band = args_[index]->band;
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard): also called only for its check
  Index& get_fixed_extent(std::string_view name, Index axis) const {
    if (axis < 0 || axis >= node_.rank() || is_symbolic(node_.shape[axis]))
      fail("{}: shape {} has no axis {} of fixed extent", name, describe(node_.shape), axis);
    return node_.shape[axis];
  }

  // The format that represents every value of both.
  // NOLINTNEXTLINE(modernize-use-nodiscard): also called only for its check
  Format get_common_format(std::string_view name, Format a, Format b) const {
    if (a == b) return a;
    require(is_floating_point(a) && is_floating_point(b), name, "operands must not mix integers and floats");
    return std::max({a, b, Format::fp32});
  }

  Node& node_;
  const std::vector<Expr>& args_;
};

void check_axes(const Node& node) {
  for (Index axis = 0; axis < node.rank(); ++axis) {
    const Index extent = node.shape[axis];
    const bool is_valid = extent == kKeyAxis ? axis == node.rank() - 1 && node.shape[0] == kTokenAxis
                                             : extent > 0 || (axis == 0 && is_symbolic(extent));
    if (!is_valid)
      fail("axis {} of shape {} is empty, or is symbolic and misplaced", axis, describe(node.shape));
  }
}

}  // namespace

Expr::Expr(Node node) {
  std::visit(TypeInference(node), node.kind);
  check_axes(node);
  node.row_count = node.rank() >= 2 || (node.rank() == 1 && is_symbolic(node.shape[0])) ? node.shape[0] : 1;
  node.width = count_elements(node.shape) / std::max<Index>(1, node.row_count);
  node.is_weight = !is_symbolic(node.row_count) && !node.is_reduction() && !node.is<op::StageInput>();
  node.depth = 0;
  for (const Expr& arg : node.args) {
    node.is_weight = node.is_weight && arg->is_weight;
    node.depth = std::max(node.depth, arg->depth + 1);
  }
  if (node.depth > kMaxExpressionDepth) fail("an expression is over {} levels deep", kMaxExpressionDepth);
  node_ = std::make_shared<const Node>(std::move(node));
}

Expr Expr::with_args(std::vector<Expr> args) const {
  return Expr({node_->kind, std::move(args), node_->format, node_->shape, node_->band});
}

Expr Expr::with_arg(std::size_t index, Expr arg) const {
  std::vector<Expr> args = node_->args;
  args.at(index) = std::move(arg);
  return with_args(std::move(args));
}

Expr Expr::with_format(Format format) const {
  return Expr({node_->kind, node_->args, format, node_->shape, node_->band});
}

Attention Node::get_attention(Range rows) const {
  const Range queries = rows.shifted(band.first_position);
  if (is<op::Context>()) return {shape[1], shape[2], queries, band.window, band.key_count};
  return {width, is<op::QueryKey>() ? args[0]->shape[2] : 0, queries, band.window, band.key_count};
}

}  // namespace ulpgate
