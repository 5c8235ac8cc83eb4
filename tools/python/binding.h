#pragma once

#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cfenv>
#include <chrono>

#include "core/progress.h"
#include "core/tensor.h"
#include "core/tensor_view.h"
#include "core/text.h"
#include "reports/check_report.h"
#include "reports/drift_report.h"
#include "reports/validate_report.h"
#include "ulpgate/ulpgate.h"

// The Python package's native half. Tensors cross as NumPy arrays of raw bits with a dtype's name, and
// results as rendered text; ulpgate/*.py gives both their Python form.
namespace ulpgate::python {

namespace py = pybind11;

using RawTensor = std::pair<py::array, std::string>;  // C-contiguous and aligned; and a dtype such as "BF16"
using OptionalText = std::optional<std::string>;

inline const Kernels& get_kernels() {
  static const Kernels shared;
  return shared;
}

// While it lives, this thread has the default floating-point environment, x87 included: parsing and printing
// numbers depend on that, as the arithmetic does not.
class DefaultCEnvironment {
 public:
  DefaultCEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultCEnvironment(const DefaultCEnvironment&) = delete;
  DefaultCEnvironment& operator=(const DefaultCEnvironment&) = delete;
  ~DefaultCEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

using InDefaultEnvironment = py::call_guard<DefaultCEnvironment>;

// While it lives, the GIL is released. The job takes it back now and then, to see whether Ctrl-C was pressed.
class NativeJob {
 public:
  NativeJob() : previous_poll_(std::exchange(poll_host, poll_signals)) {}
  NativeJob(const NativeJob&) = delete;
  NativeJob& operator=(const NativeJob&) = delete;
  ~NativeJob() { poll_host = previous_poll_; }

  // For atexit. A daemon thread that is at work would crash once the interpreter and the statics are gone.
  static void stop_all() {
    const py::gil_scoped_release released;
    interrupt_requested = true;
    for (int count = Counted::count; count > 0; count = Counted::count) Counted::count.wait(count);
    interrupt_requested = false;
  }
  // The child of a fork has none of its parent's threads.
  static void forget_all() { Counted::count = 0; }

 private:
  struct Counted {
    Counted() { ++count; }
    Counted(const Counted&) = delete;
    Counted& operator=(const Counted&) = delete;
    ~Counted() {
      --count;
      count.notify_all();
    }
    static inline std::atomic<int> count = 0;
  };

  static void poll_signals() {
    thread_local std::chrono::steady_clock::time_point last_poll;
    const auto now = std::chrono::steady_clock::now();
    if (now - last_poll < std::chrono::milliseconds(50)) return;
    last_poll = now;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  Counted counted_;  // until the GIL is held again
  py::gil_scoped_release released_;
  void (*previous_poll_)();
};

inline void check_interrupt(std::string_view /*activity*/, double /*fraction*/) { stop_if_interrupted(); }

// The array must outlive the tensor.
inline Tensor to_tensor(const std::string& name, const RawTensor& raw) {
  const py::array& array = raw.first;
  const std::span bytes(static_cast<const std::byte*>(array.data()), array.nbytes());
  return {name, raw.second, {array.shape(), array.shape() + array.ndim()}, "argument", [bytes](Range range) {
            return Bytes{bytes.subspan(range.begin, range.size()), nullptr};
          }};
}

// The array shares the view's memory.
inline RawTensor to_raw_tensor(const TensorView& view) {
  using Owner = std::shared_ptr<const void>;
  const py::capsule owner(new Owner(view.owner), [](void* pointer) { delete static_cast<Owner*>(pointer); });
  Shape byte_strides = view.strides;
  for (Index& stride : byte_strides) stride *= view.element_bytes;
  return {py::array(py::dtype(format_text("i{}", view.element_bytes)), view.shape, byte_strides, view.data,
                    owner),
          std::string(get_storage(view.dtype).safetensors_name)};
}

inline std::optional<Format> get_format(const OptionalText& dtype) {
  return dtype ? Tensor{{}, *dtype, {}, {}, {}}.format() : std::nullopt;
}

template <typename Work>
auto without_gil(const Work& work) {
  const NativeJob job;
  return work();
}

struct Report {
  Document document;
  std::string json;
};

template <typename... Result>
Report make_report(const Result&... result) {
  return {to_document(result...), to_json(result...)};
}

void bind_operators(py::module_& module);
void bind_formulas(py::module_& module);

}  // namespace ulpgate::python
