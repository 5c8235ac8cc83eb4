#pragma once

#include <memory>
#include <optional>
#include <span>

#include "conformance/interpreters/accumulator.h"
#include "core/operators.h"

// Other people's arithmetic: the conforming ways in which hardware departs from the contract, and faulty
// ones.
namespace ulpgate {

// How the products of a linear map, and of attention, are added.
enum class Summation : std::uint8_t {
  blocked,  // Eigen's
  sequential,
  pairwise,
  split_k,      // four sequential sums, then their sum
  lanes,        // Arithmetic::lane_count interleaved sums, then their sum as a tree
  tensor_core,  // as Arithmetic::accumulator says
  // The rest are faults.
  narrow_accumulator,        // rounded to the inputs' format after every term
  narrow_block_accumulator,  // after every 16 terms
  narrow_split_k,            // each of the four partial sums rounded
  dropped_tail,              // the terms past the last multiple of 32 left out
  dropped_last_term,
};

// How a result becomes a 16-bit number. All but the first three are faults.
enum class Narrowing : std::uint8_t {
  nearest,
  through_fp32,
  unsigned_zero,
  truncate,
  ties_away,
  flush_subnormals
};

struct Arithmetic {
  Summation summation = Summation::blocked;
  Narrowing narrowing = Narrowing::nearest;
  bool narrow_state = false;  // the recurrence's state is kept in bf16
  Accumulator accumulator = {};
  Index lane_count = 1;
  std::optional<Narrowing> tf32 = {};  // how the operands of products become TF32, if they do
  friend bool operator==(const Arithmetic&, const Arithmetic&) = default;
};

constexpr Arithmetic on_tensor_cores(Accumulator accumulator) {
  return {.summation = Summation::tensor_core, .accumulator = accumulator};
}

// x in `format`. Only a 16-bit format is rounded otherwise than to nearest.
double narrow(Narrowing narrowing, Format format, double x);
// x with 10 fraction bits.
double narrow_to_tf32(Narrowing narrowing, double x);

// An ordinary implementation, which works in fp32.
std::unique_ptr<Operators> emulate_in_fp32(Arithmetic arithmetic = {});
// One that works in fp64, so that it differs from the contract by little more than `arithmetic` says.
std::unique_ptr<Operators> emulate_in_fp64(Arithmetic arithmetic = {});

}  // namespace ulpgate
