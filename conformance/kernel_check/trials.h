#pragma once

#include <functional>

#include "core/operators/table.h"

// The inputs that check_kernel tries.
namespace ulpgate {

// How the inputs of a trial lie in memory. Gaps are filled with NaN.
enum class MemoryLayout : std::uint8_t {
  contiguous,
  padded,      // each row is followed by a gap
  misaligned,  // contiguous, from one element past an aligned address
  transposed,  // the last two axes are exchanged in memory
  permuted,    // the two before the last are, as heads and tokens often are
};

inline constexpr std::array<std::string_view, 5> kMemoryLayoutNames = {"contiguous", "padded", "misaligned",
                                                                       "transposed", "permuted"};

constexpr std::string_view get_name(MemoryLayout layout) {
  return kMemoryLayoutNames[std::to_underlying(layout)];
}

// Which lengths a kernel takes.
enum class LengthRule : std::uint8_t {
  any,
  as_many_keys,  // attention with as many keys as queries
  one_query,     // attention for decoding
  fixed,
};

struct Trial {
  std::string name;                         // of its pattern
  std::function<OperatorCall()> make_call;  // the same inputs each time
  bool has_random_inputs = true;            // as opposed to ties and cancellation
  bool probes_invariance = false;
  bool is_judged = true;  // a large one only probes invariance
  MemoryLayout layout = MemoryLayout::contiguous;
};

struct TrialPlan {
  OperatorCall example;
  LengthRule length_rule = LengthRule::any;
  bool is_builtin = false;  // otherwise the example's own values are tried too
  std::uint64_t seed = 0;
  Index channel_run_length =
      1;  // adjacent columns that share a gain and a bias, as the pixels of a channel do
};

// From small and ordinary inputs to large and hard ones, all contiguous.
std::vector<Trial> list_trials(const TrialPlan& plan);

// The extent of a dimension in a call; 0 if it has none.
Index get_extent(const OperatorCall& call, Dimension dimension);
// The call with a range of that dimension alone. Causal attention keeps the keys up to its last query, and
// with `as_many_keys` from its first.
OperatorCall slice_call(OperatorCall call, Dimension dimension, Range range,
                        LengthRule rule = LengthRule::any);

}  // namespace ulpgate
