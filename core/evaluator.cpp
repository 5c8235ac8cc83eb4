#include "core/evaluator.h"

#include <numeric>
#include <ranges>

#include "core/float_environment.h"
#include "core/layout.h"
#include "core/operators.h"
#include "core/progress.h"

namespace ulpgate {
namespace {

constexpr Index kPanelElements = 1 << 24;  // of a weight matrix, prepared at one time
constexpr Index kAttentionRows = 64;       // queries whose scores exist at one time
constexpr Index kScanRows = 64;

// Elements between consecutive indices of an axis.
Index get_axis_stride(const Node& node, Index axis, Range rows) {
  Index stride = node.has_key_axis() ? node.get_attention(rows).keys().size() : 1;
  for (const Index extent : node.shape | std::views::drop(axis + 1))
    stride *= is_symbolic(extent) ? 1 : extent;
  return stride;
}

Matrix repeat_row(const Matrix& row, Index row_count) {
  return row.rows() == row_count ? row
                                 : repeat_blocks(row, row.cols(), row_count).reshaped(row_count, row.cols());
}

}  // namespace

// Runs one instruction on some rows: a visitor with a case for each kind of node.
class Evaluator::Execution {
 public:
  Execution(Evaluator& evaluator, const Schedule& schedule, std::span<const Value> values, std::size_t index)
      : evaluator_(evaluator),
        operators_(evaluator.operators_),
        instructions_(schedule.get_instructions()),
        instruction_(instructions_[index]),
        node_(*instruction_.node),
        values_(values),
        rows_(values[index].rows),
        row_count_(node_.is_summary() ? 1 : rows_.size()) {}

  Matrix operator()(const op::StageInput& input) const {
    if (evaluator_.source_ == nullptr)
      fail("{} is a stage, and this formula has no source of stages", input.name);
    return evaluator_.source_->read(node_, rows_);
  }

  Matrix operator()(const op::Stored& stored) const {
    return read_stored(*stored.tensor, node_, rows_, std::ssize(evaluator_.tokens_));
  }

  Matrix operator()(const op::Literal& literal) const {
    const Matrix& values = literal.values;
    if (!node_.has_token_axis()) return values.reshaped(node_.row_count, node_.width).slice_rows(rows_);
    if (rows_.end > values.rows())
      fail("{} has {} rows; expected at least {}", literal.name, values.rows(), rows_.end);
    return values.slice_rows(rows_);
  }

  Matrix operator()(const op::TokenIds&) const {
    const std::span<const Index> tokens = evaluator_.tokens_;
    if (rows_.end > std::ssize(tokens))
      fail("input_ids has {} tokens; expected at least {}", tokens.size(), rows_.end);
    return Matrix::view(Format::int64, row_count_, 1, &tokens[rows_.begin]).clone();
  }

  Matrix operator()(const op::Positions& kind) const {
    Matrix result(Format::int64, row_count_, 1);
    std::iota(result.at<Index>(0), result.at<Index>(row_count_), kind.first + rows_.begin);
    return result;
  }

  Matrix operator()(const op::BandMask&) const {
    const Attention attention = node_.get_attention(rows_);
    return Matrix::generate(Format::boolean, row_count_, attention.keys().size(), [&](Index row, Index key) {
      return attention.visible(row).contains(key) ? 1 : 0;
    });
  }

  Matrix operator()(const op::Reshape&) const { return to_node_rows(read_arg(0)); }

  Matrix operator()(const op::Expand&) const { return read_expanded(0); }

  Matrix operator()(const op::Permute& kind) const {
    const Matrix x = read_arg(0);
    if (kind.axes == Shape{1, 0}) return transpose_matrix(x.slice_cols(rows_));
    Shape shape = get_input(0).shape;
    if (node_.has_key_axis()) shape.back() = node_.get_attention(rows_).keys().size();
    if (node_.get_first_column_axis() == 1) shape[0] = x.rows();
    return TensorView::from_matrix(x, std::move(shape)).permute(kind.axes).to_matrix(row_count_);
  }

  Matrix operator()(const op::Slice& kind) const {
    Matrix x = read_arg(0);
    if (kind.axis < node_.get_first_column_axis()) return x;
    const Index stride = get_axis_stride(node_, kind.axis, rows_);
    return to_node_rows(with_column_count(x, stride * get_input(0).shape[kind.axis])
                            .slice_cols({kind.range.begin * stride, kind.range.end * stride}));
  }

  Matrix operator()(const op::Concat& kind) const {
    const bool is_row_axis = kind.axis < node_.get_first_column_axis();
    const Index stride = get_axis_stride(node_, kind.axis, rows_);
    std::vector<Matrix> parts;
    Index first_row = 0;
    for (std::size_t i = 0; i < node_.args.size(); first_row += node_.args[i++]->row_count) {
      const Range rows = get_argument_rows(node_, i, rows_, first_row);
      if (rows.size() == 0) continue;
      const Matrix part = read_input(i, rows);
      parts.push_back(is_row_axis ? part : with_column_count(part, stride * get_input(i).shape[kind.axis]));
    }
    cast_to_common_format(parts, node_.format);
    return is_row_axis ? stack_rows(parts) : to_node_rows(concat_cols(parts));
  }

  Matrix operator()(const op::SwapPairs& kind) const { return swap_column_pairs(read_arg(0), kind.distance); }

  Matrix operator()(const op::Previous&) const {
    const Matrix x = read_arg(0);
    if (rows_.begin > 0) return x.slice_rows({0, row_count_});
    const Matrix first = x.like(1, x.cols());
    first.fill_zero();
    return stack_rows(std::array{first, x.slice_rows({0, row_count_ - 1})});
  }

  Matrix operator()(const op::Gather&) const {
    const Expr& table = node_.args[0];
    const Index entry_count = table->shape[0];
    const std::size_t last_input = instruction_.inputs.size() - 1;
    Matrix indices = with_column_count(read_input(last_input, get_argument_rows(node_, 1, rows_)), 1);
    // The elements of a vector of indices become rows.
    if (node_.args[1]->get_first_column_axis() == 0 && node_.args[1]->rank() == 1 && node_.rank() > 1)
      indices = indices.slice_rows(rows_);
    const bool is_scalar_index = node_.args[1]->rank() == 0;
    const Matrix entries = last_input == 0
                               ? Matrix()
                               : with_column_count(read_arg(0), count_elements(table->shape) / entry_count);

    std::vector<Matrix> parts;
    for (Index i = 0; i < indices.rows();) {
      const Index first = *indices.at<Index>(i);
      if (first < 0 || first >= entry_count) fail("gather: index {} is outside [0, {})", first, entry_count);
      Range run{first, first};
      for (; i < indices.rows() && *indices.at<Index>(i) == run.end && run.end < entry_count; ++i) ++run.end;
      parts.push_back(last_input == 0 ? read_table_rows(run).clone() : entries.slice_rows(run));
    }
    const Matrix gathered = stack_rows(parts);
    return is_scalar_index ? gathered.reshaped(node_.row_count, node_.width).slice_rows(rows_)
                           : to_node_rows(gathered);
  }

  Matrix operator()(const op::Compare& kind) const {
    return operators_.compare(kind.comparison, read_expanded(0).to_host(), read_expanded(1).to_host());
  }

  Matrix operator()(const op::Select&) const {
    const Matrix condition = read_expanded(0);
    std::array choices = {read_expanded(1).to_host(), read_expanded(2).to_host()};
    cast_to_common_format(choices, node_.format);
    return operators_.select(condition, choices[0], choices[1]);
  }

  Matrix operator()(const op::Elementwise& kind) const {
    if (instruction_.steps.empty()) {
      const Matrix a = read_expanded(0);
      if (node_.format == Format::int64)
        return apply_to_integers(kind.scalar, a, read_expanded(node_.args.size() - 1));
      return operators_.cast(node_.format, a.format() == Format::opaque ? a : convert_integers_to_fp64(a));
    }
    // The operator repeats whole rows itself, provided that one input has the result's width.
    const bool has_full_width = std::ranges::any_of(instruction_.inputs, [&](int input) {
      const Node& operand = *instructions_[input].node;
      return operand.rank() == node_.rank() && operand.width == node_.width &&
             operand.has_key_axis() == node_.has_key_axis();
    });
    std::vector<Matrix> inputs(instruction_.inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = read_broadcast(i, has_full_width);
    return operators_.elementwise({instruction_.steps.data(), instruction_.steps.size()}, inputs);
  }

  Matrix operator()(const op::MatMul&) const {
    const Expr& weight = node_.args[1];
    const Index depth = weight->shape.back();
    const Index output_count = node_.shape.back();
    Matrix x = with_column_count(read_arg(0), depth);
    const bool has_bias = node_.args.size() == 3;
    if (has_bias) x = append_column(x, Matrix::of(node_.args[0]->format, std::vector(x.rows(), 1.0)));
    if (instruction_.inputs.size() == 1) return to_node_rows(multiply_by_panels(x));

    const Matrix weights = with_column_count(read_arg(1), depth);
    const Index batch_count = weights.rows() / output_count;
    std::vector<Matrix> parts(batch_count);
    for (Index batch = 0; batch < batch_count; ++batch) {
      const Matrix matrix = weights.slice_rows(get_block(batch, output_count));
      parts[batch] = operators_.linear(node_.format, x.slice_rows(get_block(batch, x.rows() / batch_count)),
                                       has_bias ? append_column(matrix, read_arg(2)) : matrix);
    }
    return to_node_rows(stack_rows(parts));
  }

  Matrix operator()(const op::Norm& kind) const {
    Norm norm{node_.shape.back(), kind.epsilon, kind.is_centered};
    if (node_.args.size() > 1) norm.gain = read_broadcast(1, false);
    if (node_.args.size() > 2) norm.bias = read_broadcast(2, false);
    return operators_.norm(node_.format, read_arg(0), norm);
  }

  Matrix operator()(const op::Reduce& reduce) const {
    const Index group = get_input(0).shape.back();
    switch (reduce.kind) {
      case op::Reduce::Kind::sum: return to_node_rows(operators_.sum(node_.format, read_arg(0), group));
      case op::Reduce::Kind::length: return to_node_rows(operators_.length(node_.format, read_arg(0), group));
      case op::Reduce::Kind::max:
        return to_node_rows(reduce_max(operators_, node_.format, read_arg(0), group));
    }
    std::unreachable();
  }

  Matrix operator()(const op::QueryKey&) const {
    return operators_.query_key(node_.format, read_arg(0), read_arg(1), node_.get_attention(rows_));
  }

  Matrix operator()(const op::Softmax&) const {
    if (node_.has_key_axis())
      return operators_.softmax(node_.format, read_broadcast(0, false), node_.get_attention(rows_));
    const Matrix scores = with_column_count(read_arg(0), node_.shape.back());
    return to_node_rows(
        operators_.softmax(node_.format, scores, Attention::unordered(scores.rows(), scores.cols())));
  }

  // Block by block, so that scores that are part of this formula never fill a T x T matrix.
  Matrix operator()(const op::Context&) const {
    std::vector<Value> parameters;
    for (const int input : instruction_.inputs | std::views::drop(1)) parameters.push_back(values_[input]);
    std::vector<Matrix> parts;
    for_each_block(rows_, kAttentionRows, [&](Range block) {
      const Attention attention = node_.get_attention(block);
      parts.push_back(operators_.context(
          node_.format, evaluator_.run_schedule(*instruction_.probabilities, block, parameters),
          read_input(0, attention.keys()), attention));
    });
    return stack_rows(parts);
  }

  Matrix operator()(const op::Wkv&) const {
    return run_recurrence({node_.shape.back(), read_arg(op::Wkv::key), read_arg(op::Wkv::value),
                           read_arg(op::Wkv::decay), read_arg(op::Wkv::receptance),
                           read_broadcast(op::Wkv::bonus, false)});
  }

  Matrix operator()(const op::WkvState&) const {
    return run_recurrence({node_.shape.back(), read_arg(0), read_arg(1), read_arg(2)});
  }

  Matrix operator()(const op::Loss&) const {
    const std::span<const Index> tokens = evaluator_.tokens_;
    const Range predicting_rows{0, std::ssize(tokens) - 1};
    ScanState& scan = evaluator_.advance_scan(instruction_.node, rows_.begin);
    const auto add_rows = [&](Range rows) {
      for_each_block(rows.within(predicting_rows), kScanRows, [&](Range block) {
        scan.loss->add(evaluator_.compute(node_.args[0], block),
                       tokens.subspan(block.begin + 1, block.size()));
      });
    };
    if (!scan.loss) scan.loss = operators_.loss(0);
    add_rows(rows_);
    scan.next_row = rows_.end;
    if (rows_.end < std::ssize(tokens)) return {};

    for (int attempt = 1;; ++attempt) {
      if (const std::optional<Matrix> mean = scan.loss->mean()) return *mean;
      scan.loss = operators_.loss(attempt);
      add_rows(predicting_rows);
    }
  }

 private:
  static Matrix with_column_count(const Matrix& x, Index column_count) {
    return x.reshaped(x.size() / column_count, column_count);
  }

  [[nodiscard]] Matrix to_node_rows(const Matrix& x) const {
    return x.reshaped(row_count_, x.size() / row_count_);
  }

  [[nodiscard]] const Node& get_input(std::size_t index) const {
    return *instructions_[instruction_.inputs[index]].node;
  }

  [[nodiscard]] Matrix read_input(std::size_t index, Range rows) const {
    const Value& value = values_[instruction_.inputs[index]];
    return select_rows(get_input(index), value.matrix, value.rows, rows);
  }

  [[nodiscard]] Matrix read_arg(std::size_t index) const {
    return read_input(index, get_argument_rows(node_, index, rows_));
  }

  // An input broadcast along the node's columns; one that is the same for each row stays one row. With
  // `may_tile`, so does one whose copies stand side by side in a row.
  [[nodiscard]] Matrix read_broadcast(std::size_t index, bool may_tile) const {
    const Node& operand = get_input(index);
    Matrix x = read_input(index, get_broadcast_rows(node_, operand, rows_));
    if (operand.rank() < node_.rank()) x = x.reshaped(1, x.size());
    const Range keys = node_.has_key_axis() ? node_.get_attention(rows_).keys() : Range{};
    // A rewritten formula may give a node another window than its argument has.
    if (operand.has_key_axis()) x = remap_key_range(x, operand.get_attention(rows_).keys(), keys);

    Index block = 1;
    for (Index axis = node_.rank() - 1; axis >= node_.get_first_column_axis(); --axis) {
      const Index operand_axis = axis - node_.rank() + operand.rank();
      const Index extent = node_.shape[axis] == kKeyAxis ? keys.size() : node_.shape[axis];
      if (extent != 1 && (operand_axis < 0 || operand.shape[operand_axis] == 1)) {
        if (may_tile && block == x.cols()) break;
        x = repeat_blocks(x, block, extent);
      }
      block *= extent;
    }
    return x;
  }

  [[nodiscard]] Matrix read_expanded(std::size_t index) const {
    return repeat_row(read_broadcast(index, false), row_count_);
  }

  // Stored rows are joined on the host, and reach a device in one transfer.
  [[nodiscard]] Matrix read_table_rows(Range rows) const {
    const Expr& table = node_.args[0];
    return table->is<op::Stored>() ? read_stored(*table->get<op::Stored>().tensor, *table, rows, 0)
                                   : evaluator_.compute(table, rows);
  }

  // An interpreter with opaque elements may have computed some parts, and passed others through.
  void cast_to_common_format(std::span<Matrix> parts, Format format) const {
    if (std::ranges::all_of(parts, [&](const Matrix& part) { return part.format() == parts[0].format(); }))
      return;
    for (Matrix& part : parts) part = operators_.cast(format, part);
  }

  // A bias is one more term of the exact sum: a column of the weight, against a column of ones.
  [[nodiscard]] Matrix append_column(const Matrix& matrix, const Matrix& column) const {
    std::array parts = {matrix, with_column_count(column, 1)};
    cast_to_common_format(parts, Format::fp32);
    return concat_cols(parts);
  }

  [[nodiscard]] Matrix multiply_by_panel(const Matrix& x, Range panel) const {
    const Expr& weight = node_.args[1];
    const bool has_bias = node_.args.size() == 3;
    const Expr& key = has_bias ? instruction_.node : weight;
    WeightCache& cache = *evaluator_.weights_;
    if (x.rows() == 1 && x.format() == node_.format && weight->format == node_.format) {
      if (const PackedGemv* packed = cache.get_packed(operators_, key, panel)) return (*packed)(x);
    }
    return operators_.linear(node_.format, x, cache.get(key, panel, false, [&] {
      Matrix matrix = evaluator_.compute(weight, panel);
      return has_bias ? append_column(matrix, evaluator_.compute(node_.args[2], {0, 1}).slice_cols(panel))
                      : matrix;
    }));
  }

  [[nodiscard]] Matrix multiply_by_panels(const Matrix& x) const {
    const Index output_count = node_.shape.back();
    const Index panel_count = ceil_div(output_count * node_.args[1]->width, kPanelElements);
    if (panel_count == 1) return multiply_by_panel(x, {0, output_count});
    Matrix result;
    for_each_block({0, output_count}, ceil_div(output_count, panel_count), [&](Range panel) {
      stop_if_interrupted();
      const Matrix part = multiply_by_panel(x, panel);
      if (panel.begin == 0) result = part.like(part.rows(), output_count);
      result.slice_cols(panel).copy_from(part);
    });
    return result;
  }

  [[nodiscard]] Matrix run_recurrence(const Recurrence& inputs) const {
    ScanState& scan = evaluator_.advance_scan(instruction_.node, rows_.begin);
    if (rows_.begin == 0 && node_.args.size() > op::Wkv::state) {
      const Matrix state = read_input(op::Wkv::state, {0, 1});
      scan.state = with_column_count(operators_.cast(Format::fp32, state), inputs.head_size).clone();
    }
    const Matrix y = operators_.wkv(inputs, scan.state);
    scan.next_row = rows_.end;
    return node_.is_summary() ? to_node_rows(scan.state) : y;
  }

  Evaluator& evaluator_;
  const Operators& operators_;
  std::span<const Schedule::Instruction> instructions_;
  const Schedule::Instruction& instruction_;
  const Node& node_;
  std::span<const Value> values_;
  Range rows_;
  Index row_count_;
};

Evaluator::Evaluator(const Operators& operators, StageSource& source, std::span<const Index> tokens,
                     std::shared_ptr<WeightCache> weights)
    : operators_(operators),
      source_(&source),
      tokens_(tokens),
      weights_(weights ? std::move(weights) : std::make_shared<WeightCache>()) {}

Evaluator::Evaluator(const Operators& operators, std::span<const Index> tokens)
    : operators_(operators), tokens_(tokens), weights_(std::make_shared<WeightCache>()) {}

Matrix Evaluator::evaluate_on_device(const Expr& expr, Range rows) {
  const DefaultFloatEnvironment environment;
  stop_if_interrupted();
  if (rows.size() <= 0 || rows.begin < 0 || (!is_symbolic(expr->row_count) && rows.end > expr->row_count))
    fail("rows [{}, {}) are empty or outside shape {}", rows.begin, rows.end, describe(expr->shape));
  return compute(expr, rows);
}

Matrix Evaluator::compute(const Expr& expr, Range rows) {
  return run_schedule(schedules_.try_emplace(&*expr, expr).first->second, rows);
}

Matrix Evaluator::run_schedule(const Schedule& schedule, Range rows, std::span<const Value> parameters) {
  const std::span<const Schedule::Instruction> instructions = schedule.get_instructions();
  const std::vector<Range> demands = schedule.compute_demands(rows);
  std::vector<Value> values(instructions.size());
  auto next_parameter = parameters.begin();
  for (std::size_t i = 0; i < instructions.size(); ++i) {
    const Expr& node = instructions[i].node;
    const Range demand = values[i].rows = demands[i];
    if (instructions[i].source == Schedule::Source::parameter) {
      values[i] = *next_parameter++;
    } else if (demand.size() > 0) {
      values[i].matrix = instructions[i].source == Schedule::Source::weight_cache
                             ? weights_->get(node, demand, true, [&] { return compute(node, demand); })
                             : std::visit(Execution(*this, schedule, values, i), node->kind);
      Matrix& value = values[i].matrix;
      if (value.empty()) return {};  // a loss that is not complete yet
      // Indices and conditions steer the host, and a single number is an argument of a launch.
      const Device* home = is_floating_point(value.format()) && value.size() > 1 ? device_ : nullptr;
      if (value.device() != home) value = value.to(home);
    }
    for (const int input : instructions[i].last_uses) values[input].matrix = {};
  }
  return select_rows(*instructions.back().node, values.back().matrix, values.back().rows, rows);
}

Evaluator::ScanState& Evaluator::advance_scan(const Expr& node, Index row) {
  ScanState& scan = scans_[&*node];
  if (!scan.node || scan.next_row > row) scan = {node, 0, {}, nullptr};
  for_each_block({scan.next_row, row}, kScanRows, [&](Range skipped) { compute(node, skipped); });
  return scan;
}

Matrix select_rows(const Node& node, const Matrix& values, Range available_rows, Range rows) {
  if (rows == available_rows || node.is_summary()) return values;
  Matrix selected = values.slice_rows(rows.shifted(-available_rows.begin));
  if (!node.has_key_axis()) return selected;
  return remap_key_range(selected, node.get_attention(available_rows).keys(),
                         node.get_attention(rows).keys());
}

Matrix read_stored(const Tensor& tensor, const Node& node, Range rows, Index token_count) {
  if (!node.has_key_axis()) return tensor.read_rows(node.is_summary() ? Range{0, 1} : rows, node.width);
  return remap_key_range(tensor.read_rows(rows, node.width * token_count), {0, token_count},
                         node.get_attention(rows).keys());
}

Matrix evaluate_formula(const Operators& operators, const Expr& formula) {
  const DefaultFloatEnvironment environment;
  return evaluate_fixed(operators, formula).clone();
}

Matrix evaluate_fixed(const Operators& operators, const Expr& expr, Range tokens) {
  return Evaluator(operators).evaluate(expr,
                                       is_symbolic(expr->row_count) ? tokens : Range{0, expr->row_count});
}

}  // namespace ulpgate
