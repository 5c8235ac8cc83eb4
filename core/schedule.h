#pragma once

#include <boost/container/small_vector.hpp>
#include <memory>
#include <span>
#include <vector>

#include "core/node.h"

namespace ulpgate {

// An expression as a list of instructions in topological order. Each runs once, on the smallest range of
// rows that covers what later instructions read, and its value is freed after the last of them.
//
// Three kinds of argument are too large to exist whole, so their consumer evaluates them block by block:
// the weight of a product or of a gather, the logits of a loss, and the probabilities of attention.
class Schedule {
 public:
  enum class Source : std::uint8_t {
    computed,
    weight_cache,
    parameter,  // a value of the enclosing schedule
  };

  struct Instruction {
    Expr node;
    Source source = Source::computed;
    // For a Context node: its probabilities, whose parameters are the `inputs` after the first, v.
    std::unique_ptr<Schedule> probabilities = nullptr;
    boost::container::small_vector<int, 6> inputs = {};     // indices of earlier instructions
    boost::container::small_vector<int, 6> last_uses = {};  // the values to free after this instruction
    // For an Elementwise node: itself, and those that only it reads, as one call over `inputs`.
    boost::container::small_vector<Step, 4> steps = {};
  };

  // With `is_attention_block`, each value that has no key axis is a parameter.
  explicit Schedule(const Expr& root, bool is_attention_block = false);

  [[nodiscard]] std::span<const Instruction> get_instructions() const { return instructions_; }
  // The rows of each instruction that these rows of the root need; empty if it needs none.
  [[nodiscard]] std::vector<Range> compute_demands(Range rows) const;

 private:
  std::vector<Instruction> instructions_;
  std::vector<int> parameters_;
};

// The rows of an argument that some rows of a node read. `first_row` is where a part of a Concat starts.
Range get_argument_rows(const Node& node, std::size_t index, Range rows, Index first_row = 0);
// The same for an operand that broadcasts to the node's shape.
Range get_broadcast_rows(const Node& node, const Node& operand, Range rows);

// True if the node's instruction has no input for that argument, and evaluates it block by block.
bool streams_weight(const Node& node);

}  // namespace ulpgate
