#include "conformance/formula/mutants.h"

#include <cmath>
#include <ranges>
#include <set>

#include "core/graph.h"
#include "core/text.h"

namespace ulpgate::formula {
namespace {

constexpr Index kMaxMutatedCount = 40;  // nodes at each end

std::vector<Scalar> list_confusable(Scalar scalar) {
  using enum Scalar;
  static const std::vector<std::vector<Scalar>> groups = {{gelu, gelu_tanh, silu, sigmoid},
                                                          {sigmoid, tanh, erf},
                                                          {sin, cos},
                                                          {add, subtract},
                                                          {multiply, divide},
                                                          {sqrt, rsqrt},
                                                          {log, log1p},
                                                          {exp, expm1},
                                                          {floor, rint}};
  std::vector<Scalar> others;
  for (const std::vector<Scalar>& group : groups) {
    if (std::ranges::contains(group, scalar)) others.append_range(group);
  }
  std::erase(others, scalar);
  return others;
}

std::string get_operation_name(const Node& node) {
  if (node.is<op::Elementwise>()) return std::string(get_name(node.get<op::Elementwise>().scalar));
  if (node.is<op::Literal>()) return node.get<op::Literal>().name;
  return node.is<op::MatMul>()    ? "matrix product"
         : node.is<op::Norm>()    ? "norm"
         : node.is<op::Softmax>() ? "softmax"
         : node.is<op::Reduce>()  ? "sum"
         : node.is<op::Select>()  ? "selection"
                                  : "comparison";
}

// Each element takes its neighbour's value on the last axis; the one at the edge keeps its own.
Expr shift_last_axis(const Expr& x, bool is_rightward) {
  const Index width = x->shape.back();
  return is_rightward ? concat({slice(x, -1, {0, 1}), slice(x, -1, {0, width - 1})}, -1)
                      : concat({slice(x, -1, {1, width}), slice(x, -1, {width - 1, width})}, -1);
}

class MutantLister {
 public:
  MutantLister(const Expr& formula, const Labels& labels) : formula_(formula), labels_(labels) {}

  std::vector<Mutant> list() && {
    mutants_.push_back(
        {"factor",
         [formula = formula_](double factor) {
           return Rounding{formula->format}(formula * constant(factor));
         },
         [](double factor) { return format_text("the result is {:.5g} times the formula's", factor); }, 1});
    for (const Expr& node : list_steps()) {
      select_node(node);
      if (node->is<op::Literal>()) mutate_literal();
      if (node->is<op::Elementwise, op::Select>()) mutate_step();
      if (node->is<op::Compare>()) mutate_comparison();
      if (node->is<op::Norm>()) mutate_norm();
      // Ties that a quantizer may round either way are noise enough to hide this one.
      if (node->is<op::MatMul>() && narrow_ &&
          find_node(node, [](const Node& source) { return source.is(Scalar::rint); }))
        add_narrow_accumulators(narrow_->format);
      if (node->is<op::MatMul>() ||
          (node->is<op::Reduce>() && node->get<op::Reduce>().kind == op::Reduce::Kind::sum))
        mutate_sum();
    }
    std::ranges::stable_partition(mutants_, [](const Mutant& mutant) { return !mutant.parameter; });
    return std::move(mutants_);
  }

  std::vector<Mutant> list_roundings() && {
    if (!narrow_) return {};
    const Format format = narrow_->format;
    const auto round = [values = get_value_set(format)](const Expr& x) { return quantize(x, values); };
    for (const Expr& node : list_steps()) {
      select_node(node);
      if (node->format == Format::fp32 && node->is_rounded())
        add("extra-rounding", format_text("{} is rounded to {}", step_, get_name(format)), round(node));
      if (node->is<op::MatMul>()) add_narrow_accumulators(format);
    }
    const auto build = [formula = formula_, round](double) {
      return rewrite(formula, [&](const Expr& node) {
        const bool is_running_sum =
            node->is(Scalar::add) && !match_constant(node->args[0]) && !match_constant(node->args[1]);
        return is_running_sum && node->format == Format::fp32 ? round(node) : Expr();
      });
    };
    mutants_.push_back({"extra-rounding", build, [format](double) {
                          return format_text("each fp32 running sum is rounded to {}", get_name(format));
                        }});
    return std::move(mutants_);
  }

 private:
  [[nodiscard]] std::vector<Expr> list_steps() const {
    std::vector<Expr> nodes = sort_topologically(formula_);
    std::erase_if(nodes, [](const Expr& node) {
      return node->is(Scalar::cast) ||
             (!node->is_rounded() && !node->is<op::Literal, op::Select, op::Compare>());
    });
    if (std::ssize(nodes) > 2 * kMaxMutatedCount)
      nodes.erase(nodes.begin() + kMaxMutatedCount, nodes.end() - kMaxMutatedCount);
    return nodes;
  }

  void select_node(const Expr& node) {
    const auto label = labels_.find(&*node);
    node_ = node;
    location_ = label == labels_.end() ? "" : " at " + label->second;
    step_ = "the " + get_operation_name(*node) + location_;
  }

  void add_narrow_accumulators(Format format) {
    constexpr Index kMaxBlockCount = 256;
    const Index term_count = node_->args[0]->shape.back();
    for (Index block = 1; block <= 128 && block < term_count; block *= 2) {
      if (term_count > kMaxBlockCount * block) continue;
      Expr sum = constant(0);
      for_each_block({0, term_count}, block, [&](Range terms) {
        const Expr part = to_fp32(linear(slice(node_->args[0], -1, terms), slice(node_->args[1], -1, terms)));
        sum = quantize(to_fp32(sum + part), get_value_set(format));
      });
      const Rounding round{node_->format};
      add("16-bit-accumulator",
          format_text("{} has a {} accumulator, rounded every {}", step_, get_name(format),
                      format_count(block, "term")),
          node_->args.size() == 3 ? round(sum + node_->args[2]) : round(sum));
    }
  }

  void add(std::string cause, const std::string& description, const Expr& replacement,
           const Expr& other = {}) {
    const auto build = [formula = formula_, node = node_, replacement, other](double) {
      return substitute(formula, other ? Substitutions{{&*node, replacement}, {&*other, node}}
                                       : Substitutions{{&*node, replacement}});
    };
    mutants_.push_back({std::move(cause), build, [description](double) { return description; }});
  }

  void add_constant(const std::string& name, double value, const std::function<Expr(double)>& replace) {
    if (value == 0 || !std::isfinite(value)) return;
    mutants_.push_back(
        {"another-constant",
         [formula = formula_, node = node_, replace](double fitted) {
           return substitute(formula, {{&*node, replace(fitted)}});
         },
         [=](double fitted) { return format_text("{} is about {:.4g}, not {:.6g}", name, fitted, value); },
         value});
  }

  using Substitutions = std::map<const Node*, Expr>;

  // Unlike `rewrite`, this matches the nodes as they were before any argument was replaced.
  static Expr substitute(const Expr& root, Substitutions replaced) {
    for (const Expr& node : sort_topologically(root)) {
      if (replaced.contains(&*node)) continue;
      std::vector<Expr> args = node->args;
      for (Expr& arg : args) arg = replaced.at(&*arg);
      replaced[&*node] = args == node->args ? node : node.with_args(args);
    }
    return replaced.at(&*root);
  }

  void mutate_literal() {
    const std::string name = get_operation_name(*node_);
    if (const std::optional<double> value =
            is_floating_point(node_->format) ? match_constant(node_) : std::nullopt)
      return add_constant("the constant" + location_, *value, constant);
    if (node_->format == Format::boolean && node_->rank() > 0 && node_->shape.back() > 1) {
      for (const bool is_rightward : {true, false}) {
        const Expr shifted = shift_last_axis(node_, is_rightward);
        const std::string description = format_text("an edge of the mask{} is one index too {}", location_,
                                                    is_rightward ? "high" : "low");
        for (const Expr& mask : {select(node_, node_, shifted), select(node_, shifted, node_)})
          add("mask-off-by-one", description, mask);
      }
    }
    if (!is_floating_point(node_->format)) return;
    if (node_->rank() == 1)
      add("offset-input", format_text("1 + {0} is used for {0}", name), to_fp32(node_ + constant(1)));
    if (node_->rank() >= 2 && node_->shape.back() > 1 && node_->shape.back() == node_->shape.end()[-2])
      add("transposed-input", name + " is transposed", transpose(node_));
    for (const Expr& other : inputs_) {
      if (other->shape == node_->shape && other->format == node_->format && inputs_.size() < 8)
        add("inputs-swapped", format_text("{} and {} are swapped", get_operation_name(*other), name), other,
            other);
    }
    inputs_.push_back(node_);
  }

  void mutate_step() {
    for (const Expr& arg : node_->args) {
      if (arg->shape == node_->shape && is_floating_point(arg->format))
        add("step-left-out", step_ + " is left out", Rounding{node_->format}(arg));
    }
    if (node_->is<op::Select>() || !is_floating_point(node_->format)) return;
    if (const Expr& arg = node_->args[0]; node_->args.size() == 1) {
      const Rounding round{node_->format};
      if (arg->is<op::MatMul, op::Norm>() && arg->args.size() == 3)
        add("steps-reordered", "the bias is added after " + step_,
            round(node_.with_arg(0, arg.with_args({arg->args[0], arg->args[1]})) + arg->args[2]));
      if (arg->is(Scalar::add) && arg->args[0]->shape == arg->shape)
        add("steps-reordered", "the last term of its input is added after " + step_,
            round(node_.with_arg(0, arg->args[0]) + arg->args[1]));
    }
    for (const Scalar other : list_confusable(node_->get<op::Elementwise>().scalar))
      add("another-function", format_text("{} is computed as {}", step_, get_name(other)),
          node_.with_kind(op::Elementwise{other}));
  }

  void mutate_comparison() {
    const Comparison comparison = node_->get<op::Compare>().comparison;
    if (comparison != Comparison::less && comparison != Comparison::less_equal) return;
    add("mask-off-by-one", step_ + " treats equal values the other way",
        node_.with_kind(
            op::Compare{comparison == Comparison::less ? Comparison::less_equal : Comparison::less}));
  }

  void mutate_norm() {
    const auto [epsilon, is_centered] = node_->get<op::Norm>();
    add_constant("the epsilon of " + step_, epsilon, [node = node_, is_centered](double fitted) {
      return node.with_kind(op::Norm{fitted, is_centered});
    });
    const bool has_bias = node_->args.size() == 3;
    const Expr unbiased = has_bias ? node_.with_args({node_->args[0], node_->args[1]}) : node_;
    const Expr toggled = unbiased.with_kind(op::Norm{epsilon, !is_centered});
    add("another-function", step_ + (is_centered ? " does not subtract the mean" : " subtracts the mean"),
        has_bias ? Rounding{node_->format}(toggled + node_->args[2]) : toggled);
    if (has_bias) add("step-left-out", "the bias of " + step_ + " is left out", unbiased);
    if (node_->args.size() > 1)
      add("step-left-out", "the gain of " + step_ + " is left out",
          node_.with_arg(1, expand(constant(1), node_->args[1]->shape)));
  }

  // A loop over tiles may drop the last, partial one.
  void mutate_sum() {
    if (node_->args.size() == 3)
      add("step-left-out", "the bias of " + step_ + " is left out",
          node_.with_args({node_->args[0], node_->args[1]}));
    const Index term_count = node_->args[0]->shape.back();
    std::set<Index> dropped_counts = {1};
    for (Index tile = 4; tile <= 1024; tile *= 2) dropped_counts.insert(term_count % tile);
    for (const Index dropped : dropped_counts) {
      if (dropped == 0 || dropped >= term_count) continue;
      std::vector<Expr> args = node_->args;
      for (Expr& arg : args | std::views::take(2)) arg = slice(arg, -1, {0, term_count - dropped});
      add("dropped-terms",
          format_text("{} lacks its last {} of {}", step_, dropped, format_count(term_count, "term")),
          node_.with_args(std::move(args)));
    }
  }

  const Expr& formula_;
  const Labels& labels_;
  const Expr narrow_ = find_node(formula_, [](const Node& node) { return is_16_bit(node.format); });
  std::vector<Mutant> mutants_;
  std::vector<Expr> inputs_;
  // The node that is being mutated.
  Expr node_;
  std::string location_;
  std::string step_;
};

}  // namespace

std::vector<Mutant> list_mutants(const Expr& formula, const Labels& labels) {
  return MutantLister(formula, labels).list();
}

std::vector<Mutant> list_rounding_mutants(const Expr& formula, const Labels& labels) {
  return MutantLister(formula, labels).list_roundings();
}

}  // namespace ulpgate::formula
