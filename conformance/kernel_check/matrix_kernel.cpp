// check_kernel for a C++ function of matrices.

#include <ranges>

#include "conformance/kernel_check/examples.h"
#include "conformance/kernel_check/kernel_check.h"
#include "core/error.h"

namespace ulpgate {
namespace {

// A Matrix has a stride between its rows, but none between its columns.
Matrix copy_in_layout(const Matrix& x, MemoryLayout layout) {
  constexpr Index kGap = 8;
  if (x.empty() || !is_floating_point(x.format()) || layout == MemoryLayout::contiguous) return x.clone();
  const bool is_padded = layout == MemoryLayout::padded;
  const Matrix buffer =
      Matrix::generate(x.format(), is_padded ? x.rows() : 1, (is_padded ? x.cols() : x.size()) + kGap,
                       [](Index, Index) { return kNaN; });
  Matrix copy = is_padded ? buffer.slice_cols({0, x.cols()})
                          : buffer.slice_cols({1, x.size() + 1}).reshaped(x.rows(), x.cols());
  copy.copy_from(x);
  return copy;
}

Matrix run_on_copy(const UserKernel& kernel, OperatorCall call, MemoryLayout layout) {
  for (Matrix& input : call.inputs) input = copy_in_layout(input, layout);
  return kernel(call).clone();
}

KernelReport check_matrix_kernel(const std::vector<OperatorCall>& examples, bool are_builtin,
                                 std::size_t input_count, const UserKernel& kernel,
                                 const KernelSettings& settings) {
  KernelReport report = run_kernel_check(
      examples, are_builtin,
      {[&](const OperatorCall& call, MemoryLayout layout) { return run_on_copy(kernel, call, layout); },
       {MemoryLayout::padded, MemoryLayout::misaligned},
       {input_count}},
      settings);
  report.replay = format_text("ulpgate::replay_kernel({:?}, kernel)", report.saved_inputs);
  return report;
}

}  // namespace

KernelReport check_kernel(const OperatorCall& example, const UserKernel& kernel,
                          const KernelSettings& settings) {
  build_formula(example);
  OperatorCall complete = example;
  for (const auto& [spec, input] : std::views::zip(get_operator(example.name).inputs, example.inputs)) {
    if (input.empty())
      fail("{}: the example's {} is empty; leave out only the last inputs", example.name, spec.name);
    if (spec.layout == Layout::table) complete.options.head_size = input.cols();
  }
  return check_matrix_kernel({complete}, false, example.inputs.size(), kernel, settings);
}

KernelReport check_kernel(const std::string& name, const UserKernel& kernel, Format format,
                          const OperatorOptions& options, Verdict required, std::uint64_t seed) {
  return check_matrix_kernel(make_builtin_examples(name, format, options), true, count_usual_inputs(name),
                             kernel, {required, seed});
}

StageVerdict replay_kernel(const std::string& path, const UserKernel& kernel) {
  const SavedCase saved = read_saved_case(path);
  return judge_call(saved.call, run_on_copy(kernel, saved.call, saved.layout));
}

}  // namespace ulpgate
