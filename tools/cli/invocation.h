#pragma once

#include <filesystem>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "conformance/cases.h"
#include "conformance/judge/port_trace.h"
#include "files/output_file.h"
#include "tools/cli/arguments.h"
#include "tools/cli/console.h"
#include "ulpgate/backends.h"
#include "ulpgate/report.h"

namespace ulpgate::cli {

// One run of a command: its arguments as typed values, and the way out for its results.
class Invocation {
 public:
  explicit Invocation(const Arguments& arguments) : args(arguments) {}

  [[nodiscard]] RunOptions get_run_options() const;
  // MODEL with --tokens or --text, or else with a seeded prompt whose length `default_length` chooses.
  [[nodiscard]] Case open_case(const std::function<Index(const Model&)>& default_length);
  [[nodiscard]] std::vector<PortTrace> open_traces(const Model& model);

  // Call before the work starts. Fails if an output is also an input, is named twice, or cannot be made.
  void check_outputs(std::vector<std::filesystem::path> checkpoint_files) const;
  // Writes the files that were asked for, then prints. Returns the exit status.
  int deliver(const Document& document, const std::function<std::string()>& json,
              const std::function<std::string()>& names = {});

  const Arguments& args;
  Console console;
};

int run_gate(Invocation& run);
int run_trace(Invocation& run);
int run_check(Invocation& run);
int run_validate(Invocation& run);
int run_drift(Invocation& run);
int run_stages(Invocation& run);
int run_synth(Invocation& run);

}  // namespace ulpgate::cli
