#include "conformance/judge/port_trace.h"

#include <cmath>
#include <ranges>
#include <set>

#include "conformance/judge/context.h"
#include "core/error.h"
#include "core/graph.h"
#include "core/layout.h"
#include "core/text.h"
#include "files/tokens.h"

namespace ulpgate {
namespace {

// True if `shape` is `target` with axes merged or split, and axes of 1 added or dropped.
bool is_regrouping(const Shape& shape, const Shape& target) {
  const auto boundaries = [](const Shape& axes) {
    std::set<Index> sizes = {1};
    for (Index size = 1; const Index extent : axes) sizes.insert(size *= extent);
    return sizes;
  };
  const std::set<Index> a = boundaries(shape);
  const std::set<Index> b = boundaries(target);
  return count_elements(shape) == count_elements(target) &&
         (std::includes(a.begin(), a.end(), b.begin(), b.end()) ||
          std::includes(b.begin(), b.end(), a.begin(), a.end()));
}

// Rows of one dumped tensor, token by token.
struct Part {
  std::function<Matrix(Range rows)> read;
  Format format;
  Index first_row;
  Index width;
};

// A stage's tensor in a trace of `token_count` tokens, from a function that reads its rows.
Tensor make_stage_tensor(const Stage& stage, Index token_count, Format format,
                         std::function<Matrix(Range)> read) {
  const Shape shape = stage.get_traced_shape(token_count);
  const Index width = count_elements(shape) / (stage.formula->is_summary() ? 1 : token_count);
  return make_row_tensor(stage.name, shape, width, format, std::move(read));
}

class Adapter {
 public:
  Adapter(const Model& model, const Tensors& dump, const NameMap& names, const std::string& origin)
      : model_(model), origin_(origin) {
    for (const auto& [name, tensor] : dump) {
      const std::string stage_name = apply_name_map(name, names);
      if (!stage_name.empty() && !unused_.emplace(stage_name, tensor).second)
        fail("{}: {} and {} both stand for {}", origin, unused_[stage_name].name, name, stage_name);
    }
  }

  PortTrace adapt() {
    const Prompt prompt = read_prompt(model_, unused_, origin_);
    for (const char* name : {"input_ids", "attention_mask", "position_ids"}) take(name);
    trace_.tokens = prompt.tokens;
    trace_.first_positions = prompt.first_positions;
    token_count_ = std::ssize(prompt.tokens);
    for (const Stage& stage : model_.stages) {
      const std::optional<Tensor> tensor = take(stage.name);
      if (!tensor) continue;
      add(stage, {make_part(stage, *tensor, {stage.shape.begin() + 1, stage.shape.end()})});
      add_heads_first_reading(stage, tensor->shape);
    }
    for (const Stage& stage : model_.stages) {
      if (!trace_.stages.contains(stage.index)) add_parts(stage);
    }
    constexpr std::size_t kMaxSuggestionCount = 200;
    const std::vector<std::string> names = model_.list_stage_names();
    remove_padding(prompt.kept);
    for (const auto& [name, tensor] : unused_) {
      const std::string nearest =
          trace_.unknown.size() < kMaxSuggestionCount ? find_nearest_name(name, names) : "";
      trace_.unknown.push_back({tensor.name, nearest, is_meant_as_stage(name, nearest)});
    }
    if (trace_.stages.empty()) {
      fail("{}: has nothing to judge: no tensor is named as a stage{}", origin_,
           trace_.unknown.empty() ? ""
                                  : format_text(". Is {} meant as {}? --match finds the stages by their "
                                                "values, and --names maps your names to theirs",
                                                trace_.unknown[0].name, trace_.unknown[0].nearest));
    }
    return std::move(trace_);
  }

 private:
  std::optional<Tensor> take(const std::string& name) {
    auto entry = unused_.extract(name);
    return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
  }

  void remove_padding(Range kept) {
    if (kept.size() == token_count_) return;

    trace_.tokens = {trace_.tokens.begin() + kept.begin, trace_.tokens.begin() + kept.end};
    std::erase_if(trace_.stages, [&](const auto& entry) { return entry.second.first_row >= kept.end; });
    for (auto& [index, dumped] : trace_.stages) {
      const Stage& stage = model_.stages[index];
      if (stage.formula->is_summary()) continue;
      const auto crop = [&](const Tensor& padded) {
        return make_stage_tensor(
            stage, kept.size(), padded.require_format(),
            [=, count = token_count_, has_keys = stage.formula->has_key_axis()](Range rows) {
              const Matrix values = padded.read_rows(rows.shifted(kept.begin), padded.size() / count);
              return has_keys ? remap_key_range(values, {0, count}, kept) : values;
            });
      };
      dumped = {crop(dumped.tensor), std::max<Index>(0, dumped.first_row - kept.begin),
                stage.formula->has_key_axis() ? dumped.width / token_count_ * kept.size() : dumped.width,
                dumped.heads_first.transform(crop)};
    }
  }

  // True for a misspelled name of an absent stage, and for a part of a stage whose earlier parts are absent.
  [[nodiscard]] bool is_meant_as_stage(const std::string& name, const std::string& nearest) const {
    const Stage* whole = model_.find_stage([&](const Stage& stage) {
      return std::ranges::any_of(
          stage.tags.parts, [&](const StagePart& part) { return std::ranges::contains(part.names, name); });
    });
    if (whole != nullptr) {
      const auto dumped = trace_.stages.find(whole->index);
      return dumped == trace_.stages.end() || dumped->second.width < whole->formula->width;
    }
    return !nearest.empty() && is_near_name(name, nearest) &&
           !trace_.stages.contains(model_.get_stage(nearest).index);
  }

  // [heads, T, D] has the shape of [T, heads, D] if there are as many tokens as heads, and so have such
  // chunks when they are joined.
  void add_heads_first_reading(const Stage& stage, const Shape& dumped_shape) {
    const Shape shape = stage.get_traced_shape(token_count_);
    if (stage.formula->is_summary() || shape.size() != 3 || shape[1] == 1 || token_count_ % shape[1] != 0 ||
        !std::ranges::ends_with(dumped_shape, shape))
      return;
    DumpedStage& dumped = trace_.stages[stage.index];
    dumped.heads_first = make_stage_tensor(
        stage, token_count_, dumped.tensor.require_format(), [tensor = dumped.tensor, shape](Range rows) {
          const Index head_count = shape[1];
          const Range chunks{rows.begin / head_count * head_count,
                             ceil_div(rows.end, head_count) * head_count};
          const Matrix values = tensor.read_rows(chunks, head_count * shape[2]);
          return TensorView::from_matrix(values,
                                         {chunks.size() / head_count, head_count, head_count, shape[2]})
              .permute(Shape{0, 2, 1, 3})
              .to_matrix(chunks.size())
              .slice_rows(rows.shifted(-chunks.begin));
        });
  }

  [[nodiscard]] Part make_part(const Stage& stage, Tensor tensor, Shape row_shape) const {
    // NumPy has no bf16, so its bits are often saved as integers.
    if (tensor.dtype == "U16" || tensor.dtype == "I16")
      tensor.dtype = get_storage(model_.dtype).safetensors_name;
    const std::optional<Format> format = tensor.format();
    if (!format)
      fail("{}: {}: has dtype {}; expected floating-point numbers", origin_, tensor.name, tensor.dtype);
    if (is_16_bit(*format) && is_16_bit(stage.format()) && *format != stage.format()) {
      fail(
          "{}: {}: has dtype {}, but the model runs in {}. Pass --dtype {} if the port does too; otherwise "
          "dump "
          "it as fp32",
          origin_, tensor.name, get_name(*format), get_name(stage.format()), get_name(*format));
    }
    if (stage.formula->has_key_axis()) row_shape.back() = token_count_;
    const Index width = count_elements(row_shape);
    const auto in_order = [&](Index first_row, Index columns) {
      return Part{[=](Range rows) { return tensor.read_rows(rows.shifted(-first_row), columns); }, *format,
                  first_row, columns};
    };
    Shape full_shape = row_shape;
    if (!stage.formula->is_summary()) full_shape.insert(full_shape.begin(), token_count_);
    Shape squeezed = tensor.shape;
    while (squeezed.size() > 1 && squeezed[0] == 1) squeezed.erase(squeezed.begin());
    const bool starts_with_tokens = stage.formula->is_summary() || token_count_ == 1 ||
                                    (!squeezed.empty() && squeezed[0] == token_count_);
    if (starts_with_tokens && is_regrouping(tensor.shape, full_shape)) return in_order(0, width);

    if (row_shape.size() == 2 &&
        squeezed == Shape{row_shape[0], token_count_,
                          row_shape[1]}) {  // heads first, as PyTorch's attention has them
      const auto read = [tensor, row_shape, tokens = token_count_](Range rows) {
        std::vector<Matrix> heads(row_shape[0]);
        for (Index h = 0; h < row_shape[0]; ++h)
          heads[h] = tensor.read_rows(rows.shifted(h * tokens), row_shape[1]);
        return concat_cols(heads);
      };
      return {read, *format, 0, width};
    }
    const bool is_vocabulary = stage.tags.has_vocabulary_axis;
    for (const Index columns : {width, is_vocabulary ? width - model_.padding_row_count : width}) {
      if (squeezed == Shape{token_count_, columns}) return in_order(0, columns);
      if (squeezed == Shape{columns} && stage.tags.is_head) return in_order(token_count_ - 1, columns);
    }
    fail("{}: {}: has shape {}, but with {} tokens it must be {}", origin_, tensor.name,
         describe(tensor.shape), token_count_, describe(full_shape));
  }

  // The parts stand side by side.
  void add(const Stage& stage, const std::vector<Part>& parts) {
    const Shape shape = stage.get_traced_shape(token_count_);
    const Index rows = stage.formula->is_summary() ? 1 : token_count_;
    const Index width = count_elements(shape) / rows;
    DumpedStage& dumped = trace_.stages[stage.index];
    dumped.first_row = parts[0].first_row;
    for (const Part& part : parts) {
      if (part.format != parts[0].format) fail("{}: the parts of {} differ in dtype", origin_, stage.name);
      dumped.width += part.width;
    }
    dumped.tensor = make_stage_tensor(stage, token_count_, parts[0].format, [parts, width](Range selected) {
      const Range dumped_rows = selected.within({parts[0].first_row, selected.end});
      const bool is_complete = dumped_rows == selected && parts[0].width == width;
      Matrix all =
          is_complete ? parts[0].read(selected) : Matrix::zeros(parts[0].format, selected.size(), width);
      for (Index i = 0, first = 0; !is_complete && dumped_rows.size() > 0 && i < std::ssize(parts);
           first += parts[i++].width) {
        all.slice_rows(dumped_rows.shifted(-selected.begin))
            .slice_cols({first, first + parts[i].width})
            .copy_from(parts[i].read(dumped_rows));
      }
      return all;
    });
    if (dumped.width == model_.vocabulary_size && stage.tags.has_vocabulary_axis && masks_padding(dumped))
      dumped.width -= model_.padding_row_count;
  }

  [[nodiscard]] bool masks_padding(const DumpedStage& dumped) const {
    for (Index t = dumped.first_row; t < token_count_; ++t) {
      const Matrix row = dumped.tensor.read_rows({t, t + 1}, dumped.width);
      for (Index c = dumped.width - model_.padding_row_count; c < dumped.width; ++c) {
        if (row.get(0, c) > -get_max_finite(row.format() == Format::fp16 ? Format::fp16 : Format::bf16) ||
            std::isnan(row.get(0, c)))
          return false;
      }
    }
    return true;
  }

  // As many of a stage's leading parts as the dump has, under their own names or as other stages.
  void add_parts(const Stage& stage) {
    std::vector<Part> parts;
    for (const StagePart& part : stage.tags.parts) {
      std::optional<Tensor> tensor;
      for (const std::string& name : part.names) {
        if (!tensor) tensor = take(name);
        const Stage* other =
            tensor ? nullptr
                   : model_.find_stage([&](const Stage& candidate) { return candidate.name == name; });
        if (other != nullptr && trace_.stages.contains(other->index))
          tensor = trace_.stages[other->index].tensor;
      }
      if (!tensor) break;
      parts.push_back(make_part(stage, *tensor, part.shape));
    }
    if (!parts.empty()) add(stage, parts);
  }

  const Model& model_;
  const std::string& origin_;
  Tensors unused_;
  PortTrace trace_;
  Index token_count_ = 0;
};

}  // namespace

Prompt read_prompt(const Model& model, const Tensors& dump, const std::string& origin) {
  if (!dump.contains("input_ids"))
    fail("{}: input_ids: is missing; dump the prompt's token ids under that name", origin);
  Prompt prompt{read_token_tensor(dump.at("input_ids"), model.vocabulary_size, origin + ": input_ids"), {}};
  const Index token_count = std::ssize(prompt.tokens);
  // A row of a batch, as the model would be called with it.
  const auto read_row = [&](const std::string& name) {
    const Tensor& tensor = dump.at(name);
    if (tensor.size() != token_count)
      fail("{}: {}: has shape {}; expected {} values, as input_ids has", origin, name, describe(tensor.shape),
           token_count);
    return read_token_tensor(tensor, kNoWindow, origin + ": " + name);
  };
  const std::vector<Index> mask =
      dump.contains("attention_mask") ? read_row("attention_mask") : std::vector<Index>(token_count, 1);
  const Index first = std::ranges::find(mask, 1) - mask.begin();
  const Range kept = prompt.kept = {first, first + std::ranges::count(mask, 1)};
  if (kept.size() == 0 || std::count(mask.begin() + kept.begin, mask.begin() + kept.end, 1) != kept.size())
    fail("{}: attention_mask: expected one run of ones, with zeros only before and after it", origin);
  if (kept.begin > 0) prompt.first_positions.push_back(kept.begin);
  if (dump.contains("position_ids")) {
    const std::vector<Index> positions = read_row("position_ids");
    prompt.first_positions = {positions[kept.begin]};
    if (!std::ranges::equal(std::span(positions).subspan(kept.begin, kept.size()),
                            std::views::iota(positions[kept.begin]) | std::views::take(kept.size())))
      fail("{}: position_ids: expected consecutive positions", origin);
  }
  return prompt;
}

Model shift_positions(Model model, Index offset) {
  for (Stage& stage : model.stages) {
    stage.formula = rewrite(stage.formula, [&](const Expr& node) {
      return offset != 0 && node->is<op::Positions>() ? positions(node->get<op::Positions>().first + offset)
                                                      : Expr();
    });
  }
  return model;
}

Tensor make_row_tensor(std::string name, Shape shape, Index width, Format format,
                       std::function<Matrix(Range)> read) {
  return Tensor::from_generator(
      std::move(name), std::move(shape), format, [width, read = std::move(read)](Range elements) {
        const Range rows{elements.begin / width, ceil_div(elements.end, width)};
        return read(rows).reshaped(1, rows.size() * width).slice_cols(elements.shifted(-rows.begin * width));
      });
}

PortTrace adapt_dump(const Model& model, const Tensors& dump, const NameMap& names,
                     const std::string& origin) {
  return Adapter(model, dump, names, origin).adapt();
}

Matrix PortSource::read(const Node& leaf, Range rows) {
  const Tensor& tensor = trace_.stages.at(leaf.get<op::StageInput>().index).tensor;
  const Matrix values = judge::narrow_if_exact(
      kernels_, read_stored(tensor, leaf, rows, std::ssize(trace_.tokens)), leaf.format);
  return values.format() == Format::fp64 && fp32_at_most_ ? kernels_.cast(Format::fp32, values) : values;
}

}  // namespace ulpgate
