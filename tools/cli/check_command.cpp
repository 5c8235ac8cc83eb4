#include "conformance/judge/trace_judge.h"
#include "reports/check_report.h"
#include "tools/cli/invocation.h"

namespace ulpgate::cli {

int run_check(Invocation& run) {
  const Arguments& args = run.args;
  const Model model = run.open_case([](const Model&) { return 0; }).load_model();
  const std::shared_ptr<const Backend> backend = make_backend(args.path);
  Judgement judgement = judge_traces(model, run.open_traces(model), *backend,
                                     parse_required_verdict(args.require), run.console.progress());
  judgement.provenance.command = args.command_line;
  judgement.provenance.inputs = {
      {"trace", args.trace}, {"model", args.model}, {"dtype", std::string(get_name(model.dtype))}};
  return run.deliver(
      to_document(judgement), [&] { return to_json(judgement); },
      [&] { return to_json(judgement.matching.value().names); });
}

}  // namespace ulpgate::cli
