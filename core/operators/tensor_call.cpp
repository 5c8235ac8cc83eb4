#include "core/operators/tensor_call.h"

#include <ranges>

#include "core/error.h"
#include "core/layout.h"

namespace ulpgate {
namespace {

Shape drop_last_axes(const Shape& shape, Index axis_count) {
  return {shape.begin(), shape.end() - std::min(axis_count, std::ssize(shape))};
}

Shape append_axes(Shape shape, const Shape& axes) {
  shape.append_range(axes);
  return shape;
}

Index count_positions(const Shape& channels_shape) {
  return count_elements({channels_shape.begin() + 2, channels_shape.end()});
}

// A mask's shape with an axis for each of q's. Axes along which it is constant keep the extent 1 if they are
// the heads, or are all but the last two.
Shape get_mask_shape(const Shape& mask, const Shape& query_shape, Index key_count) {
  Shape shape = append_axes(drop_last_axes(query_shape, 1), {key_count});
  if (count_elements(drop_last_axes(mask, 2)) == 1) {
    std::fill(shape.begin(), shape.end() - 2, 1);
  } else if (mask[mask.size() - 3] == 1) {
    shape[shape.size() - 3] = 1;
  }
  return shape;
}

Matrix to_matrix(const TensorView& tensor, Layout layout, const Shape& first_shape) {
  const Index rank = std::ssize(tensor.shape);
  switch (layout) {
    case Layout::rows:
    case Layout::vector:
    case Layout::matrices:
    case Layout::table: return tensor.to_matrix(count_elements(drop_last_axes(tensor.shape, 1)));
    case Layout::channels:
    case Layout::tokens_heads: return tensor.to_matrix(tensor.shape[0]);
    case Layout::channel_vector: return repeat_blocks(tensor.to_matrix(1), 1, count_positions(first_shape));
    case Layout::heads_tokens:
    case Layout::scores:
      return tensor.permute(move_axis(rank, rank - 2, 0)).to_matrix(tensor.shape[rank - 2]);
    case Layout::heads:
    case Layout::state: return tensor.to_matrix(1);
  }
  std::unreachable();
}

// From a row for each token to [..., T, D].
TensorView to_heads_first(const Matrix& matrix, const Shape& leading_axes) {
  const Index rank = std::ssize(leading_axes) + 2;
  const Shape shape =
      append_axes(append_axes({matrix.rows()}, leading_axes), {matrix.cols() / count_elements(leading_axes)});
  return TensorView::from_matrix(matrix, shape).permute(move_axis(rank, 0, rank - 2));
}

Shape get_rows_shape(const Matrix& matrix, const Shape& example) {
  if (example.size() < 2)
    return example.size() == 1 && matrix.rows() == 1 ? Shape{matrix.cols()}
                                                     : Shape{matrix.rows(), matrix.cols()};
  Shape batch = drop_last_axes(example, 2);
  if (matrix.rows() % count_elements(batch) != 0) std::ranges::fill(batch, 1);
  return append_axes(batch, {matrix.rows() / count_elements(batch), matrix.cols()});
}

TensorView to_tensor(const OperatorCall& call, std::size_t index, Layout layout, const Shape& example) {
  const Matrix& matrix = call.inputs[index];
  const Index width = call.inputs[0].cols();
  const Index head_size = call.options.head_size > 0 ? call.options.head_size : width;
  const auto view = [&](Shape shape) { return TensorView::from_matrix(matrix, std::move(shape)); };
  const auto view_heads = [&](Index head_count) {
    Shape axes = example.empty() ? Shape{1} : drop_last_axes(example, 2);
    if (!axes.empty()) axes.back() = head_count / count_elements(drop_last_axes(axes, 1));
    const TensorView permuted =
        to_heads_first(matrix, layout == Layout::scores && head_count == 1 ? Shape() : axes);
    return TensorView::from_matrix(permuted.to_matrix(1), permuted.shape);
  };
  switch (layout) {
    case Layout::rows: return view(get_rows_shape(matrix, example));
    case Layout::matrices:
    case Layout::table: return view({matrix.rows(), matrix.cols()});
    case Layout::channels:
      return view(example.empty() ? Shape{matrix.rows(), width}
                                  : append_axes({matrix.rows()}, {example.begin() + 1, example.end()}));
    case Layout::vector: return view({matrix.cols()});
    case Layout::channel_vector: {
      const Index channel_count = example.empty() ? width : example[1];
      return TensorView::from_matrix(matrix.reshaped(channel_count, width / channel_count).slice_cols({0, 1}),
                                     {channel_count});
    }
    case Layout::tokens_heads:
      return view(example.size() == 2 ? Shape{matrix.rows(), width}
                                      : Shape{matrix.rows(), width / head_size, head_size});
    case Layout::heads_tokens:
      return view_heads(call.inputs[std::min<std::size_t>(index, 1)].cols() / head_size);
    case Layout::scores: return view_heads(matrix.cols() / call.inputs[1].rows());
    case Layout::heads: return view({width / head_size, head_size});
    case Layout::state: return view({width / head_size, head_size, head_size});
  }
  std::unreachable();
}

// `shapes` are those of the inputs up to this one.
void check_layout(const OperatorSpec& spec, std::span<const Shape> shapes, const OperatorOptions& options) {
  const InputSpec& input = spec.inputs[shapes.size() - 1];
  const Shape& shape = shapes.back();
  const Shape& first = shapes.front();
  const auto require = [&](bool condition, std::string_view expected) {
    if (condition) return;
    fail("{}: {} has shape {}; expected {}{}", spec.name, input.name, describe(shape), expected,
         shapes.size() == 1 ? "" : format_text(", for {} of shape {}", spec.inputs[0].name, describe(first)));
  };
  switch (input.layout) {
    case Layout::rows: return;
    case Layout::vector: return require(count_elements(drop_last_axes(shape, 1)) == 1, "one axis");
    case Layout::matrices: return require(!shape.empty(), "[..., N, K]");
    case Layout::channels:
      require(shape.size() >= 2, "[N, C, ...]");
      return require(options.groups > 0 && shape[1] % options.groups == 0,
                     format_text("a channel count that groups={} divides", options.groups));
    case Layout::channel_vector:
      return require(count_elements(shape) == first[1] && std::ranges::contains(shape, first[1]), "[C]");
    case Layout::tokens_heads:
      return require((shape.size() == 2 || shape.size() == 3) && shape == first, "[T, heads, D]");
    case Layout::table: return require(!shape.empty() && shape.back() == first.back(), "[T, D]");
    case Layout::heads:
      return require(shape.size() == 2 && (first.size() == 2 || shape == Shape{first[1], first[2]}),
                     "[heads, head size]");
    case Layout::state: {
      const Shape& bonus = shapes[shapes.size() - 2];
      return require(shape == append_axes(bonus, {bonus[1]}), "[heads, head size, head size]");
    }
    case Layout::heads_tokens:
      require(shape.size() >= 2 && shape.size() == first.size(), "[..., heads, T, D]");
      if (shapes.size() == 3)
        return require(drop_last_axes(shape, 1) == drop_last_axes(shapes[1], 1),
                       "the batch, heads and length of k");
      return require(drop_last_axes(shape, 3) == drop_last_axes(first, 3) && shape.back() == first.back(),
                     "the same batch and head size");
    case Layout::scores: {
      const Shape scores = append_axes(drop_last_axes(first, 1), {shapes[1][first.size() - 2]});
      return require(broadcast_shapes(shape, scores) == scores, "one that broadcasts to " + describe(scores));
    }
  }
}

}  // namespace

Shape move_axis(Index rank, Index source, Index destination) {
  auto axes = std::views::iota(Index{0}, rank) | std::ranges::to<Shape>();
  axes.erase(axes.begin() + source);
  axes.insert(axes.begin() + destination, source);
  return axes;
}

TensorCall::TensorCall(std::string_view name, std::span<const std::optional<TensorView>> inputs,
                       const OperatorOptions& options)
    : spec_(get_operator(name)), calls_{{std::string(name), std::vector<Matrix>(inputs.size()), options}} {
  std::vector<Shape> shapes;
  std::vector<TensorView> given;
  for (const auto& [input, tensor, matrix] : std::views::zip(spec_.inputs, inputs, calls_[0].inputs)) {
    if (tensor ? count_elements(tensor->shape) == 0 : !input.is_optional)
      fail("{}: {} is missing or empty", name, input.name);
    shapes.push_back(tensor ? tensor->shape : Shape());
    if (!tensor) continue;
    check_layout(spec_, shapes, options);
    if (input.defines_head_size) calls_[0].options.head_size = tensor->shape.back();
    given.push_back(
        input.layout == Layout::scores
            ? tensor->broadcast_to(get_mask_shape(tensor->shape, shapes[0], calls_[0].inputs[1].rows()))
            : *tensor);
    matrix = to_matrix(given.back(), input.layout, shapes[0]);
  }
  if (shapes.empty()) fail("{}: has no input", name);
  first_shape_ = shapes[0];
  if (shapes.size() > 1 && spec_.inputs[1].layout == Layout::matrices && shapes[1].size() > 2)
    split_batches(given[0], given[1]);
}

void TensorCall::split_batches(const TensorView& x, const TensorView& weight) {
  const std::expected<Shape, std::string> batch =
      broadcast_shapes(drop_last_axes(x.shape, 2), drop_last_axes(weight.shape, 2));
  if (x.shape.size() < 2 || !batch)
    fail("{}: x has shape {}; expected [..., M, K] for a weight of shape {}", spec_.name, describe(x.shape),
         describe(weight.shape));
  const auto expand_batch = [&](const TensorView& tensor) {
    return tensor.broadcast_to(append_axes(*batch, {tensor.shape.end() - 2, tensor.shape.end()}));
  };
  first_shape_ = expand_batch(x).shape;
  calls_.resize(count_elements(*batch), calls_[0]);
  for (const auto& [index, tensor] : {std::pair(0, x), {1, weight}}) {
    const Matrix all = to_matrix(expand_batch(tensor), Layout::rows, {});
    for (auto&& [i, call] : std::views::enumerate(calls_))
      call.inputs[index] = all.slice_rows(get_block(i, all.rows() / std::ssize(calls_)));
  }
}

// Only the last axis can change its extent.
Shape TensorCall::get_result_shape(Index column_count) const {
  Shape shape = first_shape_;
  if (!shape.empty()) shape.back() = shape.back() * column_count / calls_[0].inputs[0].cols();
  return shape;
}

TensorView TensorCall::run(const Operators& operators) const {
  const Matrix result = stack_rows(calls_ | std::views::transform([&](const OperatorCall& call) {
                                     return run_operator(operators, call);
                                   }) |
                                   std::ranges::to<std::vector>());
  return spec_.inputs[0].layout == Layout::heads_tokens
             ? to_heads_first(result, drop_last_axes(first_shape_, 2))
             : TensorView::from_matrix(result, get_result_shape(result.cols()));
}

Matrix TensorCall::to_result_matrix(const TensorView& output) const {
  const Shape expected = get_result_shape(build_formula(calls_[0])->width);
  if (output.shape != expected) {
    fail("{}: the output has shape {}, but these inputs give {}", spec_.name, describe(output.shape),
         describe(expected));
  }
  return to_matrix(output, spec_.inputs[0].layout, first_shape_);
}

std::vector<TensorView> to_tensors(const OperatorCall& call, const Shape& example) {
  std::vector<TensorView> tensors;
  for (const auto& [index, input] :
       std::views::enumerate(get_operator(call.name).inputs) | std::views::take(call.inputs.size()))
    tensors.push_back(to_tensor(call, index, input.layout, example));
  return tensors;
}

}  // namespace ulpgate
