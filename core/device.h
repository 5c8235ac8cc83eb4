#pragma once

#include <memory>
#include <span>

#include "core/tensor_view.h"

namespace ulpgate {

// The memory of an accelerator. Its operations take effect in the order of their calls.
class Device {
 public:
  virtual ~Device() = default;

  // The block keeps the device alive. Fails if the memory is full.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(Index byte_count) const = 0;
  [[nodiscard]] virtual Index get_free_byte_count() const = 0;

  // Both return once they no longer need the host's bytes.
  virtual void upload(std::span<const std::byte> source, std::byte* target) const = 0;
  virtual void download(const std::byte* source, std::span<std::byte> target) const = 0;

  // Both are on this device, and have as many elements. A source without data is all zero bits.
  virtual void copy(const TensorView& source, const Matrix& target) const = 0;
};

}  // namespace ulpgate
