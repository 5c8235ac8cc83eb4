#pragma once

#include <string>
#include <string_view>

namespace ulpgate::cuda {

// The machine code of one kernel of device/kernels.h, by NVRTC. `architecture` is 90 for compute
// capability 9.0.
std::string compile_kernel(std::string_view name, int architecture);

}  // namespace ulpgate::cuda
