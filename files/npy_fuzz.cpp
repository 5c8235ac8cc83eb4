#include "files/fuzzing.h"
#include "files/npy.h"
#include "files/tokens.h"

namespace ulpgate {

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return fuzzing::ignore_expected_error([&] {
    // Arrays, archives of them, and token lists.
    const std::string path = fuzzing::as_file(data, size);
    if (size > 0 && data[0] == 'P') return fuzzing::touch(read_npz(MappedFile(path)));
    if (size > 0 && data[0] == 0x93) return fuzzing::touch({{"array", read_npy(MappedFile(path), "array")}});
    read_tokens(path, 1000);
  });
}

}  // namespace ulpgate
