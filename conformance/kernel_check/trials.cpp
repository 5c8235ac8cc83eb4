#include "conformance/kernel_check/trials.h"

#include <cmath>
#include <numbers>
#include <ranges>
#include <set>

#include "core/operators/hard_calls.h"
#include "core/text.h"

namespace ulpgate {
namespace {

constexpr Index kShortLength = 19;
constexpr Index kWideLength = 6;  // enough rows for each kind in a pattern
constexpr Index kMaxJudgedElements = 1'000'000;
constexpr Index kMaxKeyCount = 1 << 17;

struct Lengths {
  Index token_count;
  Index key_count;
  friend auto operator<=>(Lengths, Lengths) = default;
};

bool has_layout(const OperatorCall& call, Layout layout) {
  return std::ranges::contains(get_operator(call.name).inputs, layout, &InputSpec::layout);
}

// Replaces each element by value(row, column, element).
template <typename Value>
void transform_elements(const Matrix& x, const Value& value) {
  for (Index r = 0; r < x.rows(); ++r) {
    for (Index c = 0; c < x.cols(); ++c) x.set(r, c, value(r, c, x.get(r, c)));
  }
}

void scale_elements(const Matrix& x, double factor, double offset = 0) {
  transform_elements(x, [=](Index, Index, double value) { return value * factor + offset; });
}

// Both channels of a pair have one angle, as a kernel that reads half of each table assumes.
Matrix make_rope_table(const OperatorCall& example, bool is_sine, Index token_count) {
  const Index size = example.inputs[1].cols();
  return Matrix::generate(example.inputs[is_sine ? 2 : 1].format(), token_count, size, [&](Index t, Index c) {
    const Index pair = example.options.interleaved ? c / 2 : c % (size / 2);
    const bool is_first = example.options.interleaved ? c % 2 == 0 : c < size / 2;
    const double angle = static_cast<double>(t + 3) *
                         std::pow(100.0, -2.0 * static_cast<double>(pair) / static_cast<double>(size));
    return is_sine ? (is_first ? -1 : 1) * std::sin(angle) : std::cos(angle);
  });
}

// Rows whose first keys are masked, in whole blocks, and rows with scattered holes. Each keeps its own key.
Matrix make_mask(Format format, Lengths lengths, Index mask_count, Random& random) {
  return Matrix::generate(format, lengths.token_count, mask_count * lengths.key_count, [&](Index t, Index c) {
    const Index key = c % lengths.key_count;
    const Index own_key = std::max<Index>(0, t + lengths.key_count - lengths.token_count);
    const bool attends = key == own_key ||
                         ((t + c / lengths.key_count) % 2 == 0 ? key > own_key * 7 / 8 : random.below(4) > 0);
    return format == Format::boolean ? (attends ? 1 : 0) : attends ? random.normal() : -kInfinity;
  });
}

// Trained decays are exp(-exp(x)). The other patterns mix them with ones next to 1 and next to 0.
double draw_decay(Pattern pattern, Index channel, Random& random) {
  if (pattern == Pattern::normal)
    return std::exp(-std::exp(random.normal() + 1 - static_cast<double>(channel % 8)));
  if (pattern == Pattern::ties) return 0.5;
  return choose_from({random.uniform(), 1 - 0x1p-10 * random.uniform(), 0x1p-100 * random.uniform()}, random);
}

OperatorCall generate_call(const OperatorCall& example, Pattern pattern, Lengths lengths, Random& random) {
  OperatorCall call = example;
  const bool is_linear = has_layout(example, Layout::matrices);
  for (auto&& [index, spec, input] :
       std::views::zip(std::views::iota(0), get_operator(example.name).inputs, call.inputs)) {
    const Index row_count = spec.rows == Dimension::tokens ? lengths.token_count
                            : spec.rows == Dimension::keys ? lengths.key_count
                                                           : input.rows();
    const bool is_query = spec.layout == Layout::heads_tokens && index == 0;
    if (input.empty() || (is_linear && index < 2)) continue;
    if (spec.layout == Layout::table) {
      input = make_rope_table(example, index == 2, row_count);
    } else if (spec.layout == Layout::scores) {
      input = make_mask(input.format(), lengths, input.cols() / example.inputs[1].rows(), random);
    } else if (spec.is_fp32 && spec.has_token_axis()) {
      input = Matrix::generate(input.format(), row_count, input.cols(),
                               [&](Index, Index c) { return draw_decay(pattern, c, random); });
    } else {
      input = generate_matrix(spec.has_token_axis() && !is_query ? pattern : Pattern::normal, input.format(),
                              row_count, input.cols(), random);
    }
  }
  if (is_linear) {
    const Matrix& weight = example.inputs[1];
    const Format format = example.inputs[0].format();
    const OperatorCall hard = make_hard_linear(pattern, format, example.options.format.value_or(format),
                                               lengths.token_count, weight.rows(), weight.cols(), random);
    call.inputs[0] = hard.inputs[0];
    call.inputs[1] = weight.format() == format
                         ? hard.inputs[1]
                         : Matrix::generate(weight.format(), weight.rows(), weight.cols(),
                                            [&](Index r, Index c) { return hard.inputs[1].get(r, c); });
  }
  return call;
}

// A change to normal inputs that breaks one kind of kernel.
struct Stress {
  std::string_view name;
  void (*apply)(const OperatorCall&);
};

void add_to_first_channel(const OperatorCall& call, double query_value, double key_value) {
  const Index size = call.options.head_size > 0 ? call.options.head_size : call.inputs[0].cols();
  for (const auto& [index, value] : {std::pair(0, query_value), {1, key_value}})
    transform_elements(call.inputs[index],
                       [&](Index, Index c, double x) { return c % size == 0 ? value : x; });
}

std::vector<Stress> list_attention_stresses() {
  using Call = const OperatorCall&;
  return {
      {"peaked",
       [](Call call) {
         scale_elements(call.inputs[0], 6), scale_elements(call.inputs[1], call.options.softcap ? 6 : 1);
       }},
      {"offset",
       [](Call call) { scale_elements(call.inputs[0], 1, 4), scale_elements(call.inputs[1], 0.25, 4); }},
      {"large scores", [](Call call) { add_to_first_channel(call, 48, 64); }},
      {"very negative scores",
       [](Call call) {
         add_to_first_channel(call, call.inputs[0].format() == Format::fp16 ? 112 : 2048, -512);
       }},
      {"rising scores",
       [](Call call) {
         add_to_first_channel(call, 16, 0);
         const Matrix& keys = call.inputs[1];
         transform_elements(keys, [&](Index t, Index, double x) {
           return x == 0 ? 12.0 * static_cast<double>(t) / static_cast<double>(keys.rows()) : x;
         });
       }},
      {"large values", [](Call call) { scale_elements(call.inputs[2], 256, 8192); }},
  };
}

std::vector<Stress> list_softmax_stresses() {
  using Call = const OperatorCall&;
  // Each row keeps a range of its own, so that whole blocks before it or after it are masked.
  const auto mask_blocks = [](Call call) {
    const Index width = call.inputs[0].cols();
    transform_elements(call.inputs[0], [&](Index r, Index c, double x) {
      const Index length = std::max<Index>(1, width >> (r / 2 % 8));
      return (r % 2 == 0 ? c >= width - length : c < length) ? x : -kInfinity;
    });
  };
  const auto add_offsets = [](Call call) {
    const double largest = call.inputs[0].format() == Format::fp16 ? 60000 : 0x1p20;
    transform_elements(call.inputs[0], [&](Index r, Index, double x) {
      return x + (r % 2 == 0 ? 1 : -1) * largest * power_of_two(-static_cast<int>(r % 13));
    });
  };
  const auto add_ramp = [](Call call) {
    const auto width = static_cast<double>(call.inputs[0].cols());
    transform_elements(call.inputs[0], [&](Index r, Index c, double x) {
      return x + static_cast<double>((r - 6) * c) * 4 / width;
    });
  };
  return {{"masked blocks", mask_blocks}, {"offset", add_offsets}, {"rising", add_ramp}};
}

std::vector<Stress> list_stresses(const OperatorCall& example) {
  using Call = const OperatorCall&;
  if (has_layout(example, Layout::scores)) return list_attention_stresses();
  if (get_operator(example.name).make_hard_calls == make_softmax_calls) return list_softmax_stresses();
  // Squares of the large ones overflow fp16, and those of the small ones are near a norm's epsilon.
  return {{"small",
           [](Call call) {
             transform_elements(call.inputs[0], [](Index r, Index, double x) {
               return x * power_of_two(-6 - static_cast<int>(r % 7));
             });
           }},
          {"large",
           [](Call call) { scale_elements(call.inputs[0], has_layout(call, Layout::matrices) ? 16 : 512); }},
          {"offset", [](Call call) {
             scale_elements(call.inputs[0], 1, has_layout(call, Layout::matrices) ? 4 : 100);
           }}};
}

class TrialLister {
 public:
  explicit TrialLister(const TrialPlan& plan)
      : plan_(plan),
        example_(plan.example),
        own_{get_extent(example_, Dimension::tokens), get_extent(example_, Dimension::keys)} {}

  std::vector<Trial> list() && {
    if (!plan_.is_builtin) trials_.push_back({"example", [example = example_] { return example; }});
    const Index short_length = is_wide() ? kWideLength : kShortLength;
    const Lengths brief = adapt({short_length, short_length});
    for (const Pattern pattern : kPatterns) {
      add(pattern, brief);
      trials_.back().probes_invariance = pattern == Pattern::cancellation;
      // A product with one row usually has a kernel of its own.
      if (has_layout(example_, Layout::matrices) && brief != adapt({1, 1})) add(pattern, adapt({1, 1}));
    }
    for (const Stress& stress : list_stresses(example_)) {
      for (const Lengths lengths : std::set{brief, is_attention() ? adapt({5, 300}) : brief})
        add(Pattern::normal, lengths, stress);
    }
    if (get_operator(example_.name).is_elementwise) add_every_value();
    std::set<Lengths> lengths = list_lengths();
    lengths.erase(brief);
    for (const Lengths entry : lengths) {
      add(Pattern::normal, entry);
      trials_.back().is_judged = !plan_.is_builtin || entry != *lengths.rbegin() ||
                                 entry.token_count * example_.inputs[0].cols() < kMaxJudgedElements;
    }
    (lengths.empty() ? trials_[plan_.is_builtin ? 0 : 1] : trials_.back()).probes_invariance = true;
    // Each head's row must then sum to nearly 1, which shows a normalization that is slightly off.
    if (is_attention()) add(Pattern::positive, adapt({33, 1031}));
    return std::move(trials_);
  }

 private:
  [[nodiscard]] bool is_attention() const { return own_.key_count > 0; }

  // The narrower built-in examples try the lengths.
  [[nodiscard]] bool is_wide() const { return plan_.is_builtin && example_.inputs[0].cols() > 2000; }

  // The nearest lengths that the kernel takes.
  [[nodiscard]] Lengths adapt(Lengths lengths) const {
    switch (plan_.length_rule) {
      case LengthRule::any: return {lengths.token_count, is_attention() ? lengths.key_count : 0};
      case LengthRule::as_many_keys: return {lengths.key_count, lengths.key_count};
      case LengthRule::one_query: return {1, lengths.key_count};
      case LengthRule::fixed: return own_;
    }
    std::unreachable();
  }

  // A multiple of every tile, and lengths just past each; as far as they cost about what the example does.
  [[nodiscard]] std::set<Lengths> list_lengths() const {
    const Index outputs = std::max<Index>(1, get_extent(example_, Dimension::outputs));
    const Index budget = is_attention() ? Index{1} << 29
                         : outputs > 1  ? (plan_.is_builtin ? 20'000'000 : Index{1} << 33)
                                        : 6'000'000;
    const auto get_cost = [&](Lengths lengths) {
      const Index per_token = is_attention()                        ? lengths.key_count
                              : has_layout(example_, Layout::state) ? 16
                                                                    : outputs;
      return lengths.token_count * example_.inputs[0].cols() * per_token;
    };
    std::vector<Lengths> candidates = {{1, 1}, {2, 2}, {64, 64}, {67, 67}, {259, 259}, {1031, 1031}};
    if (is_attention())
      candidates.append_range(std::vector<Lengths>{{1, 67}, {1, 256}, {1, 1031}, {3, 4099}, {70, 200}});
    std::set<Lengths> lengths;
    for (const Lengths candidate : candidates) {
      const Lengths adapted = adapt(candidate);
      const bool is_long_prompt =
          is_attention() && plan_.is_builtin && example_.options.head_size != 32 && adapted.token_count > 300;
      if (!is_long_prompt && get_cost(adapted) <= std::max(budget, get_cost(own_))) lengths.insert(adapted);
    }
    if (!plan_.is_builtin) lengths.insert(own_);
    if (is_wide()) lengths = {*lengths.begin(), *lengths.rbegin()};
    if (is_attention() && example_.options.window < kMaxKeyCount) {
      const Index key_count = example_.options.window + 70;
      lengths.insert({adapt({40, key_count}), adapt({1, key_count})});
    }
    return lengths;
  }

  void add(Pattern pattern, Lengths lengths, Stress stress = {}) {
    const std::string name(stress.apply != nullptr ? stress.name : get_name(pattern));
    const auto make_call = [=, example = example_, seed = plan_.seed, run_length = plan_.channel_run_length] {
      Random random(seed, format_text("{} {} {} {}", name, example.inputs[0].cols(), lengths.token_count,
                                      lengths.key_count));
      const OperatorCall call = generate_call(example, pattern, lengths, random);
      if (stress.apply != nullptr) stress.apply(call);
      for (const Matrix& parameter : call.inputs | std::views::drop(run_length > 1 ? 1 : call.inputs.size()))
        transform_elements(
            parameter, [&](Index, Index c, double) { return parameter.get(0, c / run_length * run_length); });
      return call;
    };
    trials_.push_back({name, make_call, pattern <= Pattern::outliers});
  }

  // An fp32 function gets each bf16 number, with random lower bits.
  void add_every_value() {
    constexpr Index kValueCount = 1 << 16;
    const Index width = example_.inputs[0].cols();
    const Index row_count =
        plan_.length_rule == LengthRule::fixed ? own_.token_count : ceil_div(kValueCount, width);
    for (Index first = 0; first < kValueCount; first += row_count * width) {
      const auto make_call = [=, call = example_, seed = plan_.seed] mutable {
        Random random(seed + first);
        const Format format = call.inputs[0].format();
        call.inputs[0] = Matrix::generate(format, row_count, width, [&](Index r, Index c) {
          const Index bits = (first + r * width + c) % kValueCount;
          return decode(format, is_16_bit(format) ? bits : bits * kValueCount + random.below(kValueCount));
        });
        return call;
      };
      trials_.push_back({"every value", make_call});
    }
  }

  const TrialPlan& plan_;
  const OperatorCall& example_;
  Lengths own_;
  std::vector<Trial> trials_;
};

}  // namespace

std::vector<Trial> list_trials(const TrialPlan& plan) { return TrialLister(plan).list(); }

Index get_extent(const OperatorCall& call, Dimension dimension) {
  for (const auto& [spec, input] : std::views::zip(get_operator(call.name).inputs, call.inputs)) {
    if (spec.rows == dimension) return input.rows();
    if (spec.columns == dimension) return input.cols();
  }
  return 0;
}

OperatorCall slice_call(OperatorCall call, Dimension dimension, Range range, LengthRule rule) {
  const Index key_count = get_extent(call, Dimension::keys);
  if (dimension == Dimension::tokens && key_count > 0 &&
      (call.options.causal || rule == LengthRule::as_many_keys)) {
    const Index end = range.end + key_count - call.inputs[0].rows();
    call = slice_call(std::move(call), Dimension::keys,
                      {rule == LengthRule::as_many_keys ? range.begin : 0, end});
  }
  for (auto&& [spec, input] : std::views::zip(get_operator(call.name).inputs, call.inputs)) {
    if (input.empty()) continue;
    if (spec.rows == dimension) input = input.slice_rows(range);
    if (spec.columns != dimension) continue;
    const Index run_count = dimension == Dimension::keys ? input.cols() / key_count : 1;
    input = input.reshaped(input.rows() * run_count, input.cols() / run_count)
                .slice_cols(range)
                .reshaped(input.rows(), run_count * range.size());
  }
  return call;
}

}  // namespace ulpgate
