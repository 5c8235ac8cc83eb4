// To second order, tensor i's error moves the logits by d_i, and KL = |Σ d_i|² / 2 in the Fisher metric of
// the source's predictions. The errors are unrelated, so that is about Σ c_i / 2 with c_i = |d_i|².
//
// Run k adds each tensor's error with a random sign s_ki, and so measures D_k = Σ s_ki·d_i. Then <D_k, D_l>
// is Σ s_ki·s_li·c_i plus cross terms of mean zero. K runs give K(K - 1)/2 such equations, so N tensors need
// only about 2·sqrt(N) runs, where restoring one at a time would take N.

#include "conformance/drift/attribution.h"

#include <Eigen/Cholesky>
#include <list>
#include <ranges>

#include "conformance/comparison.h"
#include "conformance/interpreters/ideal.h"
#include "conformance/results/predictions.h"
#include "core/error.h"
#include "core/forward.h"
#include "core/graph.h"
#include "core/random.h"
#include "files/quantized/quantization.h"

namespace ulpgate {
namespace {

constexpr double kErrorScale = 0x1p-8;  // small enough for the logits to be linear in it
constexpr Index kLikelyTokenCount = 256;

std::vector<Tensor> list_stored(const Expr& expr) {
  std::vector<Tensor> tensors;
  for (const Expr& node : sort_topologically(expr)) {
    if (node->is<op::Stored>()) tensors.push_back(*node->get<op::Stored>().tensor);
  }
  return tensors;
}

// The weights as a formula reads them: cast, folded or joined.
std::vector<Expr> list_prepared_weights(const Expr& formula) {
  std::vector<Expr> weights = sort_topologically(formula, [](const Expr& node) {
    return node->is_weight ? std::span<const Expr>() : std::span(node->args);
  });
  std::erase_if(weights, [](const Expr& node) { return !node->is_weight || list_stored(node).empty(); });
  return weights;
}

bool has_same_values(const Tensor& a, const Tensor& b) {
  constexpr Index kBlockSize = 1 << 16;
  for (Index first = 0; first < a.size() && a.size() == b.size(); first += kBlockSize) {
    const Range elements{first, std::min(a.size(), first + kBlockSize)};
    if (read_floats(a, elements) != read_floats(b, elements)) return false;
  }
  return a.size() == b.size();
}

class Attribution {
 public:
  Attribution(const Model& source, const Model& exported) : source_(source), changes_(source.stages.size()) {
    if (source.list_stage_names() != exported.list_stage_names())
      fail("attribution: the export has other stages than the source");
    for (const auto& [stage, other] : std::views::zip(source.stages, exported.stages)) {
      for (const auto& [weight, changed] :
           std::views::zip(list_prepared_weights(stage.formula), list_prepared_weights(other.formula))) {
        if (weight->shape != changed->shape)
          fail("attribution: the weights of {} differ in shape from the source's", stage.name);
        if (!std::ranges::equal(list_stored(weight), list_stored(changed), has_same_values))
          changes_[stage.index].push_back({weight, changed, find_group(list_stored(changed))});
      }
    }
  }

  std::vector<TensorError> run(std::span<const Index> tokens, double measured_kl,
                               const Progress& progress) && {
    if (errors_.empty()) return {};
    const auto run_count = std::max<Index>(24, std::lround(2.2 * std::sqrt(errors_.size())));
    Random random(0, "attribution");
    const Eigen::MatrixXd signs =
        Eigen::MatrixXd::NullaryExpr(run_count, std::ssize(errors_), [&] { return random.sign(); });
    const Eigen::MatrixXd effects = measure_effects(signs, tokens, progress);
    Eigen::MatrixXd products = effects.transpose() * effects;
    // The normal equations of the least-squares fit, over the pairs k ≠ l.
    products.diagonal().setZero();
    const Eigen::MatrixXd normal =
        (signs.transpose() * signs).array().square() - static_cast<double>(run_count);
    const Eigen::VectorXd sizes =
        normal.ldlt().solve((signs.transpose() * products * signs).diagonal()).cwiseMax(0);
    if (!(sizes.sum() / (2 * kErrorScale * kErrorScale * static_cast<double>(tokens.size())) >
          measured_kl / 4))
      return {};
    for (const auto& [i, error] : std::views::enumerate(errors_)) error.fraction = sizes[i] / sizes.sum();
    std::ranges::stable_sort(errors_, std::greater(), &TensorError::fraction);
    return std::move(errors_);
  }

 private:
  struct Change {
    Expr weight;
    Expr changed;
    Index group;  // in errors_
  };

  // A tied embedding is read twice, and is one tensor.
  Index find_group(const std::vector<Tensor>& tensors) {
    TensorError error{join(tensors | std::views::transform(&Tensor::name), " + "),
                      get_storage_name(std::ranges::max(tensors, {}, &Tensor::size))};
    for (const Tensor& tensor : tensors)
      error.extra_bytes += std::max<Index>(0, 2 * tensor.size() - count_stored_bytes(tensor));
    const Index index = std::ranges::find(errors_, error.name, &TensorError::name) - errors_.begin();
    if (index == std::ssize(errors_)) errors_.push_back(std::move(error));
    return index;
  }

  // Runs with the same signs in a stage share its formula, and so its prepared weights.
  Model make_model(const Eigen::VectorXd& signs) {
    Model model = source_;
    for (Stage& stage : model.stages) {
      std::vector<double> factors;
      for (const Change& change : changes_[stage.index]) factors.push_back(signs[change.group] * kErrorScale);
      Expr& formula = formulas_[{stage.index, factors}];
      if (!formula) {
        formula = rewrite(stage.formula, [&](const Expr& node) {
          for (const auto& [change, factor] : std::views::zip(changes_[stage.index], factors)) {
            if (node == change.weight)
              return Rounding{node->format}(node +
                                            to_fp32(to_fp32(change.changed - node) * constant(factor)));
          }
          return Expr();
        });
      }
      stage.formula = formula;
    }
    return model;
  }

  // A column for each run: sqrt(p)·(δ - E δ) for the change δ of the logits, on the likeliest tokens of each
  // position.
  Eigen::MatrixXd measure_effects(const Eigen::MatrixXd& signs, std::span<const Index> tokens,
                                  const Progress& progress) {
    constexpr Index kCacheBytes = Index{2} << 30;
    const Ideal ideal;
    const auto cache = make_streaming_cache();
    const StageFilter selected = [&](const Stage& stage) {
      return is_logits(stage) || !changes_[stage.index].empty();
    };
    const Index chunk = std::ssize(tokens);
    std::list<Model> models;
    std::list<Forward> passes;
    for (Index k = 0; k < signs.rows(); ++k)
      passes.emplace_back(models.emplace_back(make_model(signs.row(k))), tokens, ideal.operators(),
                          ForwardOptions{selected, chunk, cache});
    Eigen::MatrixXd effects;
    for (Forward base(source_, tokens, ideal.operators(),
                      {selected, chunk, make_streaming_cache(), progress});
         const auto rows = base.next();) {
      *cache = WeightCache(kCacheBytes);
      if (!is_logits(*rows->stage)) {
        for (Forward& pass : passes) pass.next();
        continue;
      }
      const std::vector<std::vector<std::pair<double, Index>>> likely = list_likely_tokens(rows->value);
      effects.setZero(std::ssize(likely) * kLikelyTokenCount, signs.rows());
      for (Index k = 0; !passes.empty(); ++k, passes.pop_front()) {
        const Matrix logits = passes.front().next().value().value;
        for (const auto& [t, choices] : std::views::enumerate(likely)) {
          const auto get_change = [&](Index token) {
            return logits.get(t, token) - rows->value.get(t, token);
          };
          double mean = 0;
          double mass = 0;
          for (const auto& [p, token] : choices)
            std::tie(mean, mass) = std::pair(mean + p * get_change(token), mass + p);
          for (Index i = t * kLikelyTokenCount; const auto& [p, token] : choices)
            effects(i++, k) = std::sqrt(p) * (get_change(token) - mean / mass);
        }
      }
      break;
    }
    return effects;
  }

  static std::vector<std::vector<std::pair<double, Index>>> list_likely_tokens(const Matrix& logits) {
    std::vector<std::vector<std::pair<double, Index>>> rows;
    for (Index t = 0; t < logits.rows(); ++t) {
      const Distribution distribution(logits.values(t));
      auto& row = rows.emplace_back(std::min(kLikelyTokenCount, logits.cols()));
      std::ranges::partial_sort_copy(
          std::views::zip(distribution.probabilities, std::views::iota(Index{0})) |
              std::views::transform([](auto pair) { return std::pair<double, Index>(pair); }),
          row, std::greater());
    }
    return rows;
  }

  const Model& source_;
  std::vector<std::vector<Change>> changes_;  // of each stage
  std::vector<TensorError> errors_;
  std::map<std::pair<Index, std::vector<double>>, Expr> formulas_;
};

}  // namespace

std::vector<TensorError> attribute_error(const Model& source, const Model& exported,
                                         std::span<const Index> tokens, double measured_kl,
                                         const Progress& progress) {
  return Attribution(source, exported).run(tokens, measured_kl, progress);
}

}  // namespace ulpgate
