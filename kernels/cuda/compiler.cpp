#include "kernels/cuda/compiler.h"

#include <array>
#include <memory>
#include <vector>

#include "core/error.h"
#include "kernels/cuda/abi.h"

namespace ulpgate::cuda {

std::string compile_kernel(std::string_view name, int architecture) {
  std::vector<const char*> header_names = {
#include "device_header_names.inc"
  };
  std::vector<const char*> headers = {
#include "device_headers.inc"
  };
  header_names.append_range(std::array{"algorithm", "array", "bit", "cmath", "cstddef", "cstdint", "limits",
                                       "numbers", "optional", "stdexcept", "string", "string_view", "utility",
                                       "vector"});
  headers.resize(header_names.size(), "#include \"kernels/cuda/device/standard_library.h\"\n");

  const abi::Nvrtc& nvrtc = abi::get_nvrtc();
  const auto call = [](const auto& function, auto... arguments) {
    if (const int status = function(arguments...))
      fail("cuda: {} failed with status {}", function.name, status);
  };
  const std::string source =
      format_text("#include \"kernels/cuda/device/kernels.h\"\nULPGATE_DEFINE_ENTRY({})\n", name);
  abi::Handle program = nullptr;
  call(nvrtc.nvrtcCreateProgram, &program, source.c_str(), "entry.cu", static_cast<int>(headers.size()),
       headers.data(), header_names.data());
  const std::unique_ptr<abi::Handle, decltype(nvrtc.nvrtcDestroyProgram)&> owner(&program,
                                                                                 nvrtc.nvrtcDestroyProgram);
  const auto read_output = [&](const auto& get_size, const auto& get_bytes) {
    std::size_t size = 0;
    call(get_size, program, &size);
    std::string bytes(size, '\0');
    call(get_bytes, program, bytes.data());
    return bytes;
  };

  // The bounds count one rounding for each operation in the source.
  const std::string target = format_text("--gpu-architecture=sm_{}", architecture);
  const std::array options = {target.c_str(), "--std=c++20", "--device-as-default-execution-space",
                              "--fmad=false"};
  if (nvrtc.nvrtcCompileProgram(program, options.size(), options.data()) != 0)
    fail("cuda: NVRTC cannot compile {} for sm_{}: {}", name, architecture,
         read_output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).c_str());
  return read_output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN);
}

}  // namespace ulpgate::cuda
