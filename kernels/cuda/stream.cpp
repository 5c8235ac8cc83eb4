#include "kernels/cuda/stream.h"

#include <ranges>

#include "core/error.h"

namespace ulpgate::cuda {

MatrixView to_view(const Matrix& matrix) {
  return {matrix.empty() ? nullptr : matrix.at(0),  matrix.rows(),  matrix.cols(), matrix.stride(),
          static_cast<int>(matrix.element_bytes()), matrix.format()};
}

Stream::Stream(int device_index, abi::Handle stream) : context_(Context::get(device_index)), stream_(stream) {
  const abi::PoolProperties properties{abi::CU_MEM_ALLOCATION_TYPE_PINNED, 0,
                                       abi::CU_MEM_LOCATION_TYPE_DEVICE, context_.get_device()};
  context_.call(driver_.cuMemPoolCreate, &pool_, &properties);
  // By default, a pool gives its free blocks back whenever the host waits.
  std::uint64_t threshold = std::numeric_limits<std::uint64_t>::max();
  context_.call(driver_.cuMemPoolSetAttribute, pool_, abi::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
}

Stream::~Stream() {
  if (cublas_ != nullptr) context_.try_call(abi::get_cublas().cublasDestroy_v2, cublas_);
  context_.try_call(driver_.cuMemPoolDestroy, pool_);
}

std::shared_ptr<void> Stream::allocate(Index byte_count) const {
  abi::Address address = nullptr;
  const int status = context_.try_call(driver_.cuMemAllocFromPoolAsync, &address,
                                       std::max<Index>(1, byte_count), pool_, stream_);
  if (status == abi::CUDA_ERROR_OUT_OF_MEMORY)
    fail("cuda: {} is out of memory: {} are needed, and {} are free", get_device_name(),
         format_count(byte_count, "byte"), format_count(get_free_byte_count(), "byte"));
  context_.check(driver_.cuMemAllocFromPoolAsync.name, status);
  return {address, [self = shared_from_this()](abi::Address block) {
            self->context_.try_call(self->driver_.cuMemFreeAsync, block, self->stream_);
          }};
}

Index Stream::get_free_byte_count() const {
  std::size_t free_byte_count = 0;
  std::size_t total_byte_count = 0;
  context_.call(driver_.cuMemGetInfo_v2, &free_byte_count, &total_byte_count);
  return static_cast<Index>(free_byte_count);
}

void Stream::upload(std::span<const std::byte> source, std::byte* target) const {
  context_.call(driver_.cuMemcpyHtoDAsync_v2, target, source.data(), source.size(), stream_);
  synchronize();
}

void Stream::download(const std::byte* source, std::span<std::byte> target) const {
  context_.call(driver_.cuMemcpyDtoHAsync_v2, target.data(), const_cast<std::byte*>(source), target.size(),
                stream_);
  synchronize();
}

void Stream::copy(const TensorView& source, const Matrix& target) const {
  CopyStrided kernel{source.data, to_view(target)};
  // Each axis costs a division, so those that continue one another are merged.
  for (const auto [extent, stride] : std::views::zip(source.shape, source.strides) | std::views::reverse) {
    if (extent == 1) continue;
    if (const int last = kernel.rank - 1;
        last >= 0 && stride == kernel.extents[last] * kernel.strides[last]) {
      kernel.extents[last] *= extent;
      continue;
    }
    if (kernel.rank == CopyStrided::kMaxRank)
      fail("cuda: a tensor of shape {} has over {} axes", describe(source.shape), CopyStrided::kMaxRank);
    kernel.extents[kernel.rank] = extent;
    kernel.strides[kernel.rank++] = stride;
  }
  launch(kernel, target.size());
}

void Stream::launch(std::string_view name, const void* kernel, Index item_count, int team_size) const {
  constexpr Index kMaxBlockCount = 1 << 20;
  if (item_count == 0) return;
  const int teams_per_block = team_size > kWarpSize ? 1 : kMaxBlockSize / team_size;
  std::array<void*, 2> arguments = {const_cast<void*>(kernel), &item_count};
  context_.call(driver_.cuLaunchKernel, context_.get_kernel(name),
                std::min(kMaxBlockCount, ceil_div(item_count, teams_per_block)), 1, 1, team_size,
                teams_per_block, 1, 0, stream_, arguments.data(), nullptr);
}

void Stream::multiply(const IntegerProduct& product) const {
  const abi::Cublas& cublas = abi::get_cublas();
  const std::lock_guard lock(cublas_mutex_);
  if (cublas_ == nullptr) {
    context_.call(cublas.cublasCreate_v2, &cublas_);
    context_.call(cublas.cublasSetStream_v2, cublas_, stream_);
  }
  constexpr std::int32_t kOne = 1;
  constexpr std::int32_t kZero = 0;
  const auto& [a, b, c, a_row_count, b_row_count, depth, stride] = product;
  context_.call(cublas.cublasGemmEx, cublas_, abi::CUBLAS_OP_T, abi::CUBLAS_OP_N, a_row_count, b_row_count,
                depth, &kOne, a, abi::CUDA_R_8I, stride, b, abi::CUDA_R_8I, stride, &kZero, c,
                abi::CUDA_R_32I, a_row_count, abi::CUBLAS_COMPUTE_32I, abi::CUBLAS_GEMM_DEFAULT);
}

void Stream::synchronize() const { context_.call(driver_.cuStreamSynchronize, stream_); }

}  // namespace ulpgate::cuda
