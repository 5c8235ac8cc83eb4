#pragma once

#include <optional>

#include "conformance/faults/fault.h"
#include "conformance/interpreters/ideal.h"
#include "ulpgate/backends.h"
#include "ulpgate/judge.h"

namespace ulpgate::judge {

// Some rows, and of those the listed columns, or all if none are listed. Columns count as in a trace.
struct Region {
  Range rows;
  std::vector<Index> cols = {};
};

// The axes of a result, in the order in which the rows of its matrix hold them.
struct ResultAxes {
  Shape shape;
  std::vector<std::string> names;
  Shape user_order = {};  // axis i of the user's tensor is axis user_order[i]; empty if the same
};

// Which causes the judge looks for.
struct CauseSearch {
  bool is_enabled = true;
  // If not null, only this one is tried. It came from other inputs, so it needs no evidence of its own.
  const Fault* known = nullptr;
  // False for inputs built from ties and cancellation, on which a conforming sum can have a fault's bits.
  bool has_random_inputs = true;
};

// A formula, its inputs, and someone's result for it: a stage of a trace, or a single call.
class StageContext {
 public:
  virtual ~StageContext() = default;

  // The formula over inputs that are at hand, or null if it needs others.
  [[nodiscard]] virtual Expr complete(const Expr& formula) const { return formula; }
  // The values under test. Where they mean nothing (masked scores, padding), those of `filler`.
  [[nodiscard]] virtual Matrix read_actual(Range row_block, const Matrix& filler) const = 0;
  // A key axis covers the keys of these rows alone.
  [[nodiscard]] virtual Matrix evaluate_rows(const Operators& operators, const Expr& formula,
                                             Range row_block) const = 0;

  [[nodiscard]] Matrix evaluate(const Operators& operators, const Expr& formula, const Region& region) const;
  // The complete formula with a fault, or null if the fault does not apply.
  [[nodiscard]] Expr apply_fault(const Fault& fault) const;
  // True where read_actual gives the filler's value.
  [[nodiscard]] bool is_filler(Index row, Index col) const;
  // An element's index along `axes`, and in the user's tensor.
  [[nodiscard]] Shape get_axis_index(Index row, Index col) const;
  [[nodiscard]] Shape get_user_index(Index row, Index col) const;
  // Everything about one element but its allowed range; with no formula, also but its exact value.
  [[nodiscard]] ElementDiagnostic diagnose(const Expr& formula, Index row, Index col, double contract,
                                           double actual) const;
  // Counts the values, how they differ from the contract's, and those that overflow. A value counts as
  // bounded if the contract's is finite; the caller subtracts those that it finds no bound for.
  void count_values(Range row_block, const Matrix& contract, const Matrix& actual,
                    const std::function<Matrix()>& compute_ideal, StageVerdict& verdict) const;

  // Fused attention rounds at points of its own, and is judged differently.
  [[nodiscard]] bool is_fused_attention() const {
    return site.formula->is<op::Context>() && site.formula->args[0]->is<op::Softmax>();
  }

  FormulaSite site;  // its formula is complete, or null
  Format format;     // of the contract's result
  Range rows;        // those under test; they end at the last token
  ResultAxes axes;   // of the whole result
  Index judged_column_count;
  bool is_rounding_required = false;
  CauseSearch search;
  std::vector<const Fault*> faults;  // with the variants, by verdict from the best
  const Kernels& kernels = get_shared_kernels();
  const Backend* backend = &kernels;  // computes the contract's result of the whole formula
  const Ideal ideal;

 protected:
  StageContext(const FormulaSite& formula_site, Range judged_rows, ResultAxes result_axes);
  static const Kernels& get_shared_kernels();
};

// Values that `format` represents come in that format, however they were stored. Others keep their own.
Matrix narrow_if_exact(const Operators& kernels, const Matrix& values, Format format);

inline void set_cause(StageVerdict& verdict, const Fault& fault) {
  verdict.cause = fault.name;
  verdict.detail = fault.advice.empty() ? fault.description : fault.description + "; " + fault.advice;
}

// Both need a complete formula, and return the cause that they name. The first holds each element to an
// interval.
std::optional<Fault> judge_by_intervals(const StageContext& context, StageVerdict& verdict);
std::optional<Fault> judge_fused_attention(const StageContext& context, StageVerdict& verdict);

inline std::optional<Fault> judge_site(const StageContext& context, StageVerdict& verdict) {
  return (context.is_fused_attention() ? judge_fused_attention : judge_by_intervals)(context, verdict);
}

}  // namespace ulpgate::judge
