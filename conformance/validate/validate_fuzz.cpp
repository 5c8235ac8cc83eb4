#include <fstream>

#include "conformance/validate/validate.h"
#include "files/fuzzing.h"
#include "reports/validate_report.h"

namespace ulpgate {

// The input is a weights file of any format, and then optionally config.json and tokenizer.json, each after a
// line of five dashes. It is validated alone, against itself, and against $ULPGATE_FUZZ_SOURCE.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const std::filesystem::path directory = [] {
    std::string name = std::filesystem::temp_directory_path() / "ulpgate-fuzz-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) std::abort();
    return name;
  }();
  constexpr std::string_view kSeparator = "\n-----\n";
  std::string_view rest(reinterpret_cast<const char*>(data), size);
  for (const char* name : {"weights", "config.json", "tokenizer.json"}) {
    const std::string_view contents = rest.substr(0, rest.find(kSeparator));
    rest.remove_prefix(std::min(rest.size(), contents.size() + kSeparator.size()));
    std::filesystem::remove(directory / name);
    if (!contents.empty()) std::ofstream(directory / name, std::ios::binary) << contents;
  }
  return fuzzing::ignore_expected_error([&] {
    // An expanded tensor may be far larger than its file, and takes as long as its size.
    Problems problems;
    const Checkpoint checkpoint = read_checkpoint_files(directory / "weights", problems);
    for (const Tensors* tensors : {&checkpoint.tensors, &checkpoint.auxiliary}) {
      fuzzing::touch(*tensors);
      if (std::ranges::any_of(*tensors, [](const auto& entry) { return entry.second.size() > 1 << 16; }))
        return;
    }
    to_json(validate(directory / "weights", {.forward = false}));
    to_json(validate(directory / "weights", {.source = directory / "weights", .forward = false}));
    if (const char* source = std::getenv("ULPGATE_FUZZ_SOURCE"))
      to_json(validate(directory / "weights", {.source = source, .forward = false}));
  });
}

}  // namespace ulpgate
