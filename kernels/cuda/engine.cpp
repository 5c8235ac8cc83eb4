#include "kernels/cuda/engine.h"

namespace ulpgate {
namespace cuda {

Matrix Engine::allocate_list(Index capacity) const {
  Matrix memory = allocate(Format::int64, 1, 1 + capacity);
  memory.slice_cols({0, 1}).fill_zero();
  return memory;
}

std::vector<Index> Engine::list_undecided(const std::function<void(const UndecidedList&)>& launch) {
  constexpr Index kUsualCapacity = 1024;
  const std::lock_guard lock(mutex_);
  Matrix list = empty_list_.empty() ? allocate_list(kUsualCapacity) : std::exchange(empty_list_, {});
  launch(to_list(list));
  const Index count = *list.slice_cols({0, 1}).to_host().at<Index>(0);
  if (count == 0) {
    empty_list_ = list;
    return {};
  }
  if (count > kUsualCapacity) {
    list = allocate_list(count);
    launch(to_list(list));
  }
  const Matrix listed = list.slice_cols({1, 1 + count}).to_host();
  std::vector<Index> indices(listed.at<Index>(0), listed.at<Index>(0, count));
  std::ranges::sort(indices);
  cpu_result_count += count;
  return indices;
}

}  // namespace cuda

Cuda::Cuda(int device_index, void* stream) : engine_(std::make_shared<cuda::Engine>(device_index, stream)) {}

const Device* Cuda::get_device() const { return engine_->stream.get(); }
std::string Cuda::get_device_name() const { return engine_->stream->get_device_name(); }
Index Cuda::get_cpu_result_count() const { return engine_->cpu_result_count; }
void Cuda::synchronize() const { engine_->stream->synchronize(); }

std::shared_ptr<const Backend> make_backend(std::string_view name) {
  if (name == "cuda") return std::make_shared<Cuda>();
  return name.empty() ? std::make_shared<Kernels>() : std::make_shared<Kernels>(parse_path(name));
}

}  // namespace ulpgate
