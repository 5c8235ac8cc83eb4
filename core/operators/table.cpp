#include "core/operators/table.h"

#include <cmath>
#include <ranges>

#include "core/error.h"
#include "core/evaluator.h"
#include "core/float_environment.h"
#include "core/formulas.h"
#include "core/operators/hard_calls.h"

namespace ulpgate {

// Checked access to the inputs of a call, as expressions.
class CallArguments {
 public:
  static constexpr Index kAny = -1;

  CallArguments(const OperatorSpec& spec, const OperatorCall& call)
      : options(call.options), spec_(spec), call_(call) {
    if (call.inputs.size() > spec.inputs.size())
      fail("{}: takes at most {} inputs, not {}", spec.name, spec.inputs.size(), call.inputs.size());
    if (options.format && !is_operand_format(*options.format))
      fail("{}: the result must be bf16, fp16 or fp32", spec.name);
    for (std::size_t i = 0; i < spec.inputs.size(); ++i) {
      const std::string_view name = spec.inputs[i].name;
      if (!has_input(i) && spec.inputs[i].is_optional) continue;
      if (!has_input(i) || call.inputs[i].empty()) fail("{}: {} is missing or empty", spec.name, name);
      const bool is_boolean_mask =
          spec.inputs[i].layout == Layout::scores && call.inputs[i].format() == Format::boolean;
      if (!is_operand_format(call.inputs[i].format()) && !is_boolean_mask)
        fail("{}: {} is {}, but must be bf16, fp16 or fp32", spec.name, name,
             get_name(call.inputs[i].format()));
    }
  }

  [[nodiscard]] const Matrix& get_matrix(std::size_t index) const { return call_.inputs[index]; }

  // Null for an optional input that is absent. With a `group_size` that divides it, a row is split into
  // groups.
  [[nodiscard]] Expr get_input(std::size_t index, Index row_count = kAny, Index column_count = kAny,
                               Index group_size = 0) const {
    if (!has_input(index)) return {};
    const Matrix& values = get_matrix(index);
    const InputSpec& input = spec_.inputs[index];
    if (row_count == kAny) row_count = values.rows();
    if (column_count == kAny) column_count = values.cols();
    if (values.rows() != row_count || values.cols() != column_count) {
      fail("{}: {} is {} x {}, but must be {} x {}", spec_.name, input.name, values.rows(), values.cols(),
           row_count, column_count);
    }
    Shape shape;
    shape.reserve(3);
    if (input.has_token_axis() || input.layout == Layout::matrices || input.layout == Layout::state)
      shape.push_back(input.has_token_axis() ? kTokenAxis : row_count);
    if (group_size > 0) shape.push_back(column_count / group_size);
    shape.push_back(group_size > 0 ? group_size : column_count);
    return literal(std::string(input.name), values, std::move(shape));
  }

  [[nodiscard]] Rounding get_result_rounding() const {
    return {options.format.value_or(get_matrix(0).format())};
  }
  [[nodiscard]] Rounding get_fp32_result_rounding() const { return {options.format.value_or(Format::fp32)}; }

  [[nodiscard]] double get_epsilon(double fallback) const {
    const double epsilon = options.epsilon.value_or(fallback);
    if (!(epsilon >= 0 && epsilon <= get_max_finite(Format::fp32)))
      fail("{}: epsilon must be finite and not negative", spec_.name);
    return epsilon;
  }

  [[nodiscard]] Index get_head_size() const {
    const Index size = options.head_size == 0 ? get_matrix(0).cols() : options.head_size;
    require_divisor(get_matrix(0).cols(), size, "head_size");
    return size;
  }

  void require_divisor(Index dividend, Index divisor, std::string_view name) const {
    if (divisor <= 0 || dividend % divisor != 0)
      fail("{}: {} is {}, which does not divide {}", spec_.name, name, divisor, dividend);
  }

  [[nodiscard]] bool has_input(std::size_t index) const {
    return index < call_.inputs.size() && get_matrix(index).cols() > 0;
  }

  const OperatorOptions& options;

 private:
  const OperatorSpec& spec_;
  const OperatorCall& call_;
};

namespace {

constexpr Index kAny = CallArguments::kAny;

Expr build_linear(const CallArguments& call) {
  const Expr x = call.get_input(0);
  const Expr weight = call.get_input(1, kAny, x->width);
  return call.get_result_rounding()(linear(x, weight, call.get_input(2, 1, weight->row_count)));
}

Expr build_rms_norm(const CallArguments& call) {
  const Expr x = call.get_input(0);
  return call.get_result_rounding()(rms_norm(x, call.get_epsilon(0x1p-23), call.get_input(1, 1, x->width)));
}

Expr build_centered_norm(const CallArguments& call, Index group_count) {
  const Index width = call.get_matrix(0).cols();
  call.require_divisor(width, group_count, "groups");
  const Index size = width / group_count;
  const Expr x = call.get_input(0, kAny, kAny, size);
  const auto get_parameter = [&](std::size_t index, double fallback) {
    const Expr given = call.get_input(index, 1, width, size);
    return given ? given : literal(format_text("{}", fallback), Matrix::scalar(x->format, fallback), {});
  };
  return call.get_result_rounding()(
      layer_norm(x, call.get_epsilon(1e-5), get_parameter(1, 1), get_parameter(2, 0)));
}

// The caller's mask and the causal one, as terms that are added to the scores.
Expr build_score_mask(const CallArguments& call, Index head_count, KeyBand causal_band, KeyBand band) {
  const Matrix mask = call.get_matrix(3).to_host();
  const Index query_count = call.get_matrix(0).rows();
  if (mask.rows() != query_count) fail("attention: mask has {} rows; expected {}", mask.rows(), query_count);
  call.require_divisor(mask.cols(), band.key_count, "the key count");
  call.require_divisor(head_count, mask.cols() / band.key_count, "the number of masks");
  const bool is_boolean = mask.format() == Format::boolean;
  const auto get_term = [&](Index row, Index col) {
    const Index age = causal_band.first_position + row - col % band.key_count;
    if (call.options.causal && (age < 0 || age > causal_band.window)) return -kInfinity;
    return is_boolean ? (mask.get(row, col) != 0 ? 0 : -kInfinity) : mask.get(row, col);
  };
  const Expr terms = key_rows(
      "mask", Matrix::generate(is_boolean ? Format::bf16 : mask.format(), mask.rows(), mask.cols(), get_term),
      band);
  return terms->width == 1 ? terms : repeat(terms, 1, head_count / terms->width);
}

// With the roundings of an unfused implementation.
Expr build_attention(const CallArguments& call) {
  const Index size = call.get_head_size();
  const Matrix& queries = call.get_matrix(0);
  const Matrix& keys = call.get_matrix(1);
  call.require_divisor(keys.cols(), size, "head_size");
  call.require_divisor(queries.cols() / size, keys.cols() / size, "the number of key heads");
  call.require_divisor(call.get_matrix(2).cols(), keys.cols() / size, "the number of key heads");
  const OperatorOptions& options = call.options;
  if (options.causal && keys.rows() < queries.rows())
    fail("attention: there are {} queries, but only {} keys", queries.rows(), keys.rows());
  if (options.window < 0) fail("attention: the window must not be negative");
  if (!options.causal && options.window < kNoWindow) fail("attention: a window needs causal attention");
  if (options.softcap && !(*options.softcap > 0 && std::isfinite(*options.softcap)))
    fail("attention: softcap is {}; expected a positive number", *options.softcap);

  const Rounding b{queries.format()};
  const KeyBand causal_band{std::min(options.window, kNoWindow), keys.rows() - queries.rows()};
  const KeyBand band = options.causal && !call.has_input(3) ? causal_band : KeyBand{.key_count = keys.rows()};
  const Expr mask = causal_mask(band);
  const Expr products =
      b(query_key(call.get_input(0, kAny, kAny, size), call.get_input(1, kAny, kAny, size), mask));
  Expr scores = b(products * constant(options.scale.value_or(1 / std::sqrt(static_cast<double>(size)))));
  if (options.softcap) scores = tanh_softcap(scores, *options.softcap);
  if (call.has_input(3)) scores = b(scores + build_score_mask(call, products->width, causal_band, band));
  const Expr values = call.get_input(2, keys.rows(), kAny, call.get_matrix(2).cols() / (keys.cols() / size));
  return call.get_result_rounding()(context(b(softmax(scores, mask)), values));
}

Expr build_rope(const CallArguments& call) {
  const Matrix& x = call.get_matrix(0);
  const Index size = call.get_matrix(1).cols();
  call.require_divisor(x.cols(), size, "the width of cos");
  if (size % 2 != 0) fail("rope: cos has {} columns; expected an even count", size);
  const auto get_table = [&](std::size_t index) { return call.get_input(index, x.rows(), size, size); };
  return call.get_result_rounding()(rope(call.get_input(0, kAny, kAny, size), get_table(1), get_table(2),
                                         call.options.interleaved ? 1 : size / 2));
}

template <Scalar kFunction>
Expr build_function(const CallArguments& call) {
  return call.get_result_rounding()(apply(kFunction, {call.get_input(0)}));
}

Expr build_gelu(const CallArguments& call) {
  return call.options.uses_tanh ? build_function<Scalar::gelu_tanh>(call)
                                : build_function<Scalar::gelu>(call);
}

Expr build_softcap(const CallArguments& call) {
  if (call.options.uses_tanh)
    return call.get_fp32_result_rounding()(tanh_softcap(to_fp32(call.get_input(0)), call.options.a));
  return call.get_fp32_result_rounding()(
      softcap(call.get_input(0), {call.options.a, call.options.b, call.options.c}));
}

Expr build_wkv6(const CallArguments& call) {
  const Matrix& first = call.get_matrix(0);
  const auto get_heads = [&](std::size_t index, Index row_count) {
    return call.get_input(index, row_count, first.cols(), call.get_head_size());
  };
  const Index count = first.rows();
  const Expr state = call.get_input(5, 1, first.cols() * call.get_head_size());
  return call.get_fp32_result_rounding()(wkv(get_heads(0, count), get_heads(1, count), get_heads(2, count),
                                             get_heads(3, count), get_heads(4, 1), state));
}

constexpr InputSpec kRowInput{"x", Layout::rows, Dimension::tokens, Dimension::channels};

constexpr InputSpec make_parameter(std::string_view name, Layout layout = Layout::vector,
                                   Dimension columns = Dimension::channels) {
  return {name, layout, Dimension::none, columns, true};
}

OperatorSpec make_elementwise(std::string_view name, Expr (*build)(const CallArguments&),
                              std::vector<std::string_view> options = {}) {
  return {name, {kRowInput}, std::move(options), build, make_row_calls, true};
}

}  // namespace

std::span<const OperatorSpec> list_operators() {
  using enum Layout;
  static const std::vector<OperatorSpec> specs = {
      {"linear",
       {kRowInput,
        {"weight", matrices, Dimension::outputs, Dimension::channels},
        make_parameter("bias", vector, Dimension::outputs)},
       {},
       build_linear,
       make_linear_calls},
      {"rms_norm", {kRowInput, make_parameter("gain")}, {"eps"}, build_rms_norm, make_norm_calls},
      {"layer_norm",
       {kRowInput, make_parameter("gain"), make_parameter("bias")},
       {"eps"},
       [](const CallArguments& call) { return build_centered_norm(call, 1); },
       make_norm_calls},
      {"group_norm",
       {{"x", channels},
        make_parameter("gain", channel_vector, Dimension::none),
        make_parameter("bias", channel_vector, Dimension::none)},
       {"eps", "groups"},
       [](const CallArguments& call) { return build_centered_norm(call, call.options.groups); },
       make_norm_calls},
      {"softmax",
       {kRowInput},
       {},
       [](const CallArguments& call) { return call.get_result_rounding()(softmax(call.get_input(0))); },
       make_softmax_calls},
      {"attention",
       {{.name = "q", .layout = heads_tokens, .defines_head_size = true},
        {"k", heads_tokens, Dimension::keys},
        {"v", heads_tokens, Dimension::keys},
        {"mask", scores, Dimension::tokens, Dimension::keys, true}},
       {"scale", "window", "causal", "softcap"},
       build_attention,
       make_attention_calls},
      {"rope",
       {{"x", tokens_heads}, {.name = "cos", .layout = table, .defines_head_size = true}, {"sin", table}},
       {"interleaved"},
       build_rope,
       make_rope_calls},
      make_elementwise("sigmoid", build_function<Scalar::sigmoid>),
      make_elementwise("silu", build_function<Scalar::silu>),
      make_elementwise("gelu", build_gelu, {"approximate"}),
      make_elementwise("tanh", build_function<Scalar::tanh>),
      make_elementwise("relu2",
                       [](const CallArguments& call) {
                         return relu2(call.get_input(0)).with_format(call.get_result_rounding().format);
                       }),
      make_elementwise("softcap", build_softcap, {"a", "b", "c", "kind"}),
      {"wkv6",
       {{"r", tokens_heads},
        {"k", tokens_heads},
        {"v", tokens_heads},
        {.name = "decay", .layout = tokens_heads, .is_fp32 = true},
        {.name = "bonus", .layout = heads, .rows = Dimension::none, .defines_head_size = true},
        {.name = "state", .layout = state, .rows = Dimension::none, .is_optional = true, .is_fp32 = true}},
       {},
       build_wkv6,
       make_recurrence_calls},
  };
  return specs;
}

const OperatorSpec& get_operator(std::string_view name) {
  static const auto names = list_operators() | std::views::transform(&OperatorSpec::name) |
                            std::ranges::to<std::vector<std::string>>();
  return list_operators()[find_name_index("operator", name, names)];
}

Expr build_formula(const OperatorCall& call) {
  const DefaultFloatEnvironment environment;
  const OperatorSpec& spec = get_operator(call.name);
  return spec.build_formula(CallArguments(spec, call));
}

Matrix run_operator(const Operators& operators, const OperatorCall& call) {
  const Expr formula = build_formula(call);
  const Matrix& first = call.inputs[0];
  return Evaluator(operators).evaluate_on_device(formula, {0, first.rows()}).to(first.device());
}

std::vector<OperatorCall> make_hard_calls(std::string_view name, Format format, Pattern pattern,
                                          std::uint64_t seed) {
  const OperatorSpec& spec = get_operator(name);
  Random random(seed, format_text("{}{}{}", name, get_name(format), get_name(pattern)));
  return spec.make_hard_calls(spec, format, pattern, random);
}

std::string describe_inputs(const OperatorCall& call) {
  const auto describe_input = [](const Matrix& input) { return describe(Shape{input.rows(), input.cols()}); };
  return "inputs of shape " + join(call.inputs | std::views::transform(describe_input), ", ");
}

}  // namespace ulpgate
