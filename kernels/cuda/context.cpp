#include "kernels/cuda/context.h"

#include <array>
#include <memory>

#include "core/error.h"
#include "kernels/cuda/compiler.h"

namespace ulpgate::cuda {

Context& Context::get(int device_index) {
  // Never destroyed: matrices with static lifetime may free their memory later.
  static auto& contexts = *new std::map<int, std::unique_ptr<Context>>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  std::unique_ptr<Context>& context = contexts[device_index];
  if (!context) context.reset(new Context(device_index));
  return *context;
}

Context::Context(int device_index) {
  check("cuInit", driver.cuInit(0));
  check(format_text("opening GPU {}", device_index), driver.cuDeviceGet(&device_, device_index));
  abi::get_nvrtc();
  check("cuDevicePrimaryCtxRetain", driver.cuDevicePrimaryCtxRetain(&handle_, device_));
  for (const int attribute : {abi::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                              abi::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR}) {
    int digit = 0;
    call(driver.cuDeviceGetAttribute, &digit, attribute, device_);
    architecture_ = 10 * architecture_ + digit;
  }
}

void Context::check(std::string_view function_name, int status) const {
  if (status == 0) return;
  const char* description = nullptr;
  if (function_name.starts_with("cublas") || driver.cuGetErrorString(status, &description) != 0)
    fail("cuda: {} failed with status {}", function_name, status);
  fail("cuda: {} failed: {}", function_name, description);
}

abi::Handle Context::get_kernel(std::string_view name) {
  const std::lock_guard lock(mutex_);
  if (const auto found = kernels_.find(name); found != kernels_.end()) return found->second;
  abi::Handle module = nullptr;
  abi::Handle kernel = nullptr;
  call(driver.cuModuleLoadData, &module, compile_kernel(name, architecture_).data());
  call(driver.cuModuleGetFunction, &kernel, module, std::string(name).c_str());
  return kernels_.emplace(name, kernel).first->second;
}

std::string Context::get_device_name() const {
  std::array<char, 256> name{};
  call(driver.cuDeviceGetName, name.data(), static_cast<int>(name.size()), device_);
  return name.data();
}

}  // namespace ulpgate::cuda
