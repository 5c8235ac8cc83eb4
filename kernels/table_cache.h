#pragma once

#include <functional>
#include <mutex>
#include <numeric>
#include <vector>

#include "core/operators.h"

namespace ulpgate::kernels {

// A formula with a function and one 16-bit input that is not a single number, such as the softcap, is a
// table. Returns that input's index.
inline std::optional<std::size_t> find_table_input(std::span<const Step> steps,
                                                   std::span<const Matrix> inputs) {
  const auto varies = [](const Matrix& input) { return input.size() != 1; };
  const auto variable = std::ranges::find_if(inputs, varies);
  const bool is_table = std::ranges::any_of(steps, is_transcendental, &Step::op) &&
                        std::ranges::count_if(inputs, varies) == 1 && is_16_bit(variable->format());
  return is_table ? std::optional<std::size_t>(variable - inputs.begin()) : std::nullopt;
}

// The results of formulas of one 16-bit input, for all 65,536 of its values.
class TableCache {
 public:
  // The inputs other than `variable` are single numbers. `build` evaluates the formula on the inputs that it
  // is given.
  Matrix get(std::span<const Step> steps, std::span<const Matrix> inputs, std::size_t variable,
             const std::function<Matrix(std::span<const Matrix>)>& build) {
    Key key{{steps.begin(), steps.end()}, inputs[variable].format(), {}};
    for (std::size_t i = 0; i < inputs.size(); ++i)
      key.constants.push_back(i == variable ? ~0ULL
                                            : std::bit_cast<std::uint64_t>(inputs[i].to_host().get(0, 0)));
    {
      const std::lock_guard lock(mutex_);
      for (const auto& [known, table] : tables_) {
        if (known == key) return table;
      }
    }
    std::vector<Matrix> all(inputs.begin(), inputs.end());
    all[variable] = Matrix(key.input, 1, 1 << 16);
    std::iota(all[variable].at<std::uint16_t>(0), all[variable].at<std::uint16_t>(1), 0);
    Matrix table = build(all);  // unlocked, because one table's formula may need another
    const std::lock_guard lock(mutex_);
    if (tables_.size() == kMaxTableCount) tables_.erase(tables_.begin());
    tables_.emplace_back(std::move(key), table);
    return table;
  }

 private:
  struct Key {
    std::vector<Step> steps;
    Format input;
    std::vector<std::uint64_t> constants;  // the bits of each input as a double; the variable's are all ones
    friend bool operator==(const Key&, const Key&) = default;
  };

  static constexpr std::size_t kMaxTableCount = 32;
  std::mutex mutex_;
  std::vector<std::pair<Key, Matrix>> tables_;
};

}  // namespace ulpgate::kernels
