"""The CUDA back end against NVIDIA's own headers and compiler, most of which come with PyTorch."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
from harness import ROOT

TOOLKIT = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13"
pytestmark = pytest.mark.skipif(not (TOOLKIT / "lib").is_dir(), reason="NVIDIA's libraries are not installed")

ABI_CHECK = r"""
#include <cublas_v2.h>
#include <cuda.h>
#include <nvrtc.h>
#include <type_traits>
#include "kernels/cuda/abi.h"

namespace check {
using ulpgate::cuda::abi::Address, ulpgate::cuda::abi::Handle, ulpgate::cuda::abi::PoolProperties;

// The overload that the library exports.
constexpr cublasStatus_t (*cublasGemmEx)(
    cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*, const void*,
    cudaDataType, int, const void*, cudaDataType, int, const void*, void*, cudaDataType, int,
    cublasComputeType_t, cublasGemmAlgo_t) = ::cublasGemmEx;

template <typename Actual, typename Declared>
constexpr bool has_same_size() {
  using Target = std::remove_cv_t<std::remove_pointer_t<Declared>>;
  if constexpr (std::is_pointer_v<Declared> && !std::is_void_v<Target> && !std::is_same_v<Declared, Address>)
    return std::is_pointer_v<Actual> && has_same_size<std::remove_pointer_t<Actual>, Target>();
  else
    return sizeof(Actual) == sizeof(Declared);
}
template <typename... Declared, typename Status, typename... Actual>
constexpr bool has_same_parameters(int (*)(Declared...), Status (*)(Actual...)) {
  return sizeof(Status) == sizeof(int) && (has_same_size<Actual, Declared>() && ...);
}

#define STRING(name) #name
#define CHECK_FUNCTION(name, ...) \
  static_assert(sizeof(#name) == sizeof(STRING(name)), "a later version replaces " #name); \
  static_assert(has_same_parameters(static_cast<int (*)(__VA_ARGS__)>(nullptr), name), #name);
#define CHECK_CONSTANT(name, value) static_assert(name == value);
ULPGATE_DRIVER_FUNCTIONS(CHECK_FUNCTION)
ULPGATE_NVRTC_FUNCTIONS(CHECK_FUNCTION)
ULPGATE_CUBLAS_FUNCTIONS(CHECK_FUNCTION)
ULPGATE_CUDA_CONSTANTS(CHECK_CONSTANT)
static_assert(offsetof(CUmemPoolProps, allocType) == offsetof(PoolProperties, allocation_type));
static_assert(offsetof(CUmemPoolProps, location.type) == offsetof(PoolProperties, location_type));
static_assert(offsetof(CUmemPoolProps, location.id) == offsetof(PoolProperties, device));
}
"""


def test_declarations_match_nvidias_headers():
    include_options = ["-I", ROOT, "-isystem", TOOLKIT / "include", "-isystem", TOOLKIT / "include" / "cccl"]
    command = ["c++", "-std=c++23", "-fsyntax-only", *include_options, "-x", "c++", "-"]
    done = subprocess.run(command, input=ABI_CHECK, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_nvrtc_compiles_every_kernel():
    done = subprocess.run(
        [ROOT / "build" / "ulpgate_tests", "--gtest_filter=OnCuda.CompilesEveryKernel"],
        env=os.environ | {"LD_LIBRARY_PATH": f"{TOOLKIT / 'lib'}:{ROOT / 'build' / 'cuda_emulator'}"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "[       OK ] OnCuda.CompilesEveryKernel" in done.stdout, done.stdout
