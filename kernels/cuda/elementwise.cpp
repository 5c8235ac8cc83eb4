#include "core/float_environment.h"
#include "core/operators.h"
#include "kernels/cuda/engine.h"

namespace ulpgate {
namespace cuda {
namespace {

// The CPU computes the table.
Matrix get_table(Engine& engine, std::span<const Step> steps, std::span<const Matrix> inputs,
                 std::size_t variable) {
  return engine.tables.get(steps, inputs, variable, [&](std::span<const Matrix> all) {
    return engine.to_device(engine.cpu.elementwise(steps, all));
  });
}

// The CPU computes the listed results, as one row.
void compute_on_cpu(const Engine& engine, std::span<const Step> steps, std::span<const Matrix> inputs,
                    std::span<const Index> indices, const Matrix& y) {
  const Matrix list = engine.to_device(indices);
  std::vector<Matrix> operands(inputs.begin(), inputs.end());
  for (Matrix& operand : operands) {
    if (operand.device() == nullptr) continue;
    const Matrix listed = operand.like(1, list.size());
    engine.stream->launch(CopyListed{to_view(operand), to_view(listed), list.at(0), y.cols(), false},
                          list.size());
    operand = listed.to_host();
  }
  const Matrix results = engine.to_device(engine.cpu.elementwise(steps, operands));
  engine.stream->launch(CopyListed{to_view(y), to_view(results), list.at(0), y.cols(), true}, list.size());
}

// Each input is on the device, or is a single number.
Matrix run_steps(Engine& engine, std::span<const Step> steps, std::span<const Matrix> inputs) {
  const Extent extent = broadcast_extent(inputs);
  Matrix y = engine.allocate(steps.back().format, extent.rows, extent.cols);
  RunSteps kernel{to_view(y), static_cast<int>(inputs.size())};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    kernel.inputs[i] = inputs[i].size() == 1 ? RunSteps::Input{{}, inputs[i].get(0, 0)}
                                             : RunSteps::Input{to_view(inputs[i])};
  }

  std::vector<Matrix> tables;  // the cache may drop one before the launch
  const auto add_lookup = [&](const Step& step, Format key_format, const Matrix& table) {
    kernel.instructions[kernel.step_count++] = {step, tables.emplace_back(table).at(0), key_format};
  };
  bool may_be_undecided = false;
  if (const std::optional<std::size_t> variable = kernels::find_table_input(steps, inputs)) {
    const auto index = static_cast<int>(*variable);
    add_lookup({Scalar::cast, y.format(), index, index}, inputs[index].format(),
               get_table(engine, steps, inputs, index));
  } else {
    for (const Step& step : steps) {
      const Format key_format = step.left < std::ssize(inputs) ? inputs[step.left].format()
                                                               : steps[step.left - inputs.size()].format;
      if (is_transcendental(step.op) && !is_binary(step.op) && is_16_bit(key_format)) {
        const Matrix key = Matrix::view(key_format, 0, 0, nullptr);
        add_lookup(step, key_format,
                   get_table(engine, std::array{Step{step.op, step.format, 0, 0}}, {&key, 1}, 0));
      } else {
        kernel.instructions[kernel.step_count++] = {step};
        may_be_undecided = may_be_undecided || is_transcendental(step.op);
      }
    }
  }

  if (!may_be_undecided) {
    engine.stream->launch(kernel, y.size());
  } else if (const std::vector<Index> undecided = engine.launch_and_list(kernel, y.size());
             !undecided.empty()) {
    compute_on_cpu(engine, steps, inputs, undecided, y);
  }
  return y;
}

}  // namespace
}  // namespace cuda

Matrix Cuda::elementwise(std::span<const Step> steps, std::span<const Matrix> inputs) const {
  const DefaultFloatEnvironment environment;
  std::vector<Matrix> values;
  const auto add_value = [&](const Matrix& x) {
    values.push_back(x.size() == 1 ? x.to_host() : engine_->to_device(x));
  };
  std::ranges::for_each(inputs, add_value);
  if (inputs.size() <= cuda::RunSteps::kMaxInputCount && steps.size() <= cuda::RunSteps::kMaxStepCount)
    return cuda::deliver(cuda::run_steps(*engine_, steps, values), inputs);
  for (const Step& step : steps)
    add_value(cuda::run_steps(*engine_, std::array{Step{step.op, step.format, 0, 1}},
                              std::array{values[step.left], values[step.right]}));
  return cuda::deliver(values.back(), inputs);
}

}  // namespace ulpgate
