#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/expression.h"
#include "core/operators/patterns.h"
#include "ulpgate/operators.h"

// The one definition of each operator that users can call by name. The Python package, the gate and the
// judge all read it.
namespace ulpgate {

// The axes of a tensor as PyTorch has it. The matrix of an OperatorCall has a row for each token.
enum class Layout : std::uint8_t {
  rows,            // [..., C]
  vector,          // [C]
  channels,        // [N, C, ...]
  channel_vector,  // [C], repeated for each position of the first input
  tokens_heads,    // [T, heads, D]
  heads_tokens,    // [..., heads, T, D]; a batch counts as more heads
  heads,           // [heads, D]
  matrices,        // [..., N, K]; batch axes broadcast with those of the first input
  table,           // [T, D]
  scores,          // broadcasts to [..., heads, queries, keys]
  state,           // [heads, D, D]
};

// An extent that a call can be cut along. `none` is any other.
enum class Dimension : std::uint8_t { none, tokens, keys, channels, outputs };

struct InputSpec {
  std::string_view name;
  Layout layout = Layout::rows;
  Dimension rows = Dimension::tokens;
  Dimension columns = Dimension::none;
  bool is_optional = false;
  bool defines_head_size = false;  // by its last extent
  bool is_fp32 = false;            // even when the other inputs have 16 bits

  [[nodiscard]] bool has_token_axis() const { return rows == Dimension::tokens || rows == Dimension::keys; }
};

class CallArguments;

struct OperatorSpec {
  std::string_view name;
  std::vector<InputSpec> inputs;          // the result has the layout of the first
  std::vector<std::string_view> options;  // as Python names them
  Expr (*build_formula)(const CallArguments&);
  // Seeded calls at real widths, and at sizes around those of the vectors.
  std::vector<OperatorCall> (*make_hard_calls)(const OperatorSpec&, Format, Pattern, Random&);
  // True for a function of one element, which the gate checks on every 16-bit input.
  bool is_elementwise = false;
};

std::span<const OperatorSpec> list_operators();
// Fails, suggesting the nearest name, if there is none.
const OperatorSpec& get_operator(std::string_view name);

// The call as a formula with a token axis. Fails on inputs or options that do not fit the operator.
Expr build_formula(const OperatorCall& call);

std::vector<OperatorCall> make_hard_calls(std::string_view name, Format format, Pattern pattern,
                                          std::uint64_t seed);

// Such as "inputs of shape [1, 64], [8, 64]".
std::string describe_inputs(const OperatorCall& call);

}  // namespace ulpgate
