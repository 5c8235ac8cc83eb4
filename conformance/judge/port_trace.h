#pragma once

#include <map>
#include <string>
#include <vector>

#include "conformance/results/judgement.h"
#include "core/evaluator.h"
#include "core/model.h"
#include "files/dump.h"

namespace ulpgate {

// One stage as somebody dumped it.
struct DumpedStage {
  Tensor tensor;        // shaped as the stage is in a trace, with +0 for what was not dumped
  Index first_row = 0;  // a stage of the head may hold the last position alone
  Index width = 0;      // the columns from here on were cut off or masked
  // The same bytes with heads and tokens exchanged, where the shape allows both readings.
  std::optional<Tensor> heads_first = {};
};

// A dump, under the model's names and in its layout.
struct PortTrace {
  std::vector<Index> tokens;
  std::map<Index, DumpedStage> stages;  // by the stage's index
  std::vector<UnknownName> unknown;
  // The position of the first token. After left padding it has two usual values, unless position_ids states
  // it.
  std::vector<Index> first_positions = {0};
  std::optional<Matching> matching;
  const Backend* backend = nullptr;  // computes the contract from its stages; null for the fastest CPU path
};

// A dump's input_ids, attention_mask and position_ids.
struct Prompt {
  std::vector<Index> tokens;  // with the padding
  Range kept;
  std::vector<Index> first_positions = {0};  // as in PortTrace
};

Prompt read_prompt(const Model& model, const Tensors& dump, const std::string& origin);

// The model with `offset` added to each token's position.
Model shift_positions(Model model, Index offset);

// A tensor of rows that are `width` wide, from a function that reads some.
Tensor make_row_tensor(std::string name, Shape shape, Index width, Format format,
                       std::function<Matrix(Range)> read);

// The tokens that an attention_mask excludes are cut off.
// Fails, naming `origin`, on a missing input_ids, a wrong shape or dtype, or a dump with no known stage.
PortTrace adapt_dump(const Model& model, const Tensors& dump, const NameMap& names,
                     const std::string& origin);

// Reads a port's stages. Values that their stage's format holds come in that format, however they were
// stored; others keep their own, but for fp64 if `fp32_at_most`.
class PortSource : public StageSource {
 public:
  PortSource(const PortTrace& trace, const Operators& kernels, bool fp32_at_most)
      : trace_(trace), kernels_(kernels), fp32_at_most_(fp32_at_most) {}
  Matrix read(const Node& leaf, Range rows) override;

 private:
  const PortTrace& trace_;
  const Operators& kernels_;
  bool fp32_at_most_;
};

}  // namespace ulpgate
