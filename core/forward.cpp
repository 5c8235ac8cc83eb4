#include "core/forward.h"

#include <unistd.h>

#include <ranges>

#include "core/device.h"
#include "core/layout.h"

namespace ulpgate {
namespace {

constexpr Index kMaxChunkLength = 512;
constexpr Index kMaxStageElements = 80'000'000;  // 512 rows of logits, for a vocabulary of 150,000

}  // namespace

Index choose_chunk_length(const Model& model, Index tokens, const StageFilter& selected) {
  Index max_width = 1;
  for (const Stage& stage : model.stages) {
    const Node& node = *stage.formula;
    // A consumer may hold the three stages with a key axis of a layer, each with a column for every token.
    if (node.has_key_axis() && selected(stage)) max_width = std::max(max_width, 3 * node.width * tokens);
    if (!node.is_summary()) max_width = std::max(max_width, node.width);
  }
  const Index max_length = std::clamp<Index>(kMaxStageElements / max_width, 1, kMaxChunkLength);
  return ceil_div(tokens, ceil_div(tokens, max_length));
}

Index choose_weight_budget(const Model& model, Index tokens, Index chunk, const Device* device) {
  constexpr Index kStreamingBudget = Index{2} << 30;
  constexpr Index kDecodingChunk = 32;
  if (chunk >= tokens) return 0;
  if (device != nullptr) return device->get_free_byte_count() / 4 * 3;
  const Index half_of_memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2;
  return chunk < kDecodingChunk && model.count_weight_bytes() < half_of_memory ? half_of_memory
                                                                               : kStreamingBudget;
}

Forward::Forward(const Model& model, std::span<const Index> tokens, const Operators& operators,
                 ForwardOptions options)
    : model_(model),
      tokens_(tokens),
      operators_(operators),
      options_(std::move(options)),
      slots_(model.stages.size()),
      position_(std::ssize(slots_) - 1) {
  const Index count = std::ssize(tokens);
  if (count == 0) fail("the token list is empty");
  for (const Index token : tokens) {
    if (token < 0 || token >= model.vocabulary_size)
      fail("token {} is outside the vocabulary of {}", token, model.vocabulary_size);
  }
  if (options_.chunk <= 0) options_.chunk = choose_chunk_length(model, count, options_.selected);
  if (!options_.weights) {
    options_.weights = std::make_shared<WeightCache>(
        choose_weight_budget(model, count, options_.chunk, operators.get_device()));
  }
  evaluator_.emplace(operators, *this, tokens, options_.weights);
  plan();
}

void Forward::plan() {
  // Scores that nobody asked for become part of the formula that reads them.
  for (const Stage& stage : model_.stages) {
    slots_[stage.index].selected = options_.selected(stage);
    slots_[stage.index].formula = inline_stages(model_, stage.formula, [&](const Stage& input) {
      return input.formula->has_key_axis() && !slots_[input.index].selected;
    });
  }
  std::vector<bool> is_read(slots_.size());
  for (Index i = std::ssize(slots_) - 1; i >= 0; --i) {
    Slot& slot = slots_[i];
    if (!is_read[i] && !slot.selected) {
      slot.formula = {};
      continue;
    }
    if (!is_read[i]) slot.last_reads.push_back(i);
    record_lookbacks(slot.formula);
    for (const Index input : list_stage_inputs(slot.formula)) {
      if (!is_read[input]) slot.last_reads.push_back(input);
      is_read[input] = true;
    }
  }
}

// How far back a formula reads is what it demands for one row that no window can see the start from.
void Forward::record_lookbacks(const Expr& formula) {
  constexpr Index kDistantRow = kNoWindow << 16;
  const Schedule schedule(formula);
  for (const auto& [instruction, rows] : std::views::zip(
           schedule.get_instructions(), schedule.compute_demands({kDistantRow, kDistantRow + 1}))) {
    if (!instruction.node->is<op::StageInput>()) continue;
    Index& lookback = slots_[instruction.node->get<op::StageInput>().index].lookback;
    lookback = std::max(lookback, kDistantRow - rows.begin);
  }
}

std::optional<StageRows> Forward::next() {
  const Index stages = std::ssize(slots_);
  const Index tokens = std::ssize(tokens_);
  while (true) {
    for (const Index done : slots_[position_].last_reads) {
      Slot& slot = slots_[done];
      const Index kept_row_count =
          chunk_.end == tokens ? 0 : std::min(slot.lookback, slot.buffered_rows.size());
      if (slot.buffered_rows.size() <= 2 * kept_row_count) continue;  // trimming this rarely costs O(1) a row
      slot.buffer =
          kept_row_count == 0
              ? Matrix()
              : slot.buffer
                    .slice_rows({slot.buffered_rows.size() - kept_row_count, slot.buffered_rows.size()})
                    .clone();
      slot.buffered_rows.begin = slot.buffered_rows.end - kept_row_count;
    }
    if (position_ + 1 == stages) {
      if (chunk_.end == tokens) return std::nullopt;
      chunk_ = {chunk_.end, chunk_.end + std::min(options_.chunk, tokens - chunk_.end)};
    }
    position_ = (position_ + 1) % stages;
    Slot& slot = slots_[position_];
    if (!slot.formula) continue;

    const Stage& stage = model_.stages[position_];
    options_.progress(stage.name, static_cast<double>(chunk_.begin * stages + chunk_.size() * position_) /
                                      static_cast<double>(tokens * stages));
    Matrix value = evaluator_->evaluate_on_device(slot.formula, chunk_);
    if (!slot.formula->is_summary()) append(slot, value);
    if (!slot.selected) continue;
    return StageRows{&stage, chunk_, options_.yields_device_values ? std::move(value) : value.to_host(),
                     slot.formula->is_summary() && chunk_.end < tokens};
  }
}

void Forward::append(Slot& slot, const Matrix& value) const {
  const Index row_count = slot.buffered_rows.size();
  if (row_count == 0) {
    slot.buffer = value;
    slot.buffered_rows = chunk_;
    return;
  }
  const Index required_row_count = row_count + value.rows();
  if (required_row_count > slot.buffer.rows()) {
    const Matrix grown = value.like(required_row_count + row_count / 2, value.cols());
    grown.slice_rows({0, row_count}).copy_from(slot.buffer);
    slot.buffer = grown;
  }
  slot.buffer.slice_rows({row_count, required_row_count}).copy_from(value);
  slot.buffered_rows.end = chunk_.end;
}

Matrix Forward::read(const Node& leaf, Range rows) {
  const Slot& slot = slots_[leaf.get<op::StageInput>().index];
  if (rows.within(slot.buffered_rows) != rows) return replay(leaf, rows);
  Matrix value = slot.buffer.slice_rows(rows.shifted(-slot.buffered_rows.begin));
  if (!leaf.has_key_axis()) return value;
  return remap_key_range(value, slot.formula->get_attention(slot.buffered_rows).keys(),
                         leaf.get_attention(rows).keys());
}

// Rows that are gone come from a second pass. The loss asks for them when its rounding is undecided.
Matrix Forward::replay(const Node& leaf, Range rows) {
  const Index index = leaf.get<op::StageInput>().index;
  if (!rerun_rows_ || rerun_rows_->stage->index != index || rerun_rows_->rows.begin > rows.begin) {
    const auto only = [index](const Stage& stage) { return stage.index == index; };
    rerun_ = std::make_unique<Forward>(model_, tokens_, operators_,
                                       ForwardOptions{.selected = only, .weights = options_.weights});
    rerun_rows_ = rerun_->next();
  }
  std::vector<Matrix> parts;
  for (; rerun_rows_; rerun_rows_ = rerun_->next()) {
    const Range computed_rows = rerun_rows_->rows;
    const Range common = rows.within(computed_rows);
    if (common.size() == 0) continue;
    const Matrix part = rerun_rows_->value.slice_rows(common.shifted(-computed_rows.begin));
    parts.push_back(leaf.has_key_axis()
                        ? remap_key_range(part,
                                          rerun_rows_->stage->formula->get_attention(computed_rows).keys(),
                                          leaf.get_attention(rows).keys())
                        : part);
    if (common.end == rows.end) break;
  }
  return stack_rows(parts);
}

Matrix to_traced_layout(const StageRows& rows, Index tokens) {
  const Node& node = *rows.stage->formula;
  return node.has_key_axis() ? remap_key_range(rows.value, node.get_attention(rows.rows).keys(), {0, tokens})
                             : rows.value;
}

Tensors run_to_tensors(const Model& model, std::span<const Index> tokens, const Operators& operators,
                       ForwardOptions options) {
  const Index count = std::ssize(tokens);
  std::vector<std::vector<Matrix>> parts(model.stages.size());
  for (Forward pass(model, tokens, operators, std::move(options)); const auto rows = pass.next();) {
    if (rows->is_provisional) continue;
    parts[rows->stage->index].push_back(to_traced_layout(*rows, count));
  }
  Tensors trace;
  for (const Stage& stage : model.stages) {
    const std::vector<Matrix> chunks = std::move(parts[stage.index]);
    if (!chunks.empty())
      trace[stage.name] = Tensor::from_matrix(stage.name, stage.get_traced_shape(count), stack_rows(chunks));
  }
  return trace;
}

Matrix TraceSource::read(const Node& leaf, Range rows) {
  const std::string& name = leaf.get<op::StageInput>().name;
  const auto found = trace_.find(name);
  if (found == trace_.end()) fail("the trace has no stage {}", name);
  return read_stored(found->second, leaf, rows, tokens_);
}

}  // namespace ulpgate
