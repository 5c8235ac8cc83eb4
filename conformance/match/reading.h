#pragma once

#include "core/model.h"

namespace ulpgate::match {

// What a dumped tensor may stand for: a stage, or a part of one.
struct Target {
  std::string name;
  const Stage* stage;
  Index head_count;  // 1 if a row has one axis
  Index channel_count;

  [[nodiscard]] Index get_width() const { return head_count * channel_count; }
};

// The stage itself, and then its parts. A key axis has `token_count` channels.
std::vector<Target> list_targets(const Stage& stage, Index token_count);

// A tensor's elements, read as [token, head, channel] in one of the layouts that engines use.
struct Reading {
  Tensor tensor;
  std::string layout;     // in words
  bool is_usual = false;  // adapt_dump would read it so
  Range rows;             // the tokens that it holds
  Index head_count = 1;
  Index channel_count = 1;
  Index offset = 0;
  Index token_stride = 0;
  Index head_stride = 0;
  Index channel_stride = 1;
  bool is_interleaved = false;  // channels i and i + D/2 are stored as 2i and 2i + 1

  [[nodiscard]] Index get_width() const { return head_count * channel_count; }
  [[nodiscard]] Index locate(Index row, Index col) const;
  [[nodiscard]] Matrix read(Range selected_rows) const;
  // In the usual layout.
  [[nodiscard]] Tensor to_tensor() const;
};

// Every reading of the tensors that has the target's size.
std::vector<Reading> list_readings(const Model& model, const Target& target, Index token_count,
                                   const Tensors& tensors);

}  // namespace ulpgate::match
