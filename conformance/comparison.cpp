#include "conformance/comparison.h"

#include <cmath>

namespace ulpgate {
std::optional<Mismatch> find_first_mismatch(std::string name, const Matrix& expected, const Matrix& actual) {
  Mismatch first{std::move(name), {}, std::max(expected.format(), actual.format()), 0, 0, 0, expected.size()};
  for_each_difference(expected, actual, [&](Index r, Index c) {
    if (first.differing++ > 0) return;
    first.index = {r, c};
    first.expected = expected.get(r, c);
    first.actual = actual.get(r, c);
  });
  return first.differing > 0 ? std::optional(first) : std::nullopt;
}

std::optional<Mismatch> find_first_mismatch(const Model& model, const Tensors& expected,
                                            const Tensors& actual) {
  for (const Stage& stage : model.stages) {
    const auto found = actual.find(stage.name);
    if (found == actual.end()) continue;
    const Tensor& ideal_values = expected.at(stage.name);
    const auto flat = [&](const Tensor& tensor) { return tensor.read_rows({0, 1}, ideal_values.size()); };
    if (std::optional<Mismatch> mismatch =
            find_first_mismatch(stage.name, flat(ideal_values), flat(found->second))) {
      mismatch->index = unravel_index(mismatch->index[1], ideal_values.shape);
      return mismatch;
    }
  }
  return std::nullopt;
}

Shape get_traced_index(const Stage& stage, Index tokens, Index token, Index col) {
  const Shape shape = stage.get_traced_shape(tokens);
  return unravel_index(stage.formula->is_summary() ? col : token * (count_elements(shape) / tokens) + col,
                       shape);
}

Agreement measure_agreement(const Matrix& contract, const Matrix& actual, const Matrix& replayed) {
  Agreement agreement;
  for_each_difference(contract, replayed, [&](Index r, Index c) {
    ++agreement.changed_count;
    agreement.matching_count += is_same_value(replayed.get(r, c), actual.get(r, c)) ? 1 : 0;
    agreement.replay_only_count += is_same_value(contract.get(r, c), actual.get(r, c)) ? 1 : 0;
  });
  return agreement;
}

int fit_exponent(const Matrix& ideal_values, const Matrix& other) {
  const auto squared_size = [](const Matrix& values, const Matrix& other_values) {
    Distance distance;
    distance.add(values, other_values);
    return distance.squared_size;
  };
  const double exponent =
      std::round(std::log2(squared_size(other, ideal_values) / squared_size(ideal_values, other)) / 2);
  return std::abs(exponent) < 100 ? static_cast<int>(exponent) : 0;
}

void Distance::add(const Matrix& ideal_values, const Matrix& other) {
  for (Index r = 0; r < ideal_values.rows(); ++r) {
    const std::vector<double> a = ideal_values.values(r);
    const std::vector<double> b = other.values(r);
    for (std::size_t c = 0; c < a.size(); ++c) {
      const double error = b[c] - a[c];
      if (!std::isfinite(error)) continue;
      ++count;
      equal += error == 0 ? 1 : 0;
      largest = std::max(largest, std::abs(error));
      squared_error += error * error;
      squared_size += a[c] * a[c];
    }
  }
}

double Distance::rms() const { return std::sqrt(squared_error / static_cast<double>(count)); }

double Distance::relative_rms() const {
  return count > 0 && squared_error == 0 ? 0 : std::sqrt(squared_error / squared_size);
}

double Distance::equal_fraction() const { return static_cast<double>(equal) / static_cast<double>(count); }

}  // namespace ulpgate
