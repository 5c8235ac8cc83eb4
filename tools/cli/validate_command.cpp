#include "conformance/validate/validate.h"
#include "reports/validate_report.h"
#include "tools/cli/invocation.h"

namespace ulpgate::cli {

int run_validate(Invocation& run) {
  const Arguments& args = run.args;
  for (const std::string& path : {args.model, args.against}) {
    Problems reported_below;
    if (!path.empty()) run.check_outputs(read_checkpoint_files(path, reported_below).files);
  }
  Validation validation = validate(args.model, {args.against, run.get_run_options(), !args.skip_forward,
                                                run.console.progress(), args.is_strict});
  validation.provenance.command = args.command_line;
  return run.deliver(to_document(validation), [&] { return to_json(validation); });
}

}  // namespace ulpgate::cli
