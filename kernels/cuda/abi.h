#pragma once

#include <cstddef>
#include <cstdint>

// The part of NVIDIA's C interfaces that ulpgate calls, so that building it needs no CUDA toolkit. Each
// function returns a status, where 0 is success. cuda_abi_test.py compares all of this with NVIDIA's headers.
namespace ulpgate::cuda::abi {

using Handle = void*;
using Address = std::byte*;  // in device memory

// X(name, value)
#define ULPGATE_CUDA_CONSTANTS(X)                     \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                      \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75) \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76) \
  X(CU_MEM_ALLOCATION_TYPE_PINNED, 1)                 \
  X(CU_MEM_LOCATION_TYPE_DEVICE, 1)                   \
  X(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 4)             \
  X(CUBLAS_OP_N, 0)                                   \
  X(CUBLAS_OP_T, 1)                                   \
  X(CUDA_R_8I, 3)                                     \
  X(CUDA_R_32I, 10)                                   \
  X(CUBLAS_COMPUTE_32I, 72)                           \
  X(CUBLAS_GEMM_DEFAULT, -1)

#define ULPGATE_DEFINE_CONSTANT(name, value) inline constexpr int name = value;
ULPGATE_CUDA_CONSTANTS(ULPGATE_DEFINE_CONSTANT)
#undef ULPGATE_DEFINE_CONSTANT

// CUmemPoolProps.
struct alignas(8) PoolProperties {
  int allocation_type;
  int handle_types;
  int location_type;
  int device;
  unsigned char rest[72] = {};
};

// X(name, parameter types...)
#define ULPGATE_DRIVER_FUNCTIONS(X)                                                                       \
  X(cuInit, unsigned)                                                                                     \
  X(cuGetErrorString, int, const char**)                                                                  \
  X(cuDriverGetVersion, int*)                                                                             \
  X(cuDeviceGet, int*, int)                                                                               \
  X(cuDeviceGetName, char*, int, int)                                                                     \
  X(cuDeviceGetAttribute, int*, int, int)                                                                 \
  X(cuDevicePrimaryCtxRetain, Handle*, int)                                                               \
  X(cuCtxPushCurrent_v2, Handle)                                                                          \
  X(cuCtxPopCurrent_v2, Handle*)                                                                          \
  X(cuMemGetInfo_v2, std::size_t*, std::size_t*)                                                          \
  X(cuMemPoolCreate, Handle*, const PoolProperties*)                                                      \
  X(cuMemPoolSetAttribute, Handle, int, void*)                                                            \
  X(cuMemPoolDestroy, Handle)                                                                             \
  X(cuMemAllocFromPoolAsync, Address*, std::size_t, Handle, Handle)                                       \
  X(cuMemFreeAsync, Address, Handle)                                                                      \
  X(cuMemcpyHtoDAsync_v2, Address, const void*, std::size_t, Handle)                                      \
  X(cuMemcpyDtoHAsync_v2, void*, Address, std::size_t, Handle)                                            \
  X(cuStreamSynchronize, Handle)                                                                          \
  X(cuModuleLoadData, Handle*, const void*)                                                               \
  X(cuModuleGetFunction, Handle*, Handle, const char*)                                                    \
  X(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, \
    void**, void**)

#define ULPGATE_NVRTC_FUNCTIONS(X)                                                                      \
  X(nvrtcCreateProgram, Handle*, const char*, const char*, int, const char* const*, const char* const*) \
  X(nvrtcCompileProgram, Handle, int, const char* const*)                                               \
  X(nvrtcGetProgramLogSize, Handle, std::size_t*)                                                       \
  X(nvrtcGetProgramLog, Handle, char*)                                                                  \
  X(nvrtcGetCUBINSize, Handle, std::size_t*)                                                            \
  X(nvrtcGetCUBIN, Handle, char*)                                                                       \
  X(nvrtcDestroyProgram, Handle*)

#define ULPGATE_CUBLAS_FUNCTIONS(X)                                                                      \
  X(cublasCreate_v2, Handle*)                                                                            \
  X(cublasDestroy_v2, Handle)                                                                            \
  X(cublasSetStream_v2, Handle, Handle)                                                                  \
  X(cublasGemmEx, Handle, int, int, int, int, int, const void*, const void*, int, int, const void*, int, \
    int, const void*, void*, int, int, int, int)

template <typename Signature>
class Function;

// A function of a shared library.
template <typename... Parameters>
class Function<int(Parameters...)> {
 public:
  Function(const char* function_name, void* address)
      : name(function_name), pointer_(reinterpret_cast<int (*)(Parameters...)>(address)) {}
  int operator()(Parameters... arguments) const { return pointer_(arguments...); }

  const char* const name;

 private:
  int (*pointer_)(Parameters...);
};

// A shared library, which stays loaded. Both functions throw Error.
class Library {
 public:
  // Opens NAME.so.N for the highest N from `max_version` down to `min_version`. `remedy` ends the error's
  // message.
  Library(const char* name, int min_version, int max_version, const char* remedy);

 protected:
  [[nodiscard]] void* find_symbol(const char* name) const;

 private:
  void* handle_ = nullptr;
};

#define ULPGATE_DECLARE_FUNCTION(name, ...) const Function<int(__VA_ARGS__)> name{#name, find_symbol(#name)};
struct Driver : Library {
  using Library::Library;
  ULPGATE_DRIVER_FUNCTIONS(ULPGATE_DECLARE_FUNCTION)
};
struct Nvrtc : Library {
  using Library::Library;
  ULPGATE_NVRTC_FUNCTIONS(ULPGATE_DECLARE_FUNCTION)
};
struct Cublas : Library {
  using Library::Library;
  ULPGATE_CUBLAS_FUNCTIONS(ULPGATE_DECLARE_FUNCTION)
};
#undef ULPGATE_DECLARE_FUNCTION

// Each loads its library on first use. The toolkit's are of the newest major version that the driver
// supports.
const Driver& get_driver();
const Nvrtc& get_nvrtc();
const Cublas& get_cublas();

}  // namespace ulpgate::cuda::abi
