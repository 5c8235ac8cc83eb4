#include "conformance/match/reading.h"

#include <cstring>
#include <ranges>
#include <set>

#include "conformance/judge/port_trace.h"
#include "core/text.h"

namespace ulpgate::match {
namespace {

// The width and the stage's first column, for each way to fuse it with the stages that read the same inputs.
std::set<std::pair<Index, Index>> list_fusions(const Model& model, const Stage& stage) {
  std::set<std::pair<Index, Index>> fusions;
  if (!stage.formula->is_linear_map()) return fusions;
  const std::vector<Index> inputs = list_stage_inputs(stage.formula);
  std::vector<Index> ends = {0};
  Index first = 0;
  for (const Stage& other : model.stages) {
    if (other.layer != stage.layer || !other.formula->is_linear_map() ||
        list_stage_inputs(other.formula) != inputs)
      continue;
    if (other.index == stage.index) first = ends.back();
    ends.push_back(ends.back() + other.formula->width);
  }
  const Index last = first + stage.formula->width;
  for (const auto& [begin, end] : std::views::cartesian_product(ends, ends)) {
    if (begin <= first && last <= end && end - begin > last - first)
      fusions.insert({{end - begin, first - begin}, {end - begin, end - last}});
  }
  return fusions;
}

class ReadingLister {
 public:
  ReadingLister(const Model& model, const Target& target, Index token_count)
      : model_(model),
        target_(target),
        stage_(*target.stage),
        row_count_(stage_.formula->is_summary() ? 1 : token_count),
        fusions_(list_fusions(model, stage_)) {}

  void add_tensor(Tensor tensor) {
    if (tensor.dtype == "U16" || tensor.dtype == "I16")
      tensor.dtype = get_storage(model_.dtype).safetensors_name;
    if (!tensor.format() || tensor.size() == 0) return;
    const Index head_count = target_.head_count;
    const Index width = target_.get_width();
    const Index size = tensor.size();
    const Index last_extent = tensor.shape.empty() ? 1 : tensor.shape.back();
    const auto first_extent = std::ranges::find_if(tensor.shape, [](Index extent) { return extent > 1; });
    const bool starts_with_tokens =
        row_count_ == 1 || (first_extent != tensor.shape.end() && *first_extent == row_count_);
    const Reading plain{
        tensor, "tokens first", starts_with_tokens,   {0, row_count_}, head_count, target_.channel_count,
        0,      width,          target_.channel_count};
    if (size == row_count_ * width) add(plain);
    // An engine's cache may have more keys than there are tokens.
    const bool has_all_channels =
        stage_.formula->has_key_axis() ? last_extent >= row_count_ : last_extent == target_.channel_count;
    if (head_count > 1 && has_all_channels && size == head_count * row_count_ * last_extent &&
        (row_count_ > 1 || size != width)) {
      Reading& reading = add_changed(plain, "heads first", [&](Reading& r) {
        r.token_stride = last_extent;
        r.head_stride = row_count_ * last_extent;
      });
      reading.is_usual = size == row_count_ * width && head_count != row_count_ &&
                         std::ranges::ends_with(tensor.shape, Shape{head_count, row_count_, last_extent});
    }
    if (size == row_count_ * width && last_extent == row_count_ && row_count_ > 1 &&
        !stage_.formula->has_key_axis()) {
      add_changed(plain, "tokens last", [&](Reading& r) {
        r.token_stride = 1;
        r.channel_stride = row_count_;
        r.head_stride = row_count_ * r.channel_count;
      });
    }
    for (const auto& [fused_width, first] : fusions_) {
      if (size != row_count_ * fused_width || width != stage_.formula->width) continue;
      add_changed(plain, format_text("columns {} to {}", first, first + width - 1), [&](Reading& r) {
        r.offset = first;
        r.token_stride = fused_width;
      });
    }
    if (stage_.tags.is_head) add_head_readings(plain);
  }

  std::vector<Reading> readings;

 private:
  void add_head_readings(Reading reading) {
    const Index full_width = reading.get_width();
    const Index cut_width = full_width - (stage_.tags.has_vocabulary_axis ? model_.padding_row_count : 0);
    for (const Index width : std::set{cut_width, full_width}) {
      reading.channel_count = reading.token_stride = width;
      const bool is_last_row = row_count_ > 1 && reading.tensor.size() == width;
      reading.rows.begin = is_last_row ? row_count_ - 1 : 0;
      reading.layout = is_last_row ? "the last token" : "no padding";
      reading.is_usual = is_last_row || reading.is_usual;
      if (is_last_row || (width < full_width && reading.tensor.size() == row_count_ * width))
        readings.push_back(reading);
    }
  }

  // Returns the reading whose channels are in order.
  Reading& add(const Reading& reading) {
    if (reading.channel_count % 2 == 0 && reading.channel_count > 2 && stage_.shape.size() == 3 &&
        !stage_.formula->has_key_axis() && !stage_.formula->is_summary()) {
      Reading& interleaved = readings.emplace_back(reading);
      interleaved.layout += ", interleaved";
      interleaved.is_interleaved = true;
      interleaved.is_usual = false;
    }
    return readings.emplace_back(reading);
  }

  Reading& add_changed(Reading reading, std::string layout, const std::function<void(Reading&)>& change) {
    reading.layout = std::move(layout);
    reading.is_usual = false;
    change(reading);
    return add(reading);
  }

  const Model& model_;
  const Target& target_;
  const Stage& stage_;
  Index row_count_;
  std::set<std::pair<Index, Index>> fusions_;
};

}  // namespace

std::vector<Target> list_targets(const Stage& stage, Index token_count) {
  std::vector<Target> targets;
  const auto add = [&](const std::string& name, std::span<const Index> row_shape) {
    const Index width = count_elements({row_shape.begin(), row_shape.end()});
    const Index head_count = row_shape.size() > 1 && !stage.formula->is_summary() ? row_shape[0] : 1;
    targets.push_back({name, &stage, head_count, width / head_count});
  };
  const Shape shape = stage.get_traced_shape(token_count);
  add(stage.name, std::span(shape).subspan(stage.formula->is_summary() ? 0 : 1));
  for (const StagePart& part : stage.tags.parts) add(part.names.front(), part.shape);
  return targets;
}

Index Reading::locate(Index row, Index col) const {
  const Index channel = col % channel_count;
  const Index half = channel_count / 2;
  return offset + (row - rows.begin) * token_stride + col / channel_count * head_stride +
         (is_interleaved ? channel % half * 2 + channel / half : channel) * channel_stride;
}

Matrix Reading::read(Range selected_rows) const {
  if (token_stride == get_width() && head_stride >= channel_count && channel_stride == 1 && !is_interleaved &&
      (head_count == 1 || head_stride == channel_count))
    return tensor.read_rows(selected_rows.shifted(-rows.begin), token_stride);
  Matrix values(tensor.require_format(), selected_rows.size(), get_width());
  const Index element_bytes = values.element_bytes();
  const Index run_length = channel_stride == 1 && !is_interleaved ? channel_count : 1;
  const auto get_span = [&](Range cols) {
    return Range{locate(selected_rows.begin, cols.begin), locate(selected_rows.end - 1, cols.end - 1) + 1};
  };
  // Each fetch costs a system call, so heads are fetched one by one only if they are far apart.
  constexpr Index kMaxJointSpan = 1 << 16;
  for_each_block({0, get_width()},
                 get_span({0, get_width()}).size() <= kMaxJointSpan ? get_width() : channel_count,
                 [&](Range cols) {
                   const Range span = get_span(cols);
                   const Bytes stored = tensor.fetch({span.begin * element_bytes, span.end * element_bytes});
                   for (Index row = selected_rows.begin; row < selected_rows.end; ++row) {
                     for (Index col = cols.begin; col < cols.end; col += run_length)
                       std::memcpy(values.at(row - selected_rows.begin, col),
                                   &stored.span[(locate(row, col) - span.begin) * element_bytes],
                                   run_length * element_bytes);
                   }
                 });
  return values;
}

Tensor Reading::to_tensor() const {
  return make_row_tensor(
      tensor.name, {rows.size(), get_width()}, get_width(), tensor.require_format(),
      [reading = *this](Range selected) { return reading.read(selected.shifted(reading.rows.begin)); });
}

std::vector<Reading> list_readings(const Model& model, const Target& target, Index token_count,
                                   const Tensors& tensors) {
  ReadingLister lister(model, target, token_count);
  for (const Tensor& tensor : tensors | std::views::values) lister.add_tensor(tensor);
  return std::move(lister.readings);
}

}  // namespace ulpgate::match
