// Single operators: running them, and judging other implementations of them.

#include <ranges>

#include "conformance/judge/call_judge.h"
#include "conformance/judge/trace_judge.h"
#include "conformance/kernel_check/examples.h"
#include "conformance/kernel_check/kernel_check.h"
#include "tools/python/device_tensor.h"

namespace ulpgate::python {
namespace {

using Inputs = std::vector<std::optional<RawTensor>>;
using Views = std::vector<std::optional<TensorView>>;
// Takes the operator's name, the inputs and the name of a memory layout. Returns the output, or why the
// kernel rejects them.
using PythonKernel =
    std::function<std::variant<std::string, RawTensor>(std::string, Inputs, std::string_view)>;

TensorView to_view(const RawTensor& raw) {
  const Tensor tensor = to_tensor("tensor", raw);
  return TensorView::from_matrix(tensor.dtype == "BOOL"
                                     ? Matrix::view(Format::boolean, 1, tensor.size(), raw.first.data())
                                     : tensor.read_rows({0, 1}, tensor.size()),
                                 tensor.shape);
}

Views to_views(const Inputs& inputs) {
  return inputs |
         std::views::transform([](const std::optional<RawTensor>& raw) { return raw.transform(to_view); }) |
         std::ranges::to<Views>();
}

py::capsule run_on_device(const Gpu& gpu, const std::string& name,
                          const std::vector<std::optional<std::variant<py::capsule, RawTensor>>>& inputs,
                          const OperatorOptions& options) {
  const Overloaded convert{
      [&](const py::capsule& capsule) { return from_capsule(capsule, gpu.backend->get_device()); },
      [](const RawTensor& raw) { return to_view(raw); }};
  Views views;
  for (const auto& input : inputs)
    views.push_back(input.transform([&](const auto& tensor) { return std::visit(convert, tensor); }));
  return to_capsule(without_gil([&] { return TensorCall(name, views, options).run(*gpu.backend); }),
                    gpu.index);
}

Matrix run_kernel(const PythonKernel& kernel, const OperatorCall& call, MemoryLayout layout,
                  const Shape& first_shape) {
  const std::vector<TensorView> tensors = to_tensors(call, first_shape);
  const auto result =
      kernel(call.name, tensors | std::views::transform(to_raw_tensor) | std::ranges::to<Inputs>(),
             get_name(layout));
  if (const auto* rejection = std::get_if<std::string>(&result)) throw Error(*rejection);
  return TensorCall(call.name, Views(tensors.begin(), tensors.end()), call.options)
      .to_result_matrix(to_view(std::get<RawTensor>(result)))
      .clone();
}

// `replay_suffix` is the rest of the printed call, after the path.
Report check_python_kernel(const PythonKernel& kernel, const std::string& name, const Inputs& example,
                           const OptionalText& dtype, const OperatorOptions& options,
                           const KernelSettings& settings, const std::vector<std::size_t>& input_counts,
                           const std::string& replay_suffix) {
  const Views views = to_views(example);
  const std::vector<OperatorCall> examples =
      example.empty() ? make_builtin_examples(name, get_format(dtype).value_or(Format::fp64), options)
                      : TensorCall(name, views, options).get_calls();
  if (!example.empty() && examples.size() > 1)
    fail("{}: the example has a batch of weights; expected one [N, K]", name);
  const Shape first_shape = views.empty() ? Shape() : views[0].value_or(TensorView{}).shape;
  using enum MemoryLayout;
  KernelReport report = run_kernel_check(examples, example.empty(),
                                         {[&](const OperatorCall& call, MemoryLayout layout) {
                                            return run_kernel(kernel, call, layout, first_shape);
                                          },
                                          {padded, transposed, permuted, misaligned},
                                          input_counts,
                                          first_shape},
                                         settings);
  report.replay = format_text("ulpgate.replay({}, kernel{})",
                              std::string(py::repr(py::str(report.saved_inputs))), replay_suffix);
  return make_report(report);
}

// The setter of an option whose values are two names, the second of which means tanh.
auto make_tanh_setter(const char* option, const std::string& usual) {
  return [=](OperatorOptions& options, const std::string& value) {
    options.uses_tanh = find_name_index(option, value, std::vector<std::string>{usual, "tanh"}) == 1;
  };
}

}  // namespace

void bind_operators(py::module_& module) {
  py::class_<OperatorOptions>(module, "Options")
      .def(py::init<>())
      .def_readwrite("eps", &OperatorOptions::epsilon)
      .def_readwrite("groups", &OperatorOptions::groups)
      .def_readwrite("scale", &OperatorOptions::scale)
      .def_readwrite("window", &OperatorOptions::window)
      .def_readwrite("causal", &OperatorOptions::causal)
      .def_readwrite("softcap", &OperatorOptions::softcap)
      .def_readwrite("interleaved", &OperatorOptions::interleaved)
      .def_readwrite("a", &OperatorOptions::a)
      .def_readwrite("b", &OperatorOptions::b)
      .def_readwrite("c", &OperatorOptions::c)
      .def_property("approximate", nullptr, make_tanh_setter("approximation", "none"))
      .def_property("kind", nullptr, make_tanh_setter("kind", "sigmoid"))
      .def_property("out_dtype", nullptr, [](OperatorOptions& options, const std::string& dtype) {
        options.format = get_format(dtype);
      });
  py::class_<KernelSettings>(module, "KernelSettings")
      .def(py::init([](const std::string& require, std::uint64_t seed, bool has_fixed_shapes,
                       bool is_contiguous, bool must_be_repeatable, bool must_be_batch_invariant,
                       const std::string& directory) {
        return KernelSettings{
            parse_required_verdict(require), seed,     has_fixed_shapes, is_contiguous, must_be_repeatable,
            must_be_batch_invariant,         directory};
      }));
  py::class_<InputSpec>(module, "InputSpec")
      .def_readonly("name", &InputSpec::name)
      .def_readonly("is_optional", &InputSpec::is_optional)
      .def_readonly("is_fp32", &InputSpec::is_fp32);

  module.def("list_options", [](const std::string& name) { return get_operator(name).options; });
  module.def("list_inputs", [](const std::string& name) { return get_operator(name).inputs; });
  module.def("count_usual_inputs", count_usual_inputs);
  module.def("run", [](const std::string& name, const Inputs& inputs, const OperatorOptions& options) {
    const TensorCall call(name, to_views(inputs), options);
    return to_raw_tensor(without_gil([&] { return call.run(get_kernels()); }));
  });
  module.def("run_on_device", run_on_device);
  module.def(
      "judge",
      [](const std::string& name, const Inputs& inputs, const OperatorOptions& options,
         const RawTensor& output, const std::string& require) {
        const Views views = to_views(inputs);
        const TensorView values = to_view(output);
        const Verdict required = parse_required_verdict(require);
        return without_gil(
            [&] { return make_report(judge::judge_tensors(name, views, options, values), required); });
      },
      InDefaultEnvironment());
  module.def("check_kernel", check_python_kernel, InDefaultEnvironment());
  module.def("replay", [](const PythonKernel& kernel, const std::string& path, const std::string& require) {
    const SavedCase saved = read_saved_case(path);
    return make_report(
        judge_call(saved.call, run_kernel(kernel, saved.call, saved.layout, saved.first_shape)),
        parse_required_verdict(require));
  });
}

}  // namespace ulpgate::python
