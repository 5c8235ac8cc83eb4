// Expressions, for the formulas that ulpgate/_capture.py builds, and verdicts on them.

#include <ranges>

#include "conformance/formula/formula_judge.h"
#include "conformance/judge/trace_judge.h"
#include "core/graph.h"
#include "tools/python/binding.h"

namespace ulpgate::python {
namespace {

Format parse_format(const std::string& dtype) {
  const auto* spec = std::ranges::find(
      kFormatSpecs, dtype, [](const FormatSpec& format) { return format.storage.safetensors_name; });
  if (spec == kFormatSpecs.end()) fail("a formula has no dtype {}", dtype);
  return static_cast<Format>(spec - kFormatSpecs.begin());
}

Scalar parse_scalar(const std::string& name) {
  const auto* spec = std::ranges::find(kScalarSpecs, name, &ScalarSpec::name);
  if (spec == kScalarSpecs.end()) fail("a formula has no operation {}", name);
  return static_cast<Scalar>(spec - kScalarSpecs.begin());
}

// Shares the array's memory.
Matrix view_elements(const RawTensor& raw) {
  return Matrix::view(parse_format(raw.second), 1, raw.first.size(), raw.first.data());
}

using OptionalExpr = std::optional<Expr>;

void bind_expressions(py::module_& module) {
  py::class_<ValueSet>(module, "ValueSet").def(py::init<int, int, int, double, double>());
  py::enum_<Comparison>(module, "Comparison")
      .value("lt", Comparison::less)
      .value("le", Comparison::less_equal)
      .value("eq", Comparison::equal)
      .value("ne", Comparison::not_equal);
  // A `dtype` is that to which the result is rounded.
  py::class_<Expr>(module, "Expr")
      .def_property_readonly("shape", [](const Expr& x) { return x->shape; })
      .def_property_readonly("dtype", [](const Expr& x) { return get_storage(x->format).safetensors_name; })
      .def_property_readonly("is_rounded",
                             [](const Expr& x) {
                               return static_cast<bool>(find_node(x, [](const Node& node) {
                                 return node.is_rounded() && !node.is(Scalar::cast);
                               }));
                             })
      .def_static("literal",
                  [](const std::string& name, const RawTensor& raw) {
                    return literal(name, view_elements(raw).clone(),
                                   {raw.first.shape(), raw.first.shape() + raw.first.ndim()});
                  })
      .def_static("constant", constant)
      .def_static("apply",
                  [](const std::string& name, const std::string& dtype, std::vector<Expr> operands) {
                    return Rounding{parse_format(dtype)}(apply(parse_scalar(name), std::move(operands)));
                  })
      .def_static("concat", concat)
      .def("cast", [](const Expr& x, const std::string& dtype) { return Rounding{parse_format(dtype)}(x); })
      .def("quantize", quantize)
      .def("reshape", reshape)
      .def("expand", expand)
      .def("permute", permute)
      .def("slice",
           [](const Expr& x, Index axis, Index begin, Index end) { return slice(x, axis, {begin, end}); })
      .def("gather", gather)
      .def("compare", compare)
      .def("select",
           [](const Expr& condition, const Expr& a, const Expr& b) { return select(condition, a, b); })
      .def("max", [](const Expr& x) { return reduce_max(x); })
      .def("sum",
           [](const Expr& x, const std::string& dtype) { return Rounding{parse_format(dtype)}(sum(x)); })
      .def("softmax",
           [](const Expr& x, const std::string& dtype) { return Rounding{parse_format(dtype)}(softmax(x)); })
      .def("linear",
           [](const Expr& x, const std::string& dtype, const Expr& weight, const OptionalExpr& bias) {
             return Rounding{parse_format(dtype)}(linear(x, weight, bias.value_or(Expr())));
           })
      .def("norm",
           [](const Expr& x, const std::string& dtype, double epsilon, bool is_centered,
              std::vector<Expr> parameters) {
             parameters.insert(parameters.begin(), x);
             return Rounding{parse_format(dtype)}(
                 Unrounded({op::Norm{static_cast<float>(epsilon), is_centered}, std::move(parameters)}));
           })
      .def("evaluate", [](const Expr& x) {
        return to_raw_tensor(without_gil(
            [&] { return TensorView::from_matrix(evaluate_formula(get_kernels(), x), x->shape); }));
      });
}

}  // namespace

void bind_formulas(py::module_& module) {
  bind_expressions(module);
  py::class_<StageVerdict>(module, "Verdict")
      .def(py::init([](const std::string& name, const std::string& detail, Index value_count, bool is_wrong) {
        return StageVerdict{.name = name,
                            .role = name,
                            .verdict = is_wrong ? Verdict::wrong : Verdict::unjudged,
                            .detail = detail,
                            .elements = value_count};
      }))
      .def_readwrite("role", &StageVerdict::role)
      .def_readwrite("layer", &StageVerdict::layer)
      // The larger of two is the worse.
      .def("rank",
           [](const StageVerdict& verdict, const std::string& require) {
             const Outcome outcome = verdict.get_outcome(parse_required_verdict(require));
             return std::tuple(outcome == Outcome::fail, outcome == Outcome::inconclusive,
                               std::to_underlying(verdict.verdict), !verdict.cause.empty());
           })
      .def(
          "report",
          [](const StageVerdict& verdict, const std::string& require) {
            return make_report(verdict, parse_required_verdict(require));
          },
          InDefaultEnvironment());
  module.def("check_required", [](const std::string& require) { parse_required_verdict(require); });
  module.def(
      "judge_formula",
      [](const std::string& name, const Expr& expr, const RawTensor& output,
         const std::optional<ValueSet>& stored, const std::vector<std::pair<Expr, std::string>>& locations) {
        formula::Labels labels;
        for (const auto& [node, location] : locations) labels.emplace(&*node, location);
        const formula::Claim claim{name, expr, view_elements(output), stored};
        return without_gil([&] { return formula::judge_claim(claim, labels); });
      },
      InDefaultEnvironment());
  module.def(
      "report_trials",
      [](const std::string& name, const std::string& dtype, const KernelSettings& settings,
         const std::vector<std::pair<std::string, StageVerdict>>& trials, std::size_t worst_index,
         bool is_repeatable, const std::vector<std::string>& untried) {
        KernelReport report{.name = name,
                            .format = parse_format(dtype),
                            .settings = settings,
                            .worst_index = worst_index,
                            .repeatable = is_repeatable,
                            .untried = untried};
        for (const auto& [inputs, verdict] : trials) report.trials.push_back({inputs, verdict});
        return make_report(report);
      },
      InDefaultEnvironment());
  module.def(
      "report_audit",
      [](const std::vector<StageVerdict>& stages, const std::string& require,
         const std::vector<std::string>& gaps) {
        Judgement judgement;
        judgement.required = parse_required_verdict(require);
        judgement.stages = stages;
        judgement.gaps = gaps;
        for (const StageVerdict& stage : stages) {
          if (stage.verdict != Verdict::unjudged &&
              stage.get_outcome(judgement.required) == Outcome::inconclusive &&
              judgement.gaps.size() == gaps.size())
            judgement.gaps.push_back(format_text(
                "{} {}", stage.name,
                stage.overflowed > 0 ? "overflows its format" : "has no bound on most of its values"));
        }
        if (stages.empty()) judgement.gaps.emplace_back("the model computed nothing");
        Report report = make_report(judgement);
        report.document.title = "ulpgate audit";
        return report;
      },
      InDefaultEnvironment());
}

}  // namespace ulpgate::python
