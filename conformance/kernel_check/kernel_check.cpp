#include "conformance/kernel_check/kernel_check.h"

#include <map>
#include <ranges>

#include "conformance/comparison.h"
#include "conformance/judge/call_judge.h"
#include "conformance/kernel_check/conditions.h"
#include "conformance/kernel_check/examples.h"
#include "conformance/kernel_check/shrink.h"
#include "core/error.h"

namespace ulpgate {
namespace {

using judge::CallFinding;
using judge::CauseSearch;

// After so many, later trials only count as failures or passes, which takes far less time.
constexpr Index kMaxDiagnosedCount = 12;

LengthRule choose_length_rule(const OperatorCall& example, bool is_builtin, const KernelSettings& settings) {
  const Index key_count = get_extent(example, Dimension::keys);
  if (is_builtin) return LengthRule::any;
  if (settings.has_fixed_shapes) return LengthRule::fixed;
  if (key_count == example.inputs[0].rows()) return LengthRule::as_many_keys;
  return key_count > 0 && example.inputs[0].rows() == 1 ? LengthRule::one_query : LengthRule::any;
}

class KernelCheck {
 public:
  KernelCheck(const std::vector<OperatorCall>& examples, bool are_builtin, const KernelUnderTest& kernel,
              const KernelSettings& settings)
      : examples_(examples),
        are_builtin_(are_builtin),
        kernel_(kernel),
        spec_(get_operator(examples[0].name)),
        length_rule_(choose_length_rule(examples[0], are_builtin, settings)),
        channel_run_length_(spec_.inputs[0].layout == Layout::channels && kernel.first_shape.size() > 2
                                ? examples[0].inputs[0].cols() / kernel.first_shape[1]
                                : 1),
        report_{examples[0].name, examples[0].inputs[0].format(), settings} {}

  KernelReport run() && {
    for (const OperatorCall& given : examples_) {
      for (const std::size_t input_count : kernel_.input_counts) {
        for (const OperatorCall& example : complete_example(given, input_count)) run_example(example);
      }
    }
    // Misaligned addresses can end a GPU's context, so the layouts come last.
    if (std::ranges::none_of(report_.trials, [](const KernelTrial& trial) {
          return trial.verdict.verdict == Verdict::wrong;
        })) {
      for (const Trial& trial : strided_trials_) run_trial(trial);
    }
    list_untried();
    choose_worst();
    return std::move(report_);
  }

 private:
  // What is kept of a trial that fails.
  struct Deviation {
    Trial trial;
    Matrix output;
    std::optional<Fault> cause;
  };

  [[nodiscard]] std::string describe_trial(const Trial& trial, const OperatorCall& call) const {
    const auto shapes = to_tensors(call, kernel_.first_shape) |
                        std::views::transform([](const TensorView& x) { return describe(x.shape); });
    return format_text(
        "{}{} inputs of shape {}",
        trial.layout == MemoryLayout::contiguous ? "" : format_text("{}, ", get_name(trial.layout)),
        trial.name, join(shapes, ", "));
  }

  [[nodiscard]] CallFinding examine(const Trial& trial, const OperatorCall& call, const Matrix& output,
                                    CauseSearch search) const {
    search.has_random_inputs = trial.has_random_inputs;
    Shape shape = to_tensors({call.name, {call.inputs[0]}, call.options}, kernel_.first_shape)[0].shape;
    shape.back() = shape.back() * output.cols() / call.inputs[0].cols();
    return judge::examine_call(call, output, search, shape);
  }

  [[nodiscard]] bool has_heads() const {
    return std::ranges::contains(spec_.inputs, true, &InputSpec::defines_head_size);
  }

  // The example with so many inputs. Nothing says whether a mask that it lacks is boolean or added to the
  // scores, so both are tried, and the kernel need only take one.
  std::vector<OperatorCall> complete_example(const OperatorCall& given, std::size_t input_count) {
    OperatorCall example = with_input_count(given, input_count);
    build_formula(example);  // an invalid option fails before the kernel runs
    if (input_count <= given.inputs.size() || spec_.inputs[input_count - 1].layout != Layout::scores)
      return {example};

    const Shape& shape = kernel_.first_shape;
    const Index batch_size = shape.size() > 3 ? count_elements({shape.begin(), shape.end() - 3}) : 1;
    std::vector<OperatorCall> accepted;
    std::vector<OperatorCall> miscomputed;
    std::string other_kind;
    for (const Format format : {Format::boolean, report_.format}) {
      example.inputs.back() =
          Matrix::generate(format, given.inputs[0].rows(), batch_size * given.inputs[1].rows(),
                           [=](Index, Index) { return format == Format::boolean ? 1 : 0; });
      const std::vector<Trial> trials = list_trials({example, length_rule_, true, report_.settings.seed});
      const OperatorCall call = trials.front().make_call();
      try {
        if (judge::examine_call(call, kernel_.run(call, MemoryLayout::contiguous), {.is_enabled = false})
                .verdict.verdict != Verdict::wrong) {
          accepted.push_back(example);
          continue;
        }
        miscomputed.push_back(example);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it rejects this kind
      }
      other_kind = format == Format::boolean ? "a boolean" : "an additive";
    }
    if (accepted.empty()) return {miscomputed.empty() ? example : miscomputed.front()};
    if (accepted.size() == 1)
      add_untried(format_text("{} mask, which the kernel rejects or gets wrong", other_kind));
    return accepted;
  }

  void add_untried(const std::string& entry) {
    if (!std::ranges::contains(report_.untried, entry)) report_.untried.push_back(entry);
  }

  // With fewer than all of its inputs, the kernel gets the normal pattern alone.
  void run_example(const OperatorCall& example) {
    const std::vector<Trial> trials =
        list_trials({example, length_rule_, are_builtin_, report_.settings.seed, channel_run_length_});
    for (const Trial& trial : trials) {
      if (example.inputs.size() == kernel_.input_counts.front() || trial.name == "normal") run_trial(trial);
    }
    if (report_.settings.is_contiguous) return;
    for (const MemoryLayout layout : kernel_.strided_layouts) {
      const Trial& plain = *std::ranges::find(trials, "normal", &Trial::name);
      strided_trials_.push_back({.name = plain.name, .make_call = plain.make_call, .layout = layout});
    }
  }

  void run_trial(const Trial& trial) {
    const OperatorCall call = trial.make_call();
    Matrix output;
    try {
      output = kernel_.run(call, trial.layout);
      if (trial.probes_invariance) probe_invariance(call, output);
    } catch (const Error& error) {
      if (report_.trials.empty()) throw;
      if (trial.layout == MemoryLayout::contiguous) {
        report_.rejections.push_back(format_text("{}: {}", describe_trial(trial, call), error.what()));
      } else {
        add_untried(format_text("{} inputs, which the kernel rejects", get_name(trial.layout)));
      }
      return;
    }
    if (!trial.is_judged) return;
    CallFinding finding = examine(trial, call, output, {.is_enabled = wrong_count_ < kMaxDiagnosedCount});
    wrong_count_ += finding.verdict.verdict == Verdict::wrong ? 1 : 0;
    // The same values passed when they were contiguous.
    if (trial.layout != MemoryLayout::contiguous && finding.verdict.verdict == Verdict::wrong)
      set_layout_cause(trial.layout, finding);
    if (finding.verdict.verdict > report_.settings.required)
      deviations_[report_.trials.size()] = {trial, output, finding.cause};
    outcomes_.push_back({trial.name, has_heads() ? call.options.head_size : call.inputs[0].cols(),
                         std::max(call.inputs[0].rows(), get_extent(call, Dimension::keys)),
                         finding.verdict.verdict == Verdict::wrong});
    report_.trials.push_back({describe_trial(trial, call), std::move(finding.verdict)});
  }

  static void set_layout_cause(MemoryLayout layout, CallFinding& finding) {
    finding.cause.reset();
    finding.verdict.cause = "memory-layout";
    finding.verdict.detail =
        format_text("the result is right for contiguous inputs, but not for {} ones", get_name(layout));
  }

  // A token's result must not change when the call is repeated, or has fewer of the other tokens.
  void probe_invariance(const OperatorCall& call, const Matrix& output) {
    constexpr Index kPartLength = 127;
    const auto has_same_bits = [&](Range rows) {
      const OperatorCall part =
          length_rule_ == LengthRule::fixed ? call : slice_call(call, Dimension::tokens, rows);
      return count_differences(output.slice_rows(rows), kernel_.run(part, MemoryLayout::contiguous)) == 0;
    };
    const Index count = output.rows();
    report_.repeatable = report_.repeatable && has_same_bits({0, count});
    if (length_rule_ == LengthRule::fixed) return;
    const bool is_sequential = length_rule_ == LengthRule::as_many_keys ||
                               std::ranges::contains(spec_.inputs, Layout::state, &InputSpec::layout);
    std::vector<Range> parts = {{0, 1}, {0, ceil_div(count, 2)}};
    if (!is_sequential) {
      parts.push_back({count - 1, count});
      for_each_block({0, count}, kPartLength, [&](Range rows) { parts.push_back(rows); });
    }
    report_.batch_invariant = report_.batch_invariant && std::ranges::all_of(parts, has_same_bits);
  }

  void list_untried() {
    for (const InputSpec& input : spec_.inputs | std::views::drop(std::ranges::max(kernel_.input_counts)))
      report_.untried.push_back(format_text("a {}", input.name));
    if (report_.settings.is_contiguous) report_.untried.emplace_back("strided inputs");
    if (length_rule_ == LengthRule::fixed) report_.untried.emplace_back("other lengths and batch invariance");
    if (length_rule_ == LengthRule::as_many_keys) report_.untried.emplace_back("fewer queries than keys");
    if (length_rule_ == LengthRule::one_query) report_.untried.emplace_back("several queries");
  }

  // The symptom that says the most, on the plainest inputs, ranks highest.
  static std::pair<bool, bool> rank_symptom(const KernelTrial& trial) {
    return {trial.verdict.detail.contains("factor"), trial.inputs.starts_with("normal")};
  }

  // Judges the other wrong trials again, with this cause alone. Returns a few that it does not explain,
  // those with the best symptoms first.
  std::vector<std::size_t> list_unexplained(const Fault& cause) {
    const std::string detail = report_.worst().verdict.detail;
    std::vector<std::size_t> unexplained;
    auto indices = deviations_ | std::views::keys | std::ranges::to<std::vector>();
    std::ranges::stable_sort(indices, std::greater(),
                             [&](std::size_t index) { return rank_symptom(report_.trials[index]); });
    for (const std::size_t index : indices) {
      const Deviation& deviation = deviations_.at(index);
      StageVerdict& verdict = report_.trials[index].verdict;
      if (verdict.verdict != Verdict::wrong || (verdict.cause == cause.name && verdict.detail == detail))
        continue;
      const StageVerdict confirmed =
          examine(deviation.trial, deviation.trial.make_call(), deviation.output, {.known = &cause}).verdict;
      // A trial that only another fault's bits convicted is within its bounds.
      if (confirmed.verdict != Verdict::wrong) continue;
      verdict = confirmed;
      if (verdict.cause != cause.name) unexplained.push_back(index);
      if (std::ssize(unexplained) == kMaxDiagnosedCount) break;
    }
    return unexplained;
  }

  // Of the trials with the worst verdict, one with the cause that was named most often, if that explains them
  // all. Otherwise one that it does not explain, with its symptom.
  void choose_worst() {
    const auto get_verdict = [](const KernelTrial& trial) { return trial.verdict.verdict; };
    const Verdict level = std::ranges::max(report_.trials | std::views::transform(get_verdict));
    std::map<std::string, Index> cause_counts;
    for (const KernelTrial& trial : report_.trials)
      cause_counts[trial.verdict.cause] +=
          get_verdict(trial) == level && !trial.verdict.cause.empty() ? 1 : 0;
    const auto rank = [&](const KernelTrial& trial) {
      return std::tuple(get_verdict(trial), cause_counts[trial.verdict.cause], rank_symptom(trial));
    };
    report_.worst_index = std::ranges::max_element(report_.trials, {}, rank) - report_.trials.begin();
    if (level <= report_.settings.required) return;

    std::optional<Fault> cause = deviations_.at(report_.worst_index).cause;
    const std::vector<std::size_t> unexplained =
        level == Verdict::wrong && cause ? list_unexplained(*cause) : std::vector<std::size_t>();
    if (!unexplained.empty()) {
      cause.reset();
      report_.worst_index = std::ranges::max(
          unexplained, {}, [&](std::size_t index) { return rank_symptom(report_.trials[index]); });
    }
    shrink_worst(cause);
  }

  void shrink_worst(const std::optional<Fault>& cause) {
    const Trial trial = deviations_.at(report_.worst_index).trial;
    const StageVerdict original = report_.worst().verdict;
    const bool is_by_layout = original.cause == "memory-layout";
    const auto fails = [&](const OperatorCall& call) -> std::optional<bool> {
      try {
        build_formula(call);
        const CauseSearch search{.is_enabled = cause.has_value(), .known = cause ? &*cause : nullptr};
        const StageVerdict verdict = examine(trial, call, kernel_.run(call, trial.layout), search).verdict;
        if (verdict.verdict <= report_.settings.required) return false;
        return verdict.verdict == original.verdict && (is_by_layout || verdict.cause == original.cause)
                   ? std::optional(true)
                   : std::nullopt;
      } catch (const Error&) {
        return std::nullopt;
      }
    };
    // A user's kernel may take no other widths than its example's.
    std::vector<Dimension> dimensions;
    if (length_rule_ != LengthRule::fixed) dimensions.push_back(Dimension::tokens);
    if (length_rule_ == LengthRule::any || length_rule_ == LengthRule::one_query)
      dimensions.push_back(Dimension::keys);
    if (are_builtin_) dimensions.append_range(std::array{Dimension::outputs, Dimension::channels});
    const ShrunkCall shrunk = shrink_call(trial.make_call(), dimensions, length_rule_, fails);
    // A kernel that is not repeatable may pass this time.
    const OperatorCall call = fails(shrunk.call) == true ? shrunk.call : trial.make_call();
    if (!cause && !is_by_layout) {
      const bool is_linear = get_extent(call, Dimension::outputs) > 0;
      report_.conditions = list_failure_conditions(outcomes_, is_linear     ? "K"
                                                              : has_heads() ? "the head size"
                                                                            : "the width");
      report_.conditions.append_range(shrunk.conditions);
    }

    const std::string& directory = report_.settings.failure_directory;
    report_.smallest_inputs = describe_trial(trial, call);
    try {
      const std::filesystem::path path =
          directory.empty() ? std::filesystem::temp_directory_path() : std::filesystem::path(directory);
      report_.saved_inputs = write_saved_case(path, {call, trial.layout, kernel_.first_shape}).string();
    } catch (const std::runtime_error& error) {
      report_.smallest_inputs += format_text(", which could not be saved: {}", error.what());
    }
  }

  const std::vector<OperatorCall>& examples_;
  bool are_builtin_;
  const KernelUnderTest& kernel_;
  const OperatorSpec& spec_;
  LengthRule length_rule_;
  Index channel_run_length_;
  KernelReport report_;
  std::map<std::size_t, Deviation> deviations_;  // by the trial's index
  std::vector<Trial> strided_trials_;
  std::vector<TrialOutcome> outcomes_;
  Index wrong_count_ = 0;
};

}  // namespace

KernelReport run_kernel_check(const std::vector<OperatorCall>& examples, bool are_builtin,
                              const KernelUnderTest& kernel, const KernelSettings& settings) {
  if (settings.must_be_batch_invariant && settings.has_fixed_shapes && !are_builtin)
    fail("{}: batch invariance cannot be required of fixed shapes", examples[0].name);
  return KernelCheck(examples, are_builtin, kernel, settings).run();
}

Outcome KernelReport::get_outcome() const {
  const bool breaks_promise =
      (settings.must_be_repeatable && !repeatable) || (settings.must_be_batch_invariant && !batch_invariant);
  if (worst().verdict.verdict > settings.required || breaks_promise) return Outcome::fail;
  const auto is_bounded = [](const KernelTrial& trial) {
    return 2 * trial.verdict.bounded >= trial.verdict.elements;
  };
  const bool is_conclusive =
      rejections.empty() && 2 * std::ranges::count_if(trials, is_bounded) >= std::ssize(trials);
  return is_conclusive ? Outcome::pass : Outcome::inconclusive;
}

}  // namespace ulpgate
