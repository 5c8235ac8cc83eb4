#pragma once

#include <functional>
#include <memory>

#include "conformance/cases.h"
#include "conformance/comparison.h"
#include "core/forward.h"
#include "ulpgate/backends.h"

namespace ulpgate {

using Backends = std::vector<std::shared_ptr<const Backend>>;

// What a check works with, and where it records what it finds.
class CheckRun {
 public:
  CheckRun(const Backends& tested_backends, std::uint64_t run_seed, Progress report = ignore_progress)
      : seed(run_seed), progress(std::move(report)), backends_(tested_backends) {}

  // The fastest first. A check that asks for them must run on them all.
  [[nodiscard]] const Backends& use_all_backends() {
    result.used_all_backends = true;
    return backends_;
  }
  // For the checks that run on one back end alone.
  [[nodiscard]] const Backend& get_fastest() const { return *backends_.front(); }
  [[nodiscard]] Backends get_fastest_alone() const { return {backends_.front()}; }

  template <typename... Args>
  void expect(bool condition, std::format_string<const Args&...> failure, const Args&... args) {
    ++result.compared;
    if (!condition && result.passed()) result.failure = format_text(failure, args...);
  }
  void add_metric(std::string name, double value) { result.metrics.push_back({std::move(name), value}); }
  void add_count(std::string name, Index value) { add_metric(std::move(name), static_cast<double>(value)); }

  // `backend` computed the actual values; null stands for the reference.
  void record(const std::optional<Mismatch>& mismatch, Index compared_count, const Backend* backend,
              std::string_view circumstance = "");

  // A formula that reads no stage, on every back end, against the reference. Returns the reference's value.
  // It has a row for each of `tokens`, if it has a token axis.
  Matrix compare_formula(std::string_view name, const FormulaSite& site, std::span<const Index> tokens,
                         std::string_view circumstance = "");
  Matrix compare_formula(std::string_view name, const Expr& formula, Index row_count);
  // The reference and every back end, against values derived by hand.
  void expect_values(std::string_view name, const Expr& formula, const Matrix& expected);

  const Reference reference;
  const std::uint64_t seed;
  const Progress progress;
  CheckResult result;

 private:
  const Backends& backends_;
};

struct Check {
  std::string name;  // parts joined by "/", the most general first
  std::function<void(CheckRun&)> run;
};

using Checks = std::vector<Check>;

// Creates the case when a check runs, with that run's seed.
using CaseSource = std::function<Case(std::uint64_t seed)>;

inline CaseSource make_builtin_source(std::string name) {
  return [name = std::move(name)](std::uint64_t seed) { return make_builtin_case(name, seed); };
}

inline CaseSource make_fixed_source(Case test_case) {
  return [test_case = std::move(test_case)](std::uint64_t /*seed*/) { return test_case; };
}

}  // namespace ulpgate
