#include "conformance/kernel_check/examples.h"

#include <ranges>

#include "core/error.h"
#include "core/operators/table.h"

namespace ulpgate {
namespace {

struct ExampleSizes {
  Index width;      // of the first input, or of one of its heads
  Index count = 1;  // of outputs, or of heads
  Index kv_head_count = 1;
};

std::vector<ExampleSizes> list_sizes(const OperatorSpec& spec, const OperatorOptions& options) {
  const auto has_layout = [&](Layout layout) {
    return std::ranges::contains(spec.inputs, layout, &InputSpec::layout);
  };
  if (has_layout(Layout::matrices)) {
    return {{128, 32}, {1, 27},    {7, 27},    {32, 27},   {33, 141},  {127, 27},
            {200, 27}, {72, 1031}, {1280, 27}, {3328, 11}, {5120, 11}, {17920, 11}};
  }
  if (has_layout(Layout::scores)) return {{64, 4, 2}, {128, 2, 2}, {32, 3, 1}};
  if (has_layout(Layout::table)) return {{64, 3}, {128, 2}, {32, 9}};
  if (has_layout(Layout::state)) return {{64, 2}, {32, 3}};
  if (has_layout(Layout::channels))
    return {{64 * options.groups}, {9 * options.groups}, {131 * options.groups}, {2560 * options.groups}};
  if (spec.is_elementwise) return {{256}, {22}, {1027}};
  return {{128}, {2}, {22}, {72}, {131}, {1280}, {5120}, {16390}};
}

}  // namespace

std::vector<OperatorCall> make_builtin_examples(const std::string& name, Format format,
                                                const OperatorOptions& options) {
  constexpr Index kMaxGroupCount = 1024;
  const OperatorSpec& spec = get_operator(name);
  if (!is_operand_format(format)) fail("{}: the inputs must be bf16, fp16 or fp32", name);
  if (options.groups < 1 || options.groups > kMaxGroupCount)
    fail("{}: groups is {}; without an example, expected 1 to {}", name, options.groups, kMaxGroupCount);
  std::vector<OperatorCall> examples;
  for (const auto [width, count, kv_head_count] : list_sizes(spec, options)) {
    OperatorCall& call = examples.emplace_back(name, std::vector<Matrix>(), options);
    call.options.head_size = width;
    for (const InputSpec& input : spec.inputs) {
      if (input.is_optional) break;
      Index column_count = width;
      if (input.layout == Layout::heads_tokens)
        column_count *= input.rows == Dimension::keys ? kv_head_count : count;
      if (input.layout == Layout::tokens_heads || input.layout == Layout::heads) column_count *= count;
      call.inputs.push_back(Matrix::zeros(input.is_fp32 ? Format::fp32 : format,
                                          input.rows == Dimension::outputs ? count : 1, column_count));
    }
  }
  return examples;
}

OperatorCall with_input_count(OperatorCall call, std::size_t input_count) {
  const Matrix first = call.inputs[0];
  for (const InputSpec& input : get_operator(call.name).inputs | std::views::take(input_count) |
                                    std::views::drop(call.inputs.size())) {
    const auto add = [&](Format format, Index row_count, Index column_count, double value) {
      call.inputs.push_back(
          Matrix::generate(format, row_count, column_count, [=](Index, Index) { return value; }));
    };
    if (input.layout == Layout::scores) {
      add(Format::boolean, first.rows(), call.inputs[1].rows(), 1);
    } else if (input.layout == Layout::state) {
      add(Format::fp32, 1,
          first.cols() * (call.options.head_size > 0 ? call.options.head_size : first.cols()), 0);
    } else {
      add(first.format(), 1, input.columns == Dimension::outputs ? call.inputs[1].rows() : first.cols(), 1);
    }
  }
  call.inputs.resize(input_count);
  return call;
}

std::size_t count_usual_inputs(const std::string& name) {
  const std::vector<InputSpec>& inputs = get_operator(name).inputs;
  const bool is_norm = inputs.size() > 1 && inputs[1].is_optional;
  return is_norm ? inputs.size() : std::ranges::count(inputs, false, &InputSpec::is_optional);
}

}  // namespace ulpgate
