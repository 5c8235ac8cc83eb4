#include "tools/cli/invocation.h"

#include <set>

#include "conformance/match/match.h"
#include "files/tokens.h"
#include "tools/cli/github_actions.h"
#include "tools/cli/python_services.h"

namespace ulpgate::cli {

namespace fs = std::filesystem;

RunOptions Invocation::get_run_options() const {
  RunOptions options;
  if (!args.dtype.empty()) options.dtype = args.dtype == "bf16" ? Format::bf16 : Format::fp16;
  options.overrides = args.overrides;
  return options;
}

Case Invocation::open_case(const std::function<Index(const Model&)>& default_length) {
  Case test_case{args.model, open_checkpoint(args.model), get_run_options(), {}};
  check_outputs(test_case.checkpoint.files);
  const Model model = test_case.load_model();
  if (!args.text.empty()) {
    test_case.tokens = tokenize_file(args.model, args.text);
    check_tokens(test_case.tokens, model.vocabulary_size, args.text);
    return test_case;
  }
  test_case.tokens = args.tokens.empty() ? make_seeded_prompt(model, default_length(model), args.seed)
                                         : read_tokens(args.tokens, model.vocabulary_size);
  return test_case;
}

std::vector<PortTrace> Invocation::open_traces(const Model& model) {
  Dump dump = read_dump(args.trace, model.architecture);
  dump.is_unnamed = dump.is_unnamed || args.match;
  if (!dump.is_unnamed && !args.save_names.empty()) fail("--save-names requires --match");
  return read_port_traces(model, dump, args.names.empty() ? NameMap() : read_name_map(args.names), args.trace,
                          console.progress());
}

void Invocation::check_outputs(std::vector<fs::path> checkpoint_files) const {
  std::vector<fs::path> inputs = std::move(checkpoint_files);
  inputs.insert(inputs.end(), {args.tokens, args.text, args.trace, args.names, args.digests, args.baseline});
  std::set<fs::path> taken;
  for (const std::string& output :
       {args.output, args.json, args.markdown, args.html, args.junit, args.record_digests, args.save_names}) {
    if (output.empty()) continue;
    if (!taken.insert(output == "-" ? fs::path(output) : fs::weakly_canonical(fs::absolute(output))).second)
      fail("{}: is named as two outputs", output);
    if (output == "-") continue;
    for (const fs::path& input : inputs) {
      std::error_code absent;
      const bool is_inside = fs::is_directory(input, absent) && fs::path(output).extension() == ".npy" &&
                             fs::equivalent(input, fs::absolute(output).parent_path(), absent);
      if (is_inside || fs::equivalent(input, output, absent))
        fail("{}: is an input of this command, so it cannot be an output", output);
    }
    const OutputFile trial(output);
  }
}

int Invocation::deliver(const Document& document, const std::function<std::string()>& json,
                        const std::function<std::string()>& names) {
  const std::vector<std::pair<std::string, std::function<std::string()>>> outputs = {
      {args.json, json},
      {args.junit, [&] { return to_junit(document); }},
      {args.save_names, names},
      {args.markdown, [&] { return to_markdown(document); }},
      {args.html, [&] { return to_html(document); }}};
  std::string printed = disable_workflow_commands(to_terminal(document, args.verbose, Console::has_colour()));
  if (document.outcome) write_annotation(*document.outcome, list_conclusion_lines(document));
  for (const auto& [path, render] : outputs) {
    if (path == "-") printed = render();
  }
  // A report that cannot be written must not cost the verdict, nor a closed pipe the reports.
  try {
    std::list<OutputFile> files;
    for (const auto& [path, render] : outputs) {
      if (!path.empty() && path != "-") files.emplace_back(path).write(render());
    }
    for (OutputFile& file : files) file.commit();
  } catch (const Error&) {
    console.print(printed);
    throw;
  }
  console.print(printed);
  return static_cast<int>(document.outcome.value_or(Outcome::pass));
}

}  // namespace ulpgate::cli
