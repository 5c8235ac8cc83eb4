#pragma once

#include <map>
#include <mutex>
#include <string>

#include "kernels/cuda/abi.h"

namespace ulpgate::cuda {

// A GPU's primary context, which PyTorch and others use too, and the kernels compiled for it so far.
class Context {
 public:
  // One for each GPU, until the process ends. Fails if there is no such GPU.
  static Context& get(int device_index);

  // Returns the status. The thread's own context is current again afterwards.
  template <typename Function, typename... Arguments>
  int try_call(const Function& function, Arguments... arguments) const {
    if (const int status = driver.cuCtxPushCurrent_v2(handle_)) return status;
    const int status = function(arguments...);
    abi::Handle popped = nullptr;
    driver.cuCtxPopCurrent_v2(&popped);
    return status;
  }
  template <typename Function, typename... Arguments>
  void call(const Function& function, Arguments... arguments) const {
    check(function.name, try_call(function, arguments...));
  }
  // Fails on a status that is not success.
  void check(std::string_view function_name, int status) const;

  // Compiles it on first use.
  abi::Handle get_kernel(std::string_view name);
  [[nodiscard]] std::string get_device_name() const;
  [[nodiscard]] int get_device() const { return device_; }

  const abi::Driver& driver = abi::get_driver();

 private:
  explicit Context(int device_index);

  int device_ = 0;
  int architecture_ = 0;
  abi::Handle handle_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, abi::Handle, std::less<>> kernels_;
};

}  // namespace ulpgate::cuda
