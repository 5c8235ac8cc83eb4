#include "conformance/drift/request.h"
#include "conformance/match/match.h"
#include "reports/drift_report.h"
#include "reports/export_report.h"
#include "tools/cli/invocation.h"
#include "tools/cli/python_services.h"

namespace ulpgate::cli {

int run_drift(Invocation& run) {
  const Arguments& args = run.args;
  DriftRequest request{.models = {open_checkpoint(args.model)},
                       .run = run.get_run_options(),
                       .is_text = !args.text.empty(),
                       .window_length = args.window,
                       .max_kl = args.max_kl,
                       .is_attributed = args.attribute,
                       .options = {.seeded_length = args.length,
                                   .comparisons = args.compare,
                                   .precision_bits = args.precision,
                                   .seed = args.seed,
                                   .progress = run.console.progress(),
                                   .backend = make_backend(args.path)}};
  for (const std::string& path : args.other_models) request.models.push_back(open_checkpoint(path));
  if (!args.against.empty()) request.source = open_checkpoint(args.against);
  std::vector<std::filesystem::path> files = request.get_source().files;
  for (const Checkpoint& checkpoint : request.models) files.append_range(checkpoint.files);
  run.check_outputs(std::move(files));

  const Model model = load_model(request.get_source(), request.run);
  if (!args.tokens.empty()) request.corpus = read_corpus(args.tokens, model.vocabulary_size);
  if (request.is_text) request.corpus = {tokenize_file(request.get_source().path, args.text)};
  if (!args.trace.empty()) request.options.port = get_only_trace(run.open_traces(model));
  if (!args.baseline.empty()) request.options.baseline = read_baseline(args.baseline);

  const auto deliver = [&](auto result) {
    result.provenance.command = args.command_line;
    for (const auto& [name, path] : {std::pair("tokens", args.tokens),
                                     {"text", args.text},
                                     {"trace", args.trace},
                                     {"baseline", args.baseline}}) {
      if (!path.empty()) result.provenance.inputs.emplace_back(name, path);
    }
    return run.deliver(to_document(result), [&] { return to_json(result); });
  };
  return std::visit(deliver, run_drift_request(std::move(request)));
}

}  // namespace ulpgate::cli
