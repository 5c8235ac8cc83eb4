
#include <CLI/CLI.hpp>
#include <csignal>

#include "conformance/drift/drift.h"
#include "conformance/interpreters/ideal.h"
#include "conformance/synthetic.h"
#include "core/parallel.h"
#include "core/text.h"
#include "files/tokens.h"
#include "models/common/config_reader.h"
#include "reports/wording.h"
#include "tools/cli/github_actions.h"
#include "tools/cli/invocation.h"
#include "tools/cli/python_services.h"

namespace ulpgate::cli {
namespace {

constexpr int kCouldNotRun = 2;

CLI::Validator make_choice_validator(const std::vector<std::string>& choices) {
  return {[choices](const std::string& value) {
            const bool is_known = std::find(choices.begin(), choices.end(), value) != choices.end();
            return is_known ? ""
                            : format_text("is {}, but must be one of {}; did you mean {}?", value,
                                          join(choices, ", "), find_nearest_name(value, choices));
          },
          join(choices, "|")};
}

CLI::Validator make_integer_validator(Index lowest, Index highest) {
  return {
      [=](const std::string& text) {
        Index value = 0;
        const bool fits =
            !text.empty() && CLI::detail::lexical_cast(text, value) && value >= lowest && value <= highest;
        return fits ? ""
                    : format_text("is {}, but must be a whole number from {} to {}", text, lowest, highest);
      },
      ""};
}

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "ulpgate " + std::string(get_version()));
    app_.footer(
        "Exit status: 0 passed, 1 the subject failed, 2 could not run or decide.\n\nExample:\n  ulpgate "
        "gate");
    app_.allow_extras();
    app_.get_formatter()->column_width(34);
    add_gate();
    add_trace();
    add_check();
    add_validate();
    add_drift();
    add_stages();
    add_synth();
  }

  int run(int argc, char** argv) {
    args_.command_line = "ulpgate";
    for (int i = 1; i < argc; ++i) args_.command_line += " " + quote_for_shell(argv[i]);
    // An unset variable must not turn a check off.
    for (int i = 1; i < argc; ++i) {
      const std::string_view word = argv[i];
      const bool is_bare_option = word.starts_with("--") && word.find('=') == word.size() - 1;
      if (word.empty() || is_bare_option)
        fail("{}: is followed by an empty value", argv[is_bare_option ? i : i - 1]);
    }
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& help) {
      return app_.exit(help);
    } catch (const CLI::ParseError& error) {
      reject_unknown_arguments();
      fail("{}; see --help", error.what());
    }
    reject_unknown_arguments();
    if (app_.get_subcommands().size() != 1) fail("give one command, such as gate; see --help");
    for (std::string* report : {&args_.json, &args_.junit, &args_.markdown, &args_.html}) {
      if (*report == "/dev/stdout") *report = "-";
    }
    set_thread_count(args_.threads);
    if (app_.get_subcommands()[0]->get_name() != "synth") args_.model = locate_model(args_.model);
    for (std::string& model : args_.other_models) model = locate_model(model);
    args_.against = locate_model(args_.against);
    Invocation invocation(args_);
    return actions_.at(app_.get_subcommands()[0])(invocation);
  }

 private:
  void reject_unknown_arguments() const {
    const CLI::App* command = app_.get_subcommands().empty() ? &app_ : app_.get_subcommands()[0];
    const std::vector<std::string> unknown = app_.remaining(true);
    if (unknown.empty()) return;
    std::vector<std::string> names;
    if (unknown[0].starts_with('-')) {
      for (const CLI::Option* option : command->get_options()) {
        for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
      }
    } else if (command == &app_) {
      for (const auto& [known, action] : actions_) names.push_back(known->get_name());
    }
    if (names.empty())
      fail("{} was not expected; an example is: ulpgate {}", unknown[0], examples_.at(command));
    fail("{} was not expected; did you mean {}?", unknown[0], find_nearest_name(unknown[0], names));
  }

  CLI::App* add_command(const char* name, const char* purpose, const std::string& example,
                        int (*action)(Invocation&)) {
    CLI::App* command = app_.add_subcommand(name, purpose);
    command->footer("Example:\n  ulpgate " + example);
    command->add_option("--threads", args_.threads, "How many threads to use (default: all cores)")
        ->check(make_integer_validator(1, 1024));
    command->add_option("--json", args_.json, "Write the result as JSON; - is standard output, alone")
        ->type_name("PATH");
    command->add_option("--junit", args_.junit, "Write the result as JUnit XML")->type_name("PATH");
    command->add_option("--markdown", args_.markdown, "Write a short summary for a pull request")
        ->type_name("PATH");
    actions_[command] = action;
    examples_[command] = example;
    return command;
  }

  // Returns the option that names the checkpoint.
  CLI::Option* add_model(CLI::App* command, const char* name = "MODEL") {
    CLI::Option* model =
        command->add_option(name, args_.model, "A checkpoint: its directory, config or weights file")
            ->type_name("PATH");
    command->add_option("--dtype", args_.dtype, "Run in this format (default: the model's)")
        ->check(make_choice_validator({"bf16", "fp16"}))
        ->needs(model);
    for (const Family* family : list_families()) {
      for (const OptionSpec& spec : family->list_options()) {
        const auto store = [this, name = spec.name](const std::string& value) {
          args_.overrides[name] = value;
        };
        CLI::Option* option =
            command->add_option_function<std::string>(to_flag(spec.name), store, spec.help)->needs(model);
        if (spec.choices.empty()) option->type_name("N");
        option->check(spec.choices.empty() ? make_integer_validator(-kNoWindow, kNoWindow)
                                           : make_choice_validator(spec.choices));
      }
    }
    return model;
  }

  std::array<CLI::Option*, 2> add_prompt(CLI::App* command) {
    CLI::Option* tokens =
        command->add_option("--tokens", args_.tokens, "Token ids, as a JSON list, plain text or .npy")
            ->type_name("PATH");
    return {tokens, command->add_option("--text", args_.text, "A prompt for the model's tokenizer.json")
                        ->type_name("PATH")
                        ->excludes(tokens)};
  }
  void add_seed(CLI::App* command, const char* purpose) {
    command->add_option("--seed", args_.seed, purpose)
        ->type_name("N")
        ->check(make_integer_validator(0, std::numeric_limits<Index>::max()));
  }
  void add_path(CLI::App* command) {
    command->add_option("--path", args_.path, "Use this instruction set alone, or the GPU")
        ->check(make_choice_validator({"avx512-bf16", "avx512", "avx2", "portable", "cuda"}));
  }
  void add_stage_filter(CLI::App* command) {
    command->add_option("--stages", args_.stages, "Only the stages that match; may be repeated")
        ->type_name("GLOB")
        ->allow_extra_args(false)
        ->delimiter(',');
  }
  CLI::Option* add_names(CLI::App* command) {
    return command
        ->add_option("--names", args_.names,
                     "A JSON object from the trace's names to the stages'; * is the layer")
        ->type_name("PATH");
  }
  void add_verbose(CLI::App* command) {
    command->add_flag("-v,--verbose", args_.verbose, "Print every figure");
  }

  void add_gate() {
    CLI::App* command = add_command(
        "gate", "Compare the kernels with the reference and the golden digests, and run the proofs",
        "gate --filter operator/linear --junit gate.xml", run_gate);
    CLI::Option* model = add_model(command);
    for (CLI::Option* prompt : add_prompt(command)) prompt->needs(model);
    add_seed(command, "Of the generated inputs and the samples (default: 0)");
    add_path(command);
    add_verbose(command);
    command->add_option("--filter", args_.filters, "Only the checks whose names match or contain this")
        ->type_name("GLOB")
        ->allow_extra_args(false);
    command->add_option("--shard", args_.shard, "Run the I-th of N parts")->type_name("I/N");
    command->add_flag("--list", args_.list, "Print the names of the checks, and run none")
        ->excludes("--json", "--junit", "--markdown");
    command
        ->add_flag("--self-test", args_.self_test, "Inject each catalogued fault, and pass if all are caught")
        ->excludes(model);
    command->add_flag("--long", args_.exhaustive, "Also check the softcap on all 2^32 fp32 inputs");
    command->add_option("--digests", args_.digests, "Also compare every stage with these golden digests")
        ->type_name("PATH");
    CLI::Option* record = command
                              ->add_option("--record-digests", args_.record_digests,
                                           "Write golden digests with the reference, and check nothing")
                              ->type_name("PATH");
    for (const char* name : {"--digests", "--json", "--junit", "--markdown", "--list", "--self-test",
                             "--shard", "--long", "--path"})
      record->excludes(name);
  }

  void add_trace() {
    CLI::App* command = add_command(
        "trace", "Write the contract's bits for every stage",
        "trace model/ --tokens tokens.json -o trace.safetensors --stages 'layers.0.*'", run_trace);
    add_model(command)->required();
    add_prompt(command);
    command->add_option("-o,--output", args_.output, "The safetensors file to write")
        ->type_name("PATH")
        ->required();
    command->add_option("--backend", args_.backend, "Both give the same bits (default: kernels)")
        ->check(make_choice_validator({"kernels", "reference"}));
    command->add_option("--chunk", args_.chunk, "Tokens at a time; 1 decodes token by token")
        ->type_name("N")
        ->check(make_integer_validator(1, kMaxPromptLength));
    add_stage_filter(command);
    add_path(command);
  }

  void add_check() {
    CLI::App* command = add_command("check", "Judge each stage of a trace from another implementation",
                                    "check dump.safetensors --model model/ --require conforming", run_check);
    command->add_option("TRACE", args_.trace, "A safetensors or .npz file, or a directory of .npy files")
        ->type_name("PATH")
        ->required();
    add_model(command, "--model")->required();
    command->add_option("--require", args_.require, "The lowest verdict that passes (default: narrower)")
        ->check(make_choice_validator({"exact", "conforming", "wider", "narrower", "plausible"}));
    add_names(command);
    command->add_flag("--match", args_.match, "Find the stages by their values, among tensors of any names");
    command->add_option("--save-names", args_.save_names, "Write the matches as a map for --names")
        ->type_name("PATH");
    add_path(command);
    add_verbose(command);
    command->add_option("-o,--html", args_.html, "Write a page with every stage")->type_name("PATH");
  }

  void add_validate() {
    CLI::App* command = add_command("validate", "Check an exported checkpoint",
                                    "validate model-f16.gguf --against model/", run_validate);
    add_model(command)->required();
    command->add_option("--against", args_.against, "The checkpoint from which it was exported")
        ->type_name("SOURCE");
    command->add_flag("--skip-forward", args_.skip_forward, "Leave out the forward pass");
    command->add_flag("--strict", args_.is_strict, "Fail on a warning too");
    add_verbose(command);
  }

  void add_drift() {
    CLI::App* command =
        add_command("drift", "Measure what 16 bits or quantization cost a model",
                    "drift q8.gguf q4.gguf --against model/ --tokens corpus.json -o report.html", run_drift);
    add_model(command)->required();
    command->add_option("EXPORT", args_.other_models, "More exports of the same source")->type_name("PATH");
    command
        ->add_option("--against", args_.against,
                     "The source, with whose unrounded predictions they are compared")
        ->type_name("PATH");
    command->add_option("--max-kl", args_.max_kl, "Fail if a mean KL is above this")->type_name("NATS");
    command->add_flag("--attribute", args_.attribute,
                      "Rank each export's tensors by the error that they cause");
    command
        ->add_option("--window", args_.window,
                     "Cut longer prompts into windows of this length (default: 512)")
        ->type_name("N")
        ->check(make_integer_validator(2, kMaxPromptLength));
    command->add_option("-o,--output", args_.html, "The HTML page to write")->type_name("PATH");
    const auto [tokens, text] = add_prompt(command);
    CLI::Option* trace =
        command->add_option("--trace", args_.trace, "Also measure this trace of a port, on its own tokens")
            ->type_name("PATH");
    command->add_option("--length", args_.length, "Of the seeded prompt (default: 256)")
        ->type_name("N")
        ->check(make_integer_validator(1, kMaxPromptLength))
        ->excludes(tokens, text)
        ->excludes(trace);
    add_names(command)->needs(trace);
    command
        ->add_option("--compare", args_.compare, "Also the other dtype, fp32 accumulation, or tensor cores")
        ->check(make_choice_validator(list_drift_comparisons()))
        ->allow_extra_args(false)
        ->delimiter(',');
    command->add_option("--precision", args_.precision, "Of the ideal, for small models (default: float64)")
        ->type_name("BITS")
        ->check(make_integer_validator(53, Ideal::kMaxBits));
    command->add_option("--baseline", args_.baseline, "An earlier --json result; fail if drift is now worse")
        ->type_name("PATH");
    add_seed(command, "Of the prompt and the samples (default: 0)");
    add_path(command);
    add_verbose(command);
  }

  void add_stages() {
    CLI::App* command = add_command("stages", "List the stages, with shapes, inputs and formulas",
                                    "stages model/ --stages 'layers.0.attn.*'", run_stages);
    add_model(command)->required();
    add_stage_filter(command);
  }

  void add_synth() {
    CLI::App* command =
        add_command("synth", "Write a seeded checkpoint of a real model's shapes",
                    format_text("synth {} --layers 8 -o model/", list_preset_names().front()), run_synth);
    command->add_option("MODEL", args_.model, "The model whose shapes to take")
        ->check(make_choice_validator(list_preset_names()))
        ->required();
    command->add_option("-o,--output", args_.output, "The directory to write into")
        ->type_name("PATH")
        ->required();
    command->add_option("--layers", args_.layers, "How many layers (default: the real number)")
        ->type_name("N")
        ->check(make_integer_validator(1, kMaxLayerCount));
    add_seed(command, "Of the weights (default: 0)");
  }

  CLI::App app_{"Checks 16-bit LLM kernels, ports and checkpoints, bit for bit.", "ulpgate"};
  Arguments args_;
  std::map<const CLI::App*, int (*)(Invocation&)> actions_;
  std::map<const CLI::App*, std::string> examples_;
};

// The first signal lets the job unwind and remove its unfinished files; a second ends it at once.
void request_interrupt(int signal) {
  interrupt_requested = true;
  std::signal(signal, SIG_DFL);
}

}  // namespace
}  // namespace ulpgate::cli

int main(int argc, char** argv) {
  using namespace ulpgate;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // nohup ignores the last.
    if (std::signal(signal, cli::request_interrupt) == SIG_IGN && signal == SIGHUP)
      std::signal(signal, SIG_IGN);
  }
  // A closed pipe or a limit on file size then fails the write, with a message.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  try {
    return cli::Parser().run(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("ulpgate: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fputs(
        cli::disable_workflow_commands(format_text("ulpgate: {}\n", sanitize_text(error.what()))).c_str(),
        stderr);
    cli::write_annotation(Outcome::inconclusive, std::array{std::string(error.what())});
  }
  return cli::kCouldNotRun;
}
