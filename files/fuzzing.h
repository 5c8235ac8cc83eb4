#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

#include "core/error.h"
#include "core/text.h"
#include "files/mapped_file.h"

// What the libFuzzer targets share. A reader may refuse its input with an Error, and with nothing else.
namespace ulpgate::fuzzing {

// The bytes as a file, until the next call.
inline std::string as_file(const std::uint8_t* data, std::size_t size) {
  static const int descriptor = memfd_create("input", 0);
  if (ftruncate(descriptor, 0) != 0 || pwrite(descriptor, data, size, 0) != static_cast<ssize_t>(size))
    std::abort();
  return format_text("/proc/self/fd/{}", descriptor);
}

// Reads both ends of each tensor, where a wrong offset or stride would show.
inline void touch(const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    for (const Range end : {Range{0, 256}, Range{tensor.bytes() - 256, tensor.bytes()}}) {
      for (const std::byte byte : tensor.fetch(end.within({0, tensor.bytes()})).span)
        asm volatile("" : : "r"(byte));
    }
  }
}

template <typename Read>
int ignore_expected_error(const Read& read) {
  try {
    read();
  } catch (const Error&) {
    return 0;  // a clear refusal is right
  }
  return 0;
}

}  // namespace ulpgate::fuzzing
