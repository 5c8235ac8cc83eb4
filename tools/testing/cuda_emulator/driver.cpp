// NVIDIA's functions, as far as ulpgate relies on them.

#include <cfenv>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <string>

#include "kernels/cuda/abi.h"
#include "kernels/cuda/device/kernels.h"
#include "tools/testing/cuda_emulator/emulator.h"

using namespace ulpgate::cuda;
using namespace ulpgate::cuda::abi;
using namespace ulpgate::cuda::emulator;

namespace {

constexpr int kInvalidDevice = 101;
constexpr int kInvalidContext = 201;
constexpr int kNotSupported = 15;  // by cuBLAS

thread_local int context_depth = 0;
std::mutex device_mutex;
Handle last_stream = nullptr;
int handle_target = 0;

template <typename Body>
int run_on_stream(Handle stream, const Body& body) {
  if (context_depth == 0) return kInvalidContext;
  const std::lock_guard lock(device_mutex);
  last_stream = stream;
  return body();
}

int succeed(auto* output, auto value) {
  *output = value;
  return 0;
}

using Entry = void (*)(void** arguments);

template <typename Kernel>
void enter_kernel(void** arguments) {
  run_items(*static_cast<const Kernel*>(arguments[0]), *static_cast<const ulpgate::Index*>(arguments[1]));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-named-parameter): these are NVIDIA's names.
extern "C" {

// A definition below that differs from its declaration does not compile.
#define ULPGATE_DECLARE(name, ...) int name(__VA_ARGS__);
ULPGATE_DRIVER_FUNCTIONS(ULPGATE_DECLARE)
ULPGATE_NVRTC_FUNCTIONS(ULPGATE_DECLARE)
ULPGATE_CUBLAS_FUNCTIONS(ULPGATE_DECLARE)

// For tests: the stream of the latest call.
Handle get_last_stream() { return last_stream; }

// The real NVRTC asks for this, to use the driver's cache.
int cuGetExportTable(const void**, const void*) { return kInvalidContext; }

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int status, const char** text) {
  return succeed(text, status == kInvalidDevice ? "invalid device ordinal" : "invalid device context");
}
int cuDriverGetVersion(int* version) { return succeed(version, 13'000); }
int cuDeviceGet(int* device, int index) { return index == 0 ? succeed(device, 0) : kInvalidDevice; }
int cuDeviceGetName(char* name, int capacity, int) {
  std::strncpy(name, "the host emulator", capacity);
  return 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return succeed(value, attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0);
}
int cuDevicePrimaryCtxRetain(Handle* context, int) { return succeed(context, &handle_target); }
int cuCtxPushCurrent_v2(Handle context) {
  return context == &handle_target ? succeed(&context_depth, context_depth + 1) : kInvalidContext;
}
int cuCtxPopCurrent_v2(Handle*) { return succeed(&context_depth, context_depth - 1); }

int cuMemGetInfo_v2(std::size_t* free_byte_count, std::size_t*) {
  return run_on_stream(last_stream, [&] { return succeed(free_byte_count, get_free_byte_count()); });
}
int cuMemPoolCreate(Handle* pool, const PoolProperties*) { return succeed(pool, &handle_target); }
int cuMemPoolSetAttribute(Handle, int, void*) { return 0; }
int cuMemPoolDestroy(Handle) { return 0; }
int cuMemAllocFromPoolAsync(Address* address, std::size_t byte_count, Handle, Handle stream) {
  return run_on_stream(stream, [&] {
    *address = allocate_block(byte_count);
    return *address == nullptr ? CUDA_ERROR_OUT_OF_MEMORY : 0;
  });
}
int cuMemFreeAsync(Address address, Handle stream) {
  return run_on_stream(stream, [&] {
    free_block(address);
    return 0;
  });
}
int cuMemcpyHtoDAsync_v2(Address target, const void* source, std::size_t byte_count, Handle stream) {
  return run_on_stream(stream, [&] {
    std::memcpy(resolve_range(target, byte_count), source, byte_count);
    return 0;
  });
}
int cuMemcpyDtoHAsync_v2(void* target, Address source, std::size_t byte_count, Handle stream) {
  return run_on_stream(stream, [&] {
    std::memcpy(target, resolve_range(source, byte_count), byte_count);
    return 0;
  });
}
int cuStreamSynchronize(Handle stream) {
  return run_on_stream(stream, [] { return 0; });
}

int cuModuleLoadData(Handle* module, const void*) { return succeed(module, &handle_target); }
int cuModuleGetFunction(Handle* function, Handle, const char* name) {
#define ULPGATE_LIST_ENTRY(Kernel) {#Kernel, enter_kernel<Kernel>},
  static const std::map<std::string, Entry> entries = {ULPGATE_CUDA_KERNELS(ULPGATE_LIST_ENTRY)};
  return succeed(function, reinterpret_cast<Handle>(entries.at(name)));
}
int cuLaunchKernel(Handle function, unsigned block_count, unsigned, unsigned, unsigned team_size,
                   unsigned teams_per_block, unsigned, unsigned, Handle stream, void** arguments, void**) {
  return run_on_stream(stream, [&] {
    require(block_count > 0, "the grid is empty\n");
    std::fenv_t host_environment;
    std::fegetenv(&host_environment);
    std::fesetenv(FE_DFL_ENV);
    run_grid(block_count, static_cast<int>(team_size), static_cast<int>(teams_per_block),
             [&] { reinterpret_cast<Entry>(function)(arguments); });
    return std::fesetenv(&host_environment);
  });
}

// The kernels are compiled into this library, so the image is empty.
int nvrtcCreateProgram(Handle*, const char*, const char*, int, const char* const*, const char* const*) {
  return 0;
}
int nvrtcCompileProgram(Handle, int, const char* const*) { return 0; }
int nvrtcGetProgramLogSize(Handle, std::size_t* size) { return succeed(size, 0); }
int nvrtcGetProgramLog(Handle, char*) { return 0; }
int nvrtcGetCUBINSize(Handle, std::size_t* size) { return succeed(size, 0); }
int nvrtcGetCUBIN(Handle, char*) { return 0; }
int nvrtcDestroyProgram(Handle*) { return 0; }

// A handle holds its stream.
int cublasCreate_v2(Handle* handle) { return succeed(handle, static_cast<Handle>(new Handle())); }
int cublasDestroy_v2(Handle handle) {
  delete static_cast<Handle*>(handle);
  return 0;
}
int cublasSetStream_v2(Handle handle, Handle stream) { return succeed(static_cast<Handle*>(handle), stream); }

// Column-major, with the conditions that cuBLAS documents for its fast int8 kernels.
int cublasGemmEx(Handle handle, int a_operation, int b_operation, int m, int n, int k, const void* alpha,
                 const void* a, int a_type, int a_stride, const void* b, int b_type, int b_stride,
                 const void* beta, void* c, int c_type, int c_stride, int compute_type, int) {
  const bool is_aligned = (reinterpret_cast<std::uint64_t>(a) | reinterpret_cast<std::uint64_t>(b) |
                           reinterpret_cast<std::uint64_t>(c) | a_stride | b_stride | m | k) %
                              16 ==
                          0;
  if (!is_aligned || a_operation != CUBLAS_OP_T || b_operation != CUBLAS_OP_N || a_type != CUDA_R_8I ||
      b_type != CUDA_R_8I || c_type != CUDA_R_32I || compute_type != CUBLAS_COMPUTE_32I ||
      *static_cast<const int*>(alpha) != 1 || *static_cast<const int*>(beta) != 0)
    return kNotSupported;
  const auto get_column = [k](const void* matrix, std::int64_t offset) {
    return reinterpret_cast<const std::int8_t*>(
        resolve_range(static_cast<const std::byte*>(matrix) + offset, k));
  };
  return run_on_stream(*static_cast<Handle*>(handle), [&] {
    for (std::int64_t j = 0; j < n; ++j) {
      for (std::int64_t i = 0; i < m; ++i) {
        const std::int8_t* left = get_column(a, i * a_stride);
        const std::int64_t sum =
            std::transform_reduce(left, left + k, get_column(b, j * b_stride), std::int64_t{0});
        require(std::in_range<std::int32_t>(sum), "an integer product overflows\n");
        store(static_cast<std::byte*>(c) + (j * c_stride + i) * sizeof(std::int32_t),
              static_cast<std::int32_t>(sum));
      }
    }
    return 0;
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-named-parameter)
