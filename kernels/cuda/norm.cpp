// Norms and lengths. The CPU repeats each group that has an undecided result.

#include "kernels/cuda/engine.h"

namespace ulpgate {
namespace cuda {
namespace {

// The run of `length` elements with this index, in row-major order. A single row repeats.
Matrix select_run(const Matrix& x, Index index, Index length) {
  if (x.empty()) return x;
  const Index run_count = x.cols() / length;
  return x.slice_rows(get_block(index / run_count % x.rows(), 1))
      .slice_cols(get_block(index % run_count, length));
}

}  // namespace
}  // namespace cuda

Matrix Cuda::norm(Format format, const Matrix& x, const Norm& norm) const {
  using cuda::to_view;
  const Matrix values = engine_->to_device(x);
  const Matrix gain = engine_->to_device(norm.gain);
  const Matrix bias = engine_->to_device(norm.bias);
  const Matrix y = engine_->allocate(format, x.rows(), x.cols());
  const Index group_count = x.size() / norm.group;
  const std::vector<Index> undecided =
      engine_->launch_and_list(cuda::NormalizeGroups{to_view(values), to_view(gain), to_view(bias),
                                                     to_view(y), norm.group, norm.epsilon, norm.centered},
                               group_count, cuda::choose_team_size(group_count, norm.group));
  for (const Index index : cuda::list_runs(undecided, norm.group)) {
    const auto read = [&](const Matrix& matrix) {
      return cuda::select_run(matrix, index, norm.group).to_host();
    };
    cuda::select_run(y, index, norm.group)
        .copy_from(engine_->cpu.norm(
            format, read(x), {norm.group, norm.epsilon, norm.centered, read(norm.gain), read(norm.bias)}));
  }
  return cuda::deliver(y, std::array{x, norm.gain, norm.bias});
}

Matrix Cuda::length(Format format, const Matrix& x, Index group) const {
  const Matrix values = engine_->to_device(x);
  const Matrix y = engine_->allocate(format, x.rows(), x.cols() / group);
  for (const Index index :
       engine_->launch_and_list(cuda::MeasureLengths{cuda::to_view(values), cuda::to_view(y), group},
                                y.size(), cuda::choose_team_size(y.size(), group)))
    cuda::select_run(y, index, 1)
        .copy_from(engine_->cpu.length(format, cuda::select_run(x, index, group).to_host(), group));
  return cuda::deliver(y, {&x, 1});
}

}  // namespace ulpgate
