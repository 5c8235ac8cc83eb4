#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ulpgate/formula.h"

// Verdicts on someone else's implementation of an operator.
namespace ulpgate {

// How closely a result follows the contract, best first.
enum class Verdict : std::uint8_t {
  exact,       // the contract's bits
  conforming,  // its roundings, with fp32 sums in any order and library functions a few ULP off
  wider,       // omits some of its roundings, or is a variant known to be harmless
  narrower,    // gives up precision that a mainstream library gives up by default
  plausible,   // a span with stages missing shows no gross error
  wrong,
  unjudged,  // absent, or lacking its inputs
};

inline constexpr std::array<std::string_view, 7> kVerdictNames = {
    "exact", "conforming", "wider", "narrower", "plausible", "wrong", "unjudged"};

constexpr std::string_view get_name(Verdict verdict) { return kVerdictNames[std::to_underlying(verdict)]; }

// What a verdict rests on.
enum class Basis : std::uint8_t {
  proved,       // bits, or intervals that hold every conforming result
  statistical,  // the distribution of conforming errors
};

constexpr std::string_view get_name(Basis basis) { return basis == Basis::proved ? "proved" : "statistical"; }

// Of a whole run. The values are the exit statuses.
enum class Outcome : std::uint8_t { pass = 0, fail = 1, inconclusive = 2 };

constexpr std::string_view get_name(Outcome outcome) {
  return outcome == Outcome::pass ? "pass" : outcome == Outcome::fail ? "fail" : "inconclusive";
}

struct Interval {
  double low;
  double high;

  // Where fp32 itself overflows, or the input is already not finite, implementations may differ freely.
  static constexpr Interval anything() { return {-kInfinity, kInfinity}; }
  // Stands for infinities and NaN alike.
  static constexpr Interval not_finite() { return {kNaN, kNaN}; }

  [[nodiscard]] bool contains(double x) const {
    if (low != low) return !(-kInfinity < x && x < kInfinity);
    return (low <= x && x <= high) || (low == -kInfinity && high == kInfinity);
  }
};

// One element in full.
struct ElementDiagnostic {
  Shape index;
  std::vector<std::string> inputs;  // a line for each
  double exact = 0;                 // with no rounding
  double contract = 0;
  Interval allowed = {0, 0};
  double actual = 0;
  Format format = Format::fp32;         // of the contract's value
  Format actual_format = Format::fp32;  // the same, unless that cannot represent it
};

struct StageVerdict {
  std::string name;
  std::string role = {};
  Index layer = -1;  // -1 outside the layers
  Verdict verdict = Verdict::unjudged;
  std::string cause = {};   // the name of a fault; empty if there is none or it is unknown
  std::string detail = {};  // the cause or the symptom, in words
  Index elements = 0;
  Index differing = 0;     // from the contract's bits
  double largest_ulp = 0;  // among finite values, in ULP of the larger of the two
  std::optional<ElementDiagnostic> evidence = {};
  std::vector<std::string> missing = {};  // the stages of a span that the trace lacks
  Basis basis = Basis::proved;
  Index bounded = 0;          // values that were held to a bound that could have failed
  Index overflowed = 0;       // values that the format cannot represent, though the inputs are finite
  Shape first_overflow = {};  // the index of the first
  Index non_finite = 0;       // NaN or infinity where the contract's value is finite
  double cost = 0;            // if narrower, the RMS error as a multiple of the contract's

  // Inconclusive if the format overflowed, or if under half of the values are bounded.
  [[nodiscard]] Outcome get_outcome(Verdict required) const {
    if (verdict > required) return Outcome::fail;
    return overflowed > 0 || 2 * bounded < elements ? Outcome::inconclusive : Outcome::pass;
  }
};

// Judges `output`, which has a row for each row of the call's first input.
StageVerdict judge_call(const OperatorCall& call, const Matrix& output);

// Judges `output`, which holds the formula's elements in row-major order, by the noise of the formula's
// roundings.
StageVerdict judge_formula(const Expr& formula, const Matrix& output);

// Someone's implementation of an operator. It must follow the call's options, and may overwrite its inputs.
// It throws Error to reject inputs that it does not support.
using UserKernel = std::function<Matrix(const OperatorCall&)>;

struct KernelSettings {
  Verdict required = Verdict::wider;
  std::uint64_t seed = 0;
  bool has_fixed_shapes = false;  // only the example's own token count is tried
  bool is_contiguous = false;     // no strided or misaligned input is tried
  bool must_be_repeatable = false;
  bool must_be_batch_invariant = false;
  std::string failure_directory = {};  // for the inputs of a failure; by default the temporary directory
};

struct KernelTrial {
  std::string inputs;  // their pattern and shapes
  StageVerdict verdict;
};

struct KernelReport {
  std::string name;
  Format format;
  KernelSettings settings;
  std::vector<KernelTrial> trials = {};
  std::size_t worst_index = 0;
  bool repeatable = true;       // the same inputs gave the same bits twice
  bool batch_invariant = true;  // a token's bits did not depend on the other tokens of the call
  std::vector<std::string> untried = {};
  std::vector<std::string> rejections = {};  // the kernel's errors on contiguous inputs
  std::vector<std::string> conditions = {};  // such as "K = 32 passes and K = 33 fails"
  std::string smallest_inputs = {};          // what the worst trial shrinks to, if it failed
  std::string saved_inputs = {};             // the file that holds those
  std::string replay = {};                   // the call that runs the kernel on that file

  // If it is wrong, it has a cause only if that explains every wrong trial.
  [[nodiscard]] const KernelTrial& worst() const { return trials.at(worst_index); }
  [[nodiscard]] Outcome get_outcome() const;
  [[nodiscard]] bool passed() const { return get_outcome() == Outcome::pass; }
};

// Runs a kernel on an example, and on hard inputs with the example's widths, formats and options.
KernelReport check_kernel(const OperatorCall& example, const UserKernel& kernel,
                          const KernelSettings& settings = {});

// The same at built-in widths and head sizes. Norms get a gain, and all but rms_norm a bias.
KernelReport check_kernel(const std::string& name, const UserKernel& kernel, Format format,
                          const OperatorOptions& options = {}, Verdict required = Verdict::wider,
                          std::uint64_t seed = 0);

// Runs a kernel on the inputs that check_kernel saved.
StageVerdict replay_kernel(const std::string& path, const UserKernel& kernel);

}  // namespace ulpgate
