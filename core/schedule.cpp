#include "core/schedule.h"

#include <map>
#include <ranges>

#include "core/graph.h"

namespace ulpgate {
namespace {

bool is_fusible(const Node& node) {
  const auto is_float = [](const Expr& arg) { return is_floating_point(arg->format); };
  return node.is<op::Elementwise>() && std::ranges::all_of(node.args, is_float);
}

// True if a row of the node depends on every row of its argument.
bool mixes_rows(const Node& node) {
  if (node.is<op::Permute>()) return node.get<op::Permute>().axes[0] != 0;
  return node.is<op::Reshape, op::Reduce>() && node.row_count != node.args[0]->row_count;
}

void extend(Range& demand, Range rows) {
  if (rows.size() == 0) return;
  demand =
      demand.size() == 0 ? rows : Range{std::min(demand.begin, rows.begin), std::max(demand.end, rows.end)};
}

// The arguments that are instructions. Attention reads the band of its mask, not its values.
std::span<const Expr> list_scheduled_args(const Node& node) {
  const std::span args = node.args;
  if (node.is<op::Loss>()) return {};
  if (node.is<op::QueryKey>() || (node.is<op::Softmax>() && node.has_key_axis()))
    return args.first(args.size() - 1);
  return streams_weight(node) ? args.subspan(node.is<op::Gather>() ? 1 : 0, 1) : args;
}

}  // namespace

bool streams_weight(const Node& node) {
  if (node.is<op::MatMul>()) {
    return node.args[1]->rank() == 2 &&
           std::ranges::all_of(node.args | std::views::drop(1), &Node::is_weight, &Expr::operator*);
  }
  // Nested gathers, each evaluated row by row, could take exponential time.
  return node.is<op::Gather>() && node.args[0]->is_weight && node.args[0]->rank() >= 2 &&
         !find_node(node.args[0], [](const Node& part) { return part.is<op::Gather>(); });
}

Range get_broadcast_rows(const Node& node, const Node& operand, Range rows) {
  const bool is_aligned = operand.rank() == node.rank() && operand.row_count == node.row_count;
  return is_aligned || is_symbolic(operand.row_count) ? rows : Range{0, operand.row_count};
}

Range get_argument_rows(const Node& node, std::size_t index, Range rows, Index first_row) {
  const Node& arg = *node.args[index];
  const Range all_rows{0, arg.row_count};
  const bool has_row_axis = node.get_first_column_axis() == 1;
  if (mixes_rows(node)) return all_rows;
  if (node.is<op::Reshape, op::Reduce>()) return rows;
  if (node.is<op::Previous>()) return {std::max<Index>(0, rows.begin - 1), rows.end};
  if (node.is<op::QueryKey, op::Context>() && index == 1) return node.get_attention(rows).keys();
  if (node.is<op::MatMul>()) return index == 0 || arg.rank() > 2 ? rows : all_rows;
  if (node.is<op::Gather>()) return index == 1 && arg.get_first_column_axis() == 1 ? rows : all_rows;
  if (node.is<op::Slice>()) {
    const auto& [axis, range] = node.get<op::Slice>();
    return has_row_axis && axis == 0 ? rows.shifted(range.begin) : rows;
  }
  if (node.is<op::Concat>() && has_row_axis && node.get<op::Concat>().axis == 0)
    return rows.shifted(-first_row).within(all_rows);
  return get_broadcast_rows(node, arg, rows);
}

Schedule::Schedule(const Expr& root, bool is_attention_block) {
  const auto get_source = [&](const Node& node) {
    if (node.is<op::Literal>() && node.is_weight) return Source::computed;
    if (node.is_weight && !root->is_weight) return Source::weight_cache;
    return is_attention_block && !node.has_key_axis() ? Source::parameter : Source::computed;
  };

  struct Visit {
    Source source = Source::computed;
    std::span<const Expr> args;
    std::unique_ptr<Schedule> probabilities;
    std::vector<Expr> context_args;  // v, and the parameters of `probabilities`
    const Node* consumer = nullptr;  // the fused call that makes all reads so far, or else the node itself
    int index = 0;                   // of its instruction, or of its operand in a fused call
  };
  GraphArena arena;
  std::pmr::map<const Node*, Visit> visits(&arena.resource);
  const std::vector<Expr> order = sort_topologically(root, [&](const Expr& node) {
    Visit& visit = visits[&*node];
    visit.source = get_source(*node);
    if (visit.source != Source::computed) return visit.args;
    if (!node->is<op::Context>()) return visit.args = list_scheduled_args(*node);
    visit.probabilities = std::make_unique<Schedule>(node->args[0], true);
    visit.context_args = {node->args[1]};
    for (const int parameter : visit.probabilities->parameters_)
      visit.context_args.push_back(visit.probabilities->instructions_[parameter].node);
    return visit.args = visit.context_args;
  });

  // A node joins a fused call if nothing else reads it. One that broadcasts does not, so that it is
  // computed once for each of its own elements.
  visits.at(&*root).consumer = &*root;
  for (const Expr& node : order | std::views::reverse) {
    const Visit& visit = visits.at(&*node);
    for (const Expr& arg : visit.args) {
      Visit& input = visits.at(&*arg);
      const bool joins = is_fusible(*node) && is_fusible(*arg) && arg->shape == node->shape &&
                         arg->band == node->band && input.source == Source::computed &&
                         (input.consumer == nullptr || input.consumer == visit.consumer);
      input.consumer = joins ? visit.consumer : &*arg;
    }
  }

  std::pmr::map<const Node*, std::pmr::vector<const Node*>> fused_nodes(&arena.resource);
  instructions_.reserve(order.size());
  for (const Expr& node : order) {
    Visit& visit = visits.at(&*node);
    Instruction instruction{node, visit.source, std::move(visit.probabilities)};
    if (is_fusible(*node) && instruction.source == Source::computed) {
      auto& members = fused_nodes[visit.consumer];
      visit.index = static_cast<int>(members.size());
      members.push_back(&*node);
      if (visit.consumer != &*node) continue;

      const auto is_member = [&](const Expr& arg) { return visits.at(&*arg).consumer == &*node; };
      for (const Node* member : members) {
        for (const Expr& arg : member->args) {
          const int index = visits.at(&*arg).index;
          if (!is_member(arg) && !std::ranges::contains(instruction.inputs, index))
            instruction.inputs.push_back(index);
        }
      }
      const auto get_operand = [&](const Expr& arg) {
        const int index = visits.at(&*arg).index;
        return static_cast<int>(is_member(arg) ? std::ssize(instruction.inputs) + index
                                               : std::ranges::find(instruction.inputs, index) -
                                                     instruction.inputs.begin());
      };
      for (const Node* member : members) {
        instruction.steps.push_back({member->get<op::Elementwise>().scalar, member->format,
                                     get_operand(member->args.front()), get_operand(member->args.back())});
      }
    } else {
      for (const Expr& arg : visit.args) instruction.inputs.push_back(visits.at(&*arg).index);
    }
    visit.index = static_cast<int>(instructions_.size());
    if (instruction.source == Source::parameter) parameters_.push_back(visit.index);
    instructions_.push_back(std::move(instruction));
  }

  std::pmr::vector<bool> is_read_later(instructions_.size(), false, &arena.resource);
  for (Instruction& instruction : instructions_ | std::views::reverse) {
    for (const int input : instruction.inputs) {
      if (!is_read_later[input]) instruction.last_uses.push_back(input);
      is_read_later[input] = true;
    }
  }
}

std::vector<Range> Schedule::compute_demands(Range rows) const {
  std::vector<Range> demands(instructions_.size());
  demands.back() = rows;
  for (Index i = std::ssize(instructions_) - 1; i >= 0; --i) {
    const Instruction& instruction = instructions_[i];
    const Node& node = *instruction.node;
    if (demands[i].size() == 0 || instruction.inputs.empty()) continue;
    // A matrix is transposed one range of columns at a time.
    if (mixes_rows(node) && !(node.is<op::Permute>() && node.rank() == 2)) demands[i] = {0, node.row_count};

    if (const Schedule* block = instruction.probabilities.get()) {
      extend(demands[instruction.inputs[0]], get_argument_rows(node, 1, demands[i]));
      const std::vector<Range> block_demands = block->compute_demands(demands[i]);
      for (const auto [input, parameter] :
           std::views::zip(instruction.inputs | std::views::drop(1), block->parameters_))
        extend(demands[input], block_demands[parameter]);
      continue;
    }
    // A gather that streams its table has only its second argument as an input.
    std::size_t index = node.is<op::Gather>() ? 2 - instruction.inputs.size() : 0;
    for (Index first_row = 0; const int input : instruction.inputs) {
      const Node& arg = *instructions_[input].node;
      extend(demands[input], instruction.steps.empty()
                                 ? get_argument_rows(node, index++, demands[i], first_row)
                                 : get_broadcast_rows(node, arg, demands[i]));
      first_row += arg.row_count;
    }
  }
  return demands;
}

}  // namespace ulpgate
