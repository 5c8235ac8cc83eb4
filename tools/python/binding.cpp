// The module, and its functions of whole models.

#include "tools/python/binding.h"

#include <ranges>

#include "conformance/drift/request.h"
#include "conformance/judge/trace_judge.h"
#include "conformance/match/match.h"
#include "conformance/validate/validate.h"
#include "core/forward.h"
#include "core/parallel.h"
#include "core/text.h"
#include "files/safetensors.h"
#include "files/tokens.h"
#include "reports/check_report.h"
#include "reports/drift_report.h"
#include "reports/export_report.h"
#include "reports/validate_report.h"
#include "tools/python/device_tensor.h"

namespace ulpgate::python {
namespace {

Tensors to_tensors(const std::map<std::string, RawTensor>& arrays) {
  Tensors tensors;
  for (const auto& [name, raw] : arrays) tensors[name] = to_tensor(name, raw);
  return tensors;
}

// An open checkpoint, whose prepared weights stay from one pass to the next as far as memory allows.
class OpenModel {
 public:
  OpenModel(const std::string& path, const RunOptions& options, std::optional<Gpu> gpu)
      : gpu_(std::move(gpu)),
        test_case_{path, open_checkpoint(path), options, {}},
        model_(test_case_.load_model()),
        weights_(std::make_shared<WeightCache>(choose_weight_budget(model_, 2, 1, backend_->get_device()))),
        file_states_(get_file_states()) {}

  // With `stays_on_device`, `receive` gets DLPack capsules.
  void run(const std::vector<Index>& tokens, const std::vector<std::string>& patterns, Index prompt,
           bool stays_on_device,
           const std::function<void(std::string, Index, std::variant<RawTensor, py::capsule>)>& receive) {
    check_tokens(tokens, model_.vocabulary_size, "tokens");
    const StageFilter selected = model_.make_filter(patterns);
    require_unchanged_files();
    const NativeJob job;
    const std::lock_guard lock(mutex_);
    const Index count = std::ssize(tokens);
    const Index chunk = choose_chunk_length(model_, std::clamp<Index>(prompt, 1, count), selected);
    Forward pass(model_, tokens, *backend_, {selected, chunk, weights_, check_interrupt, stays_on_device});
    while (const std::optional<StageRows> rows = pass.next()) {
      pass.set_chunk(std::clamp<Index>(prompt - rows->rows.end, 1, chunk));
      if (rows->is_provisional) continue;
      const Matrix value =
          to_traced_layout(*rows, count).to(stays_on_device ? backend_->get_device() : nullptr);
      const TensorView view = TensorView::from_matrix(value, {value.rows(), value.cols()});
      if (stays_on_device) gpu_.value().backend->synchronize();
      const py::gil_scoped_acquire gil;
      if (stays_on_device) {
        receive(rows->stage->name, rows->rows.begin, to_capsule(view, gpu_.value().index));
      } else {
        receive(rows->stage->name, rows->rows.begin, to_raw_tensor(view));
      }
    }
  }

  [[nodiscard]] Shape get_shape(const std::string& stage, Index tokens) const {
    return model_.get_stage(stage).get_traced_shape(tokens);
  }

  using Trace = std::variant<std::string, std::map<std::string, RawTensor>>;

  [[nodiscard]] Report check(const Trace& trace, const NameMap& names, bool match,
                             const std::string& require) const {
    const Verdict required = parse_required_verdict(require);
    const std::vector<PortTrace> traces = open_traces(trace, names, match);
    return without_gil(
        [&] { return make_report(judge_traces(model_, traces, *backend_, required, check_interrupt)); });
  }

  // This model is the source of `exports`, or else the one that is measured.
  [[nodiscard]] Report drift(DriftRequest request, const std::vector<std::string>& exports,
                             const std::optional<Trace>& trace, const NameMap& names,
                             const OptionalText& baseline) const {
    require_unchanged_files();
    request.run = test_case_.options;
    request.options.progress = check_interrupt;
    request.options.backend = backend_;
    for (const std::string& path : exports) request.models.push_back(open_checkpoint(path));
    if (exports.empty()) request.models = {test_case_.checkpoint};
    if (!exports.empty()) request.source = test_case_.checkpoint;
    if (trace) request.options.port = get_only_trace(open_traces(*trace, names, false));
    if (baseline) request.options.baseline = read_baseline(*baseline);
    return without_gil([&] {
      return std::visit([](const auto& result) { return make_report(result); },
                        run_drift_request(std::move(request)));
    });
  }

 private:
  [[nodiscard]] std::vector<PortTrace> open_traces(const Trace& trace, const NameMap& names,
                                                   bool match) const {
    require_unchanged_files();
    const auto* path = std::get_if<std::string>(&trace);
    Dump dump =
        path != nullptr ? read_dump(*path, model_.architecture) : Dump{to_tensors(std::get<1>(trace))};
    dump.is_unnamed = dump.is_unnamed || match;
    return without_gil([&] {
      return read_port_traces(model_, dump, names, path != nullptr ? *path : "trace", check_interrupt);
    });
  }

  // The size and the modification time of each file.
  using FileStates = std::vector<std::pair<std::uintmax_t, std::filesystem::file_time_type>>;

  [[nodiscard]] FileStates get_file_states() const {
    const auto get_state = [](const std::filesystem::path& path) {
      std::error_code absent;
      return std::pair(std::filesystem::file_size(path, absent),
                       std::filesystem::last_write_time(path, absent));
    };
    return files_ | std::views::transform(get_state) | std::ranges::to<FileStates>();
  }

  // The weights are mapped, so reading a file that was cut short would kill the process. One that was deleted
  // stays readable.
  void require_unchanged_files() const {
    for (const auto& [path, before, now] : std::views::zip(files_, file_states_, get_file_states())) {
      if (now != before && std::filesystem::exists(path))
        fail("{}: has changed since the model was opened; open it again", path.string());
    }
  }

  std::optional<Gpu> gpu_;
  std::shared_ptr<const Backend> backend_ =
      gpu_ ? gpu_->backend : std::shared_ptr<const Backend>(std::make_shared<Kernels>(get_kernels()));
  Case test_case_;
  Model model_;
  std::shared_ptr<WeightCache> weights_;
  std::vector<std::filesystem::path> files_ =
      test_case_.checkpoint.files |
      std::views::transform([](const auto& path) { return std::filesystem::absolute(path); }) |
      std::ranges::to<std::vector>();
  FileStates file_states_;
  std::recursive_mutex mutex_;  // `receive` may run the model too
};

void bind_models(py::module_& module) {
  py::class_<RunOptions>(module, "RunOptions")
      .def(py::init([](const OptionalText& dtype, std::map<std::string, std::string> overrides) {
        return RunOptions{get_format(dtype), std::move(overrides)};
      }));
  py::class_<DriftRequest>(module, "DriftRequest")
      .def(py::init([](Corpus corpus, bool is_text, std::optional<Index> window, std::optional<double> max_kl,
                       bool is_attributed, std::vector<std::string> comparisons, Index precision) {
        return DriftRequest{.corpus = std::move(corpus),
                            .is_text = is_text,
                            .window_length = window,
                            .max_kl = max_kl,
                            .is_attributed = is_attributed,
                            .options = {.comparisons = std::move(comparisons), .precision_bits = precision}};
      }));
  py::class_<OpenModel>(module, "Model")
      .def(py::init<const std::string&, const RunOptions&, std::optional<Gpu>>(), InDefaultEnvironment())
      .def("run", &OpenModel::run)
      .def("get_shape", &OpenModel::get_shape)
      .def("check", &OpenModel::check, InDefaultEnvironment())
      .def("drift", &OpenModel::drift, InDefaultEnvironment());
  module.def(
      "validate",
      [](const std::string& path, const std::string& source, const RunOptions& options, bool forward,
         bool is_strict) {
        return without_gil([&] {
          return make_report(validate(path, {source, options, forward, check_interrupt, is_strict}));
        });
      },
      InDefaultEnvironment());
  module.def("check_output", [](const std::string& path) { const OutputFile trial(path); });
  module.def("write_tensors", [](const std::string& path, const std::map<std::string, RawTensor>& arrays,
                                 bool is_unnamed) {
    write_safetensors(path, to_tensors(arrays), is_unnamed ? Metadata{kUnnamedMetadata} : Metadata());
  });
  module.def("write_text",
             [](const std::string& path, const std::string& text) { write_text_file(path, text); });
}

}  // namespace
}  // namespace ulpgate::python

PYBIND11_MODULE(_core, module) {
  using namespace ulpgate;
  namespace py = pybind11;
  using python::Report;
  py::register_exception<Error>(module, "Error", PyExc_ValueError);
  module.attr("version") = std::string(get_version());
  module.def("set_threads", set_thread_count);
  py::class_<Report>(module, "Report")
      .def_readonly("json", &Report::json)
      .def(
          "text", [](const Report& report) { return to_terminal(report.document); },
          python::InDefaultEnvironment())
      .def(
          "markdown", [](const Report& report) { return to_markdown(report.document); },
          python::InDefaultEnvironment())
      .def(
          "junit", [](const Report& report) { return to_junit(report.document); },
          python::InDefaultEnvironment())
      .def(
          "html", [](const Report& report) { return to_html(report.document); },
          python::InDefaultEnvironment());
  py::module_::import("atexit").attr("register")(py::cpp_function(python::NativeJob::stop_all));
  py::module_::import("os").attr("register_at_fork")(py::arg("after_in_child") =
                                                         py::cpp_function(python::NativeJob::forget_all));
  py::class_<python::Gpu>(module, "Gpu")
      .def(py::init<int, std::uintptr_t>())
      .def(
          "synchronize", [](const python::Gpu& gpu) { gpu.backend->synchronize(); },
          py::call_guard<py::gil_scoped_release>());
  python::bind_operators(module);
  python::bind_formulas(module);
  python::bind_models(module);
}
