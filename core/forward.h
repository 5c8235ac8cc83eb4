#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/evaluator.h"
#include "core/model.h"
#include "core/progress.h"

namespace ulpgate {

struct ForwardOptions {
  StageFilter selected = select_all_stages;
  Index chunk = 0;  // tokens at a time; 0 chooses as many as keep memory small
  // Null chooses a budget: see choose_weight_budget. A cache serves one Operators object only.
  std::shared_ptr<WeightCache> weights = nullptr;
  Progress progress = ignore_progress;
  bool yields_device_values = false;  // otherwise a selected stage is copied to the host
};

// For a pass that keeps no weight, as when several are open at once.
inline std::shared_ptr<WeightCache> make_streaming_cache() { return std::make_shared<WeightCache>(); }

// Some rows of a stage. A key axis covers stage->formula->get_attention(rows).keys().
struct StageRows {
  const Stage* stage;
  Range rows;
  Matrix value;
  bool is_provisional = false;  // a state or the loss, which a later chunk replaces
};

// A forward pass that yields the selected stages chunk by chunk, and keeps only what later tokens need:
// the keys and values inside each window, the rows before a token shift, and the recurrent state.
//
//   for (Forward pass(model, tokens, operators); const auto rows = pass.next();) use(*rows);
//
// Until the next call, it is also the source of the inputs of the stage just yielded, so that another
// Evaluator can recompute that stage. For a input with a key axis, that input must be selected too.
class Forward : public StageSource {
 public:
  // The first three must outlive it.
  Forward(const Model& model, std::span<const Index> tokens, const Operators& operators,
          ForwardOptions options = {});

  // A stage that summarizes the sequence comes with every chunk: see Evaluator::evaluate.
  std::optional<StageRows> next();
  // Takes effect when the next chunk starts, as when decoding follows a prompt.
  void set_chunk(Index chunk) { options_.chunk = chunk; }
  Matrix read(const Node& leaf, Range rows) override;

 private:
  struct Slot {
    Expr formula;  // null if the stage need not be computed
    bool selected = false;
    Index lookback = 0;             // earlier rows that later chunks read
    std::vector<Index> last_reads;  // stages that no later one reads
    Matrix buffer;                  // its first rows are `held`
    Range buffered_rows;
  };

  void plan();
  void record_lookbacks(const Expr& formula);
  void append(Slot& slot, const Matrix& value) const;
  Matrix replay(const Node& leaf, Range rows);

  const Model& model_;
  std::span<const Index> tokens_;
  const Operators& operators_;
  ForwardOptions options_;
  std::vector<Slot> slots_;
  std::optional<Evaluator> evaluator_;
  Range chunk_;
  Index position_;  // the stage last computed
  std::unique_ptr<Forward> rerun_;
  std::optional<StageRows> rerun_rows_;
};

// As many tokens as keep the widest stage to some hundred megabytes, in equal chunks.
Index choose_chunk_length(const Model& model, Index tokens, const StageFilter& selected);

// Nothing for a single chunk, which reads each weight once. For decoding, the whole model if it fits
// in half of the memory. Otherwise 2 GiB, and the rest streams from the files. On a device, most of its
// free memory.
Index choose_weight_budget(const Model& model, Index tokens, Index chunk, const Device* device);

// Runs the model and returns the selected stages whole, shaped as a trace holds them. For small jobs.
Tensors run_to_tensors(const Model& model, std::span<const Index> tokens, const Operators& operators,
                       ForwardOptions options = {});

// The same rows as a trace of `tokens` tokens holds them: a key axis has a column for every key.
Matrix to_traced_layout(const StageRows& rows, Index tokens);

// Reads stages from tensors that are named and shaped as in a trace.
class TraceSource : public StageSource {
 public:
  TraceSource(const Tensors& trace, Index tokens) : trace_(trace), tokens_(tokens) {}
  Matrix read(const Node& leaf, Range rows) override;

 private:
  const Tensors& trace_;
  Index tokens_;
};

}  // namespace ulpgate
