#include <charconv>

#include "conformance/gate/gate.h"
#include "core/text.h"
#include "reports/gate_report.h"
#include "reports/wording.h"
#include "tools/cli/invocation.h"

namespace ulpgate::cli {
namespace {

void parse_shard(const std::string& text, GateOptions& options) {
  const char* end = text.data() + text.size();
  const char* slash = std::from_chars(text.data(), end, options.shard).ptr;
  const bool is_fraction = slash != text.data() && *slash == '/' && slash + 1 != end &&
                           std::from_chars(slash + 1, end, options.shards).ptr == end;
  if (!is_fraction || options.shards < 1 || options.shard < 0 || options.shard > options.shards) {
    fail("--shard: is {}, but must be I/N with I from 1 to N, such as 2/4", text);
  }
}

// The options that decide what a check does.
std::string make_replay_prefix(const Arguments& args) {
  std::string command = "ulpgate gate";
  if (!args.model.empty()) command += " " + quote_for_shell(args.model);
  for (const auto& [option, value] : {std::pair("--tokens", args.tokens),
                                      {"--text", args.text},
                                      {"--dtype", args.dtype},
                                      {"--digests", args.digests}}) {
    if (!value.empty()) command += format_text(" {} {}", option, quote_for_shell(value));
  }
  for (const auto& [name, value] : args.overrides)
    command += format_text(" {} {}", to_flag(name), quote_for_shell(value));
  return command + (args.self_test ? " --self-test" : "") + (args.exhaustive ? " --long" : "") +
         format_text(" --seed {}", args.seed);
}

int record(Invocation& run) {
  constexpr Index kRecordedTokens = 16;  // the reference runs all of the model
  DigestFile file;
  if (run.args.model.empty()) {
    for (const std::string& name : select_builtin_cases(run.args.filters))
      file[name] = record_digests(make_builtin_case(name));
  } else {
    const Case test_case = run.open_case([](const Model&) { return kRecordedTokens; });
    file[kUserCase] = record_digests(test_case, run.console.progress());
    file[kUserCase].settings = describe_settings(test_case);
  }
  write_text_file(run.args.record_digests, to_text(file));
  run.console.print(format_text("Recorded the reference's digests of {} in {}\n",
                                format_count(std::ssize(file), "case"),
                                sanitize_text(run.args.record_digests)));
  return 0;
}

}  // namespace

int run_gate(Invocation& run) {
  const Arguments& args = run.args;
  run.check_outputs({});
  if (!args.record_digests.empty()) return record(run);

  GateOptions options{.backends = args.path.empty() ? make_cpu_backends() : Backends{make_backend(args.path)},
                      .seed = args.seed,
                      .self_test = args.self_test,
                      .exhaustive = args.exhaustive,
                      .filters = args.filters,
                      .progress = run.console.progress()};
  if (!args.shard.empty()) parse_shard(args.shard, options);
  if (!args.digests.empty()) options.digests = parse_digests(read_text_file(args.digests), args.digests);
  if (!args.model.empty()) options.test_case = run.open_case(choose_gate_token_count);
  if (args.list) {
    for (const Check& check : select_checks(options)) run.console.print(check.name + "\n");
    return 0;
  }
  GateResult result = ulpgate::run_gate(options);
  result.provenance.command = args.command_line;
  result.replay_prefix = make_replay_prefix(args);
  return run.deliver(to_document(result), [&] { return to_json(result); });
}

}  // namespace ulpgate::cli
