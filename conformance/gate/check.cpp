#include "conformance/gate/check.h"

namespace ulpgate {

void CheckRun::record(const std::optional<Mismatch>& mismatch, Index compared_count, const Backend* backend,
                      std::string_view circumstance) {
  result.compared += compared_count;
  if (!mismatch || !result.passed()) return;
  result.mismatch = mismatch;
  if (backend != nullptr) result.failing_backend = backend->get_name();
  result.failure =
      format_text("{} has the wrong bits from {}{}{}", mismatch->stage,
                  backend != nullptr ? format_text("the {} kernels", backend->get_name()) : "the reference",
                  circumstance.empty() ? "" : ", ", circumstance);
}

Matrix CheckRun::compare_formula(std::string_view name, const FormulaSite& site,
                                 std::span<const Index> tokens, std::string_view circumstance) {
  const Node& node = *site.formula;
  const Range rows{0, is_symbolic(node.row_count) ? std::ssize(tokens) : node.row_count};
  Matrix expected = Evaluator(reference, tokens).evaluate(site.formula, rows);
  for (const auto& backend : use_all_backends()) {
    const Matrix actual = Evaluator(*backend, tokens).evaluate(backend->compile(site), rows);
    record(find_first_mismatch(std::string(name), expected, actual), expected.size(), backend.get(),
           circumstance);
  }
  return expected;
}

Matrix CheckRun::compare_formula(std::string_view name, const Expr& formula, Index row_count) {
  return compare_formula(name, {formula, formula->format}, std::vector<Index>(row_count));
}

void CheckRun::expect_values(std::string_view name, const Expr& formula, const Matrix& expected) {
  const Matrix exact = evaluate_fixed(reference, formula, {0, expected.rows()});
  record(find_first_mismatch(std::string(name), expected, exact), expected.size(), nullptr);
  compare_formula(name, formula, expected.rows());
}

}  // namespace ulpgate
