#include "kernels/cuda/abi.h"

#include <dlfcn.h>

#include "core/error.h"

namespace ulpgate::cuda::abi {
namespace {

constexpr int kMinMajorVersion = 12;
constexpr int kMaxMajorVersion = 13;
constexpr const char* kToolkitRemedy =
    "install ulpgate[cuda], or add the CUDA toolkit's libraries to LD_LIBRARY_PATH";

int get_major_version() {
  int version = 0;
  get_driver().cuDriverGetVersion(&version);
  if (version / 1000 < kMinMajorVersion)
    fail("cuda: the driver supports CUDA {}; expected {} or later", version / 1000, kMinMajorVersion);
  return std::min(version / 1000, kMaxMajorVersion);
}

}  // namespace

Library::Library(const char* name, int min_version, int max_version, const char* remedy) {
  std::string first_error;
  for (int version = max_version; version >= min_version; --version) {
    handle_ = dlopen(format_text("{}.so.{}", name, version).c_str(), RTLD_NOW);
    if (handle_ != nullptr) return;
    if (first_error.empty()) first_error = dlerror();
  }
  fail("cuda: {}; {}", first_error, remedy);
}

void* Library::find_symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail("cuda: {}; expected CUDA {} or later", dlerror(), kMinMajorVersion);
  return address;
}

const Driver& get_driver() {
  static const Driver driver("libcuda", 1, 1, "this path needs an NVIDIA GPU and its driver");
  return driver;
}

const Nvrtc& get_nvrtc() {
  static const Nvrtc nvrtc("libnvrtc", kMinMajorVersion, get_major_version(), kToolkitRemedy);
  return nvrtc;
}

const Cublas& get_cublas() {
  static const Cublas cublas("libcublas", kMinMajorVersion, get_major_version(), kToolkitRemedy);
  return cublas;
}

}  // namespace ulpgate::cuda::abi
