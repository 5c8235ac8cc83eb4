#include "core/operators/hard_calls.h"

#include <cmath>
#include <numeric>

namespace ulpgate {
namespace {

// Half a ULP of 1.
double get_half_ulp(Format format) { return get_ulp(format, 1) / 2; }

std::vector<Index> make_permutation(Index count, Random& random) {
  std::vector<Index> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (Index i = count - 1; i > 0; --i) std::swap(order[i], order[random.below(i + 1)]);
  return order;
}

// From index `first` of the order on, terms come in pairs that cancel exactly.
void make_cancelling_pairs(const Matrix& x, const Matrix& weight, std::span<const Index> order, Index first) {
  for (Index i = first; i < std::ssize(order); i += 2) {
    const bool is_last = i + 1 == std::ssize(order);
    for (Index t = 0; t < x.rows(); ++t)
      x.set(t, order[is_last ? i : i + 1], is_last ? 0 : -x.get(t, order[i]));
    for (Index n = 0; n < weight.rows() && !is_last; ++n)
      weight.set(n, order[i + 1], weight.get(n, order[i]));
  }
}

// Three terms: a number of the format, half a step, and a nudge from nothing up to 2^-12.
void insert_ties(const Matrix& x, const Matrix& weight, std::span<const Index> order, Format result,
                 bool nudged, Random& random) {
  const int deepest = -get_value_set(x.format()).min_exponent / (x.format() == Format::fp16 ? 1 : 3);
  const auto depth = [&] { return power_of_two(-static_cast<int>(random.between(6, deepest))); };
  for (Index t = 0; t < x.rows(); ++t) {
    x.set(t, order[0], 1 + random.uniform());
    x.set(t, order[1], get_half_ulp(result) * 0x1p10);
    x.set(t, order[2], depth());
  }
  for (Index n = 0; n < weight.rows(); ++n) {
    const double sign = random.sign();
    const double scale = sign * power_of_two(static_cast<int>(random.between(-2, 2)));
    weight.set(n, order[0], scale);
    weight.set(n, order[1], scale * 0x1p-10);
    weight.set(n, order[2], nudged && n % 3 != 0 ? random.sign() * depth() : 0);
  }
}

// 1, half a step, -j·u, and then terms just under u, each of which an accumulator at 1 loses. Their true
// sum passes the tie for small j, while the computed one stays j·u short: a bound must reach that far.
// Even tokens take u from fp32 and odd ones from fp64.
void insert_absorbed_terms(const Matrix& x, const Matrix& weight, Format result, Random& random) {
  const Index depth = x.cols();
  for (Index t = 0; t < x.rows(); ++t) {
    const double small = t % 2 == 0 || x.format() == Format::fp16 ? 0x1p-12 : 0x1p-41;
    const Index spacing = choose_from<Index>({1, 1, 16, 32}, random);
    for (Index k = 0; k < depth; ++k) {
      const bool is_term = k < 16 ? spacing == 1 : k % std::max<Index>(spacing, 16) < 2 && k < 1024;
      x.set(t, k,
            k == 0    ? 1
            : k == 1  ? get_half_ulp(result) * 0x1p4
            : k == 2  ? -small
            : is_term ? small * (1 - 0x1p-8)
                      : 0);
    }
  }
  for (Index n = 0; n < weight.rows(); ++n) {
    for (Index k = 0; k < depth; ++k)
      weight.set(n, k,
                 k == 0   ? 1
                 : k == 1 ? 0x1p-4
                 : k == 2 ? 0x1p-11 * static_cast<double>(n + 1)
                          : 0x1p-12);
  }
}

// Rows of ±1, or with 4 of 9 entries ±1, have z = ±1 or ±1.5 exactly, so gains and biases can make ties.
OperatorCall make_tied_norm(const OperatorSpec& spec, Format format, Index width, bool cancels,
                            Random& random) {
  const Matrix x = make_misaligned(format, 6, width, [&](Index r, Index c) {
    return r % 2 == 1 && c % 18 >= 8 ? 0.0 : (c % 2 == 0 ? 3.0 : -3.0) * power_of_two(static_cast<int>(r));
  });
  const Matrix gain = make_misaligned(format, 1, width, [&](Index, Index) { return 1 + random.uniform(); });
  OperatorCall call{
      std::string(spec.name), {x, gain}, {.epsilon = choose_from({0.0, 0.0, 0x1p-30, 0x1p-90}, random)}};
  if (spec.inputs.size() == 3) {
    call.inputs.push_back(make_misaligned(format, 1, width, [&](Index, Index c) {
      return cancels ? gain.get(0, c) * random.sign() : get_half_ulp(format);
    }));
  }
  return call;
}

// 1 / (1 + e^x) is 1/2 - x/4 + x³/48 for small x, and the first two terms can make a tie.
Matrix make_tied_scores(Format format, Random& random) {
  return make_misaligned(format, 64, 2, [&](Index r, Index c) {
    const double step = 2 * get_half_ulp(r % 2 == 0 ? format : Format::fp32);
    return c == 0 ? 0 : step * static_cast<double>(random.between(-40, 40));
  });
}

// One matrix for each width, which `complete` turns into a call.
std::vector<OperatorCall> make_calls_by_width(
    const OperatorSpec& spec, Format format, Pattern pattern, Random& random,
    const std::function<void(OperatorCall&, Index width)>& complete) {
  std::vector<OperatorCall> calls;
  for (const Index width : {2, 22, 128, 1026}) {
    calls.push_back(
        {std::string(spec.name), {generate_matrix(pattern, format, width > 1000 ? 5 : 20, width, random)}});
    complete(calls.back(), width);
  }
  return calls;
}

}  // namespace

OperatorCall make_hard_linear(Pattern pattern, Format format, Format result, Index rows, Index outputs,
                              Index depth, Random& random) {
  const bool is_planted = pattern >= Pattern::cancellation && pattern <= Pattern::absorbed && depth > 3;
  const Pattern base = is_planted ? Pattern::normal : pattern;
  const Matrix x = generate_matrix(base, format, rows, depth, random);
  const Matrix weight =
      generate_matrix(base == Pattern::outliers ? Pattern::normal : base, format, outputs, depth, random);
  const std::vector<Index> order = make_permutation(depth, random);
  if (is_planted && pattern == Pattern::cancellation) {
    make_cancelling_pairs(x, weight, order, 1);
    for (Index t = 0; t < rows; ++t)
      x.set(t, order[0], t % 4 == 3 ? 0 : random.normal() * power_of_two(-static_cast<int>(t % 24)));
  } else if (is_planted && pattern == Pattern::ties) {
    make_cancelling_pairs(x, weight, order, 3);
    insert_ties(x, weight, order, result, true, random);
  } else if (is_planted && pattern == Pattern::sparse) {
    weight.fill_zero();
    insert_ties(x, weight, order, result, false, random);
    // Every fourth output reads one term alone, the last one first.
    for (Index n = 0; n < outputs; n += 4) {
      weight.slice_rows({n, n + 1}).fill_zero();
      weight.set(n, n == 0 ? depth - 1 : random.below(depth), random.normal());
    }
  } else if (is_planted) {
    insert_absorbed_terms(x, weight, result, random);
  }
  return {"linear", {x, weight}, {.format = result}};
}

std::vector<OperatorCall> make_linear_calls(const OperatorSpec& /*spec*/, Format format, Pattern pattern,
                                            Random& random) {
  std::vector<OperatorCall> calls;
  for (const Index depth : {1, 7, 32, 33, 127, 200, 1280, 3328, 5120, 17920}) {
    const bool is_deep = depth > 2000;
    for (const Index rows : {1, 5, is_deep ? 17 : 35}) {
      calls.push_back(make_hard_linear(pattern, format, format, rows,
                                       is_deep       ? 11
                                       : depth == 33 ? 141
                                                     : 27,
                                       depth, random));
    }
  }
  return calls;
}

std::vector<OperatorCall> make_norm_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                          Random& random) {
  const bool has_bias = spec.inputs.size() == 3;
  std::vector<OperatorCall> calls;
  for (const Index width : {1, 18, 64, 72, 131, 1280, 5120}) {
    const Index rows = width > 1000 ? 2 : 10;
    const auto row = [&] {
      return generate_matrix(pattern >= Pattern::extremes && width == 72 ? pattern : Pattern::normal, format,
                             5, width, random)
          .slice_rows({4, 5});
    };
    OperatorCall call{std::string(spec.name), {generate_matrix(pattern, format, rows, width, random)}};
    if (has_bias || width % 3 == 0) call.inputs.push_back(row());
    if (has_bias) call.inputs.push_back(row());
    if ((pattern == Pattern::ties || pattern == Pattern::absorbed) && width < 1000)
      call = make_tied_norm(spec, format, width, pattern == Pattern::absorbed, random);
    call.options.groups = width % 64 == 0 ? width / 64 : width % 36 == 0 ? 2 : 1;
    calls.push_back(call);
  }
  return calls;
}

std::vector<OperatorCall> make_attention_calls(const OperatorSpec& /*spec*/, Format format, Pattern pattern,
                                               Random& random) {
  struct Sizes {
    Index queries, keys, heads, kv_heads, head_size, window;
  };
  std::vector<OperatorCall> calls;
  for (const Sizes s : {Sizes{1, 1, 1, 1, 2, 0},
                        {19, 19, 3, 1, 22, 5},
                        {70, 70, 2, 2, 8, kNoWindow},
                        {20, 20, 10, 2, 128, 16}}) {
    const auto elements = [&](Pattern element_pattern, Index rows, Index heads) {
      return generate_matrix(element_pattern, format, rows, heads * s.head_size, random);
    };
    calls.push_back({"attention",
                     {elements(Pattern::normal, s.queries, s.heads),
                      elements(s.heads == 3 ? Pattern::normal : pattern, s.keys, s.kv_heads),
                      elements(pattern, s.keys, s.kv_heads)},
                     {.head_size = s.head_size, .scale = 0.1, .window = s.window}});
  }
  return calls;
}

std::vector<OperatorCall> make_recurrence_calls(const OperatorSpec& /*spec*/, Format format, Pattern pattern,
                                                Random& random) {
  std::vector<OperatorCall> calls;
  for (const Index size : {1, 6, 17, 64}) {
    const Index width = size == 64 ? size : 3 * size;
    const Index rows = size == 64 ? 5 : 12;
    const auto elements = [&](Pattern element_pattern, Index count) {
      return generate_matrix(element_pattern, format, count, width, random);
    };
    const Matrix decay = make_misaligned(Format::fp32, rows, width, [&](Index, Index) {
      return pattern == Pattern::ties ? 0.5
                                      : choose_from({random.uniform(), 1 - 0x1p-10 * random.uniform(),
                                                     0x1p-100 * random.uniform()},
                                                    random);
    });
    calls.push_back({"wkv6",
                     {elements(pattern, rows), elements(pattern, rows), elements(pattern, rows), decay,
                      elements(Pattern::normal, 1)},
                     {.head_size = size}});
  }
  return calls;
}

std::vector<OperatorCall> make_row_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                         Random& random) {
  return make_calls_by_width(spec, format, pattern, random, [](OperatorCall&, Index) {});
}

std::vector<OperatorCall> make_softmax_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                             Random& random) {
  return make_calls_by_width(spec, format, pattern, random, [&](OperatorCall& call, Index width) {
    if (pattern == Pattern::ties && width == 2) call.inputs[0] = make_tied_scores(format, random);
  });
}

std::vector<OperatorCall> make_rope_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                          Random& random) {
  return make_calls_by_width(spec, format, pattern, random, [&](OperatorCall& call, Index width) {
    call.options.head_size = width == 128 ? 32 : width;
    for (int table = 0; table < 2; ++table) {
      call.inputs.push_back(make_misaligned(format, call.inputs[0].rows(), call.options.head_size,
                                            [&](Index, Index) { return 2 * random.uniform() - 1; }));
    }
  });
}

}  // namespace ulpgate
