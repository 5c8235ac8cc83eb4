#include <nlohmann/json.hpp>

#include "conformance/provenance.h"
#include "conformance/synthetic.h"
#include "core/text.h"
#include "files/trace.h"
#include "reports/json_parts.h"
#include "reports/stages_report.h"
#include "reports/wording.h"
#include "tools/cli/invocation.h"
#include "ulpgate/backends.h"

// The commands that write or list, and judge nothing.
namespace ulpgate::cli {
namespace {

int report_written(Invocation& run, const std::string& kind, const std::string& what,
                   const Provenance& provenance) {
  Document document{"ulpgate " + kind, std::nullopt, provenance};
  document.conclude(format_text("Wrote {} to {}", what, run.args.output));
  return run.deliver(document, [&] {
    ResultJson json = make_result_header(kind, Outcome::pass, provenance);
    json["output"] = run.args.output;
    return to_text(json);
  });
}

}  // namespace

int run_trace(Invocation& run) {
  const Arguments& args = run.args;
  if (args.tokens.empty() && args.text.empty()) fail("--tokens is required, or --text; see --help");
  if (args.output == "-") fail("-o: a trace is written out of order, so it must go to a file");
  const Case test_case = run.open_case({});
  const Model model = test_case.load_model();
  const StageFilter selected = model.make_filter(run.args.stages);
  const std::shared_ptr<const Backend> kernels = make_backend(args.path);
  const Reference reference;
  const Operators& operators =
      args.backend == "reference" ? static_cast<const Operators&>(reference) : *kernels;
  write_trace(args.output, model, test_case.tokens, operators,
              {.selected = selected, .chunk = args.chunk, .progress = run.console.progress()});
  const Index stages = std::count_if(model.stages.begin(), model.stages.end(), selected);
  Provenance provenance{args.command_line,
                        {},
                        {},
                        {{"model", args.model}, {"backend", args.backend}},
                        {{"tokens", compute_digest(test_case.tokens)}}};
  record_backend(provenance, *kernels);
  return report_written(
      run, "trace",
      format_text("{} of {} in {}", format_count(stages, "stage"),
                  format_count(std::ssize(test_case.tokens), "token"), get_name(model.dtype)),
      provenance);
}

int run_stages(Invocation& run) {
  const Model model = run.open_case([](const Model&) { return 0; }).load_model();
  const StageFilter selected = model.make_filter(run.args.stages);
  return run.deliver(make_stages_document(model, selected),
                     [&] { return make_stages_json(model, selected); });
}

int run_synth(Invocation& run) {
  const Arguments& args = run.args;
  const Checkpoint checkpoint =
      make_synthetic_checkpoint(args.model, make_preset_config(args.model, args.layers), args.seed);
  write_checkpoint(args.output, checkpoint, run.console.progress());
  Index bytes = 0;
  for (const auto& [name, tensor] : checkpoint.tensors) bytes += tensor.bytes();
  return report_written(run, "synth",
                        format_text("{} ({})", format_count(std::ssize(checkpoint.tensors), "tensor"),
                                    format_count(bytes, "byte")),
                        {args.command_line, {}, args.seed, {{"model", args.model}}, {}});
}

}  // namespace ulpgate::cli
