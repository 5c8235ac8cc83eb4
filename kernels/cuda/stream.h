#pragma once

#include "core/device.h"
#include "kernels/cuda/context.h"
#include "kernels/cuda/device/kernels.h"

namespace ulpgate::cuda {

#define ULPGATE_DEFINE_NAME(Kernel) \
  constexpr std::string_view get_kernel_name(const Kernel&) { return #Kernel; }
ULPGATE_CUDA_KERNELS(ULPGATE_DEFINE_NAME)
#undef ULPGATE_DEFINE_NAME

// Of a matrix in device memory; absent if that is empty.
MatrixView to_view(const Matrix& matrix);

// c[n, m] = Σ_k a[m, k] · b[n, k], from int8 into int32. The strides are from row to row.
struct IntegerProduct {
  const std::byte* a;
  const std::byte* b;
  std::byte* c;
  Index a_row_count;
  Index b_row_count;
  Index depth;
  Index operand_stride;
};

// A GPU's memory and kernels, in the order of one CUDA stream. A shared_ptr must own it.
class Stream final : public Device, public std::enable_shared_from_this<Stream> {
 public:
  Stream(int device_index, abi::Handle stream);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() override;

  [[nodiscard]] std::shared_ptr<void> allocate(Index byte_count) const override;
  [[nodiscard]] Index get_free_byte_count() const override;
  void upload(std::span<const std::byte> source, std::byte* target) const override;
  void download(const std::byte* source, std::span<std::byte> target) const override;
  void copy(const TensorView& source, const Matrix& target) const override;

  template <typename Kernel>
  void launch(const Kernel& kernel, Index item_count, int team_size = 1) const {
    launch(get_kernel_name(kernel), &kernel, item_count, team_size);
  }
  void multiply(const IntegerProduct& product) const;
  void synchronize() const;
  [[nodiscard]] std::string get_device_name() const { return context_.get_device_name(); }

 private:
  void launch(std::string_view name, const void* kernel, Index item_count, int team_size) const;

  Context& context_;
  const abi::Driver& driver_ = context_.driver;
  abi::Handle stream_;
  abi::Handle pool_ = nullptr;
  mutable std::mutex cublas_mutex_;
  mutable abi::Handle cublas_ = nullptr;  // created on first use, since loading cuBLAS is slow
};

}  // namespace ulpgate::cuda
