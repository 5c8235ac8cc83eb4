// Each operator at the models' real shapes. Names read OPERATOR/IMPLEMENTATION/FORMAT/DETAILS.

#include <benchmark/benchmark.h>

#include "conformance/interpreters/eigen/product.h"
#include "core/operators/hard_calls.h"
#include "core/parallel.h"
#include "core/text.h"
#include "ulpgate/ulpgate.h"

namespace ulpgate {
namespace {

using MakeCall = std::function<OperatorCall(Random&)>;

Matrix normal(Format format, Index rows, Index cols, Random& random) {
  return generate_matrix(Pattern::normal, format, rows, cols, random).clone();
}

void count_work(benchmark::State& state, const char* unit, Index per_iteration) {
  state.counters[unit] = {static_cast<double>(per_iteration), benchmark::Counter::kIsIterationInvariantRate};
}

// With no path, the reference.
void add(const std::string& name, std::optional<Path> path, Format format, const std::string& details,
         const MakeCall& make) {
  const std::string full_name =
      format_text("{}/{}/{}/{}", name, path ? get_name(*path) : "reference", get_name(format), details);
  benchmark::RegisterBenchmark(
      full_name.c_str(),
      [=](benchmark::State& state) {
        Random random(1);
        OperatorCall call = make(random);
        for (Matrix& input : call.inputs) input = input.clone();
        const std::unique_ptr<Operators> operators =
            path ? std::unique_ptr<Operators>(std::make_unique<Kernels>(*path))
                 : std::make_unique<Reference>();
        run_operator(*operators, call);  // builds any table
        for ([[maybe_unused]] auto iteration : state)
          benchmark::DoNotOptimize(run_operator(*operators, call));
        name == "linear" ? count_work(state, "flop", 2 * call.inputs[0].size() * call.inputs[1].rows())
                         : count_work(state, "values", call.inputs[0].size());
      })
      ->UseRealTime()
      ->Unit(benchmark::kMicrosecond);
}

void add_eigen(Index rows, Index outputs, Index depth) {
  benchmark::RegisterBenchmark(
      format_text("linear/eigen/fp32/{}x{}x{}", rows, outputs, depth).c_str(),
      [=](benchmark::State& state) {
        Random random(1);
        const Matrix x = normal(Format::fp32, rows, depth, random);
        const Matrix weight = normal(Format::fp32, outputs, depth, random);
        const Matrix y(Format::fp32, rows, outputs);
        for ([[maybe_unused]] auto iteration : state) {
          parallel_for(outputs, ceil_div(outputs, get_thread_count()), [&](Range output_block) {
            plain::multiply<float>({x.at<float>(0), weight.at<float>(output_block.begin),
                                    y.at<float>(0, output_block.begin), rows, output_block.size(), depth,
                                    outputs});
          });
        }
        count_work(state, "flop", 2 * rows * outputs * depth);
      })
      ->UseRealTime()
      ->Unit(benchmark::kMicrosecond);
}

void add_linear_maps() {
  struct Size {
    Format format;
    Index outputs;
    Index depth;
  };
  for (const Size size : {Size{Format::bf16, 3328, 1280},
                          {Format::bf16, 1280, 3328},
                          {Format::bf16, 5120, 5120},
                          {Format::fp16, 5120, 5120},
                          {Format::fp16, 5120, 17920}}) {
    for (const Index rows : {1, 3, 17, 100, 512}) {
      for (const Path path : list_available_paths()) {
        if (path == Path::portable && rows > 17) continue;
        add("linear", path, size.format, format_text("{}x{}x{}", rows, size.outputs, size.depth),
            [=](Random& random) {
              return make_hard_linear(Pattern::normal, size.format, size.format, rows, size.outputs,
                                      size.depth, random);
            });
      }
      if (size.format == Format::bf16) add_eigen(rows, size.outputs, size.depth);
    }
  }
}

void add_other_operators(Path path, Index rows) {
  const auto shaped = [&](const std::string& name, Format format, Index width, Index same_rows,
                          Index single_rows, OperatorOptions options = {}) {
    add(name, path, format, format_text("{}x{}", rows, width), [=](Random& random) {
      OperatorCall call{name, {}, options};
      for (Index i = 0; i < same_rows + single_rows; ++i) {
        const bool is_table = name == "rope" && i > 0;
        const bool is_shared = name == "attention" && i > 0;
        call.inputs.push_back(normal(format, i < same_rows ? rows : 1,
                                     is_table    ? 128
                                     : is_shared ? 256
                                                 : width,
                                     random));
      }
      if (name == "wkv6") call.inputs[3] = Kernels().apply(Scalar::sigmoid, Format::fp32, call.inputs[3]);
      return call;
    });
  };
  shaped("rms_norm", Format::bf16, 1280, 1, 0);
  shaped("layer_norm", Format::fp16, 5120, 1, 2);
  shaped("group_norm", Format::fp32, 5120, 1, 2, {.groups = 80});
  shaped("softmax", Format::bf16, 1025, 1, 0);
  shaped("attention", Format::bf16, 1280, 3, 0, {.head_size = 128, .window = 1024});
  shaped("rope", Format::bf16, 1280, 3, 0);
  shaped("silu", Format::bf16, 3328, 1, 0);
  shaped("relu2", Format::fp16, 17920, 1, 0);
  shaped("softcap", Format::bf16, 151680, 1, 0);
  shaped("wkv6", Format::fp16, 5120, 4, 1, {.head_size = 64});
}

// Inputs that send results to the last tiers, beside the reference.
void add_retries() {
  std::vector<std::optional<Path>> implementations = {std::nullopt};
  for (const Path path : list_available_paths()) implementations.emplace_back(path);
  for (const std::optional<Path> path : implementations) {
    for (const Format format : {Format::bf16, Format::fp16}) {
      for (const Pattern pattern :
           {Pattern::outliers, Pattern::cancellation, Pattern::ties, Pattern::sparse, Pattern::extremes}) {
        const std::string details = format_text("retries/{}", get_name(pattern));
        add("linear", path, format, details,
            [=](Random& random) { return make_hard_linear(pattern, format, format, 17, 256, 1280, random); });
        for (const std::string name : {"rms_norm", "layer_norm", "softmax", "wkv6"}) {
          add(name, path, format, details,
              [=](Random&) { return make_hard_calls(name, format, pattern, 1)[name == "softmax" ? 2 : 3]; });
        }
      }
      add("linear", path, format, "retries/zeros", [=](Random& random) {
        return OperatorCall{"linear", {Matrix::zeros(format, 17, 1280), normal(format, 256, 1280, random)}};
      });
      add("layer_norm", path, format, "retries/zeros",
          [=](Random&) { return OperatorCall{"layer_norm", {Matrix::zeros(format, 17, 1280)}}; });
    }
  }
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): Google Benchmark supplies main
[[maybe_unused]] const bool kRegistered = [] {
  add_linear_maps();
  for (const Path path : list_available_paths()) {
    for (const Index rows : {1, 3, 17, 100, 512}) add_other_operators(path, rows);
  }
  add_retries();
  return true;
}();

}  // namespace
}  // namespace ulpgate
