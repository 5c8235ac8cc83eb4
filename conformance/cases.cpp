#include "conformance/cases.h"

#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <ranges>

#include "conformance/synthetic.h"
#include "core/random.h"
#include "core/text.h"

namespace ulpgate {
namespace {

const std::vector<CaseRecipe>& list_recipes() {
  static const auto recipes = list_families() | std::views::transform(&Family::list_cases) |
                              std::views::join | std::ranges::to<std::vector>();
  return recipes;
}

std::vector<Index> make_seeded_tokens(Index token_count, Index vocabulary_size, std::uint64_t seed) {
  Random random(seed, "tokens");
  std::vector<Index> tokens(token_count);
  for (Index& token : tokens) token = random.below(vocabulary_size);
  return tokens;
}

Case generate_case(const std::string& name, std::uint64_t seed) {
  const CaseRecipe& recipe = list_recipes()[find_name_index("built-in case", name, list_builtin_cases())];
  Json config = make_preset_config(recipe.preset, recipe.layer_count);
  config.merge_patch(Json::parse(recipe.config_patch));
  Checkpoint checkpoint = make_synthetic_checkpoint(name, config, seed, recipe.stored_format);
  for (auto& [tensor_name, tensor] : checkpoint.tensors)
    tensor = Tensor::from_matrix(tensor_name, tensor.shape, tensor.read());
  for (const auto& [tensor_name, exponent] : recipe.scaled_tensors)
    scale_tensor(checkpoint, tensor_name, exponent);
  return {name, std::move(checkpoint), recipe.options,
          make_seeded_tokens(recipe.token_count, config["vocab_size"].get<Index>(), seed)};
}

}  // namespace

std::vector<std::string> list_builtin_cases() {
  return list_recipes() | std::views::transform(&CaseRecipe::name) | std::ranges::to<std::vector>();
}

// The gate reads each case several times, and generating its weights takes as long as some checks.
Case make_builtin_case(const std::string& name, std::uint64_t seed) {
  static std::mutex mutex;
  static std::map<std::string, std::pair<std::uint64_t, Case>> latest_cases;
  const std::lock_guard lock(mutex);
  if (!latest_cases.contains(name) || latest_cases.at(name).first != seed)
    latest_cases.insert_or_assign(name, std::pair(seed, generate_case(name, seed)));
  return latest_cases.at(name).second;
}

std::vector<Index> make_seeded_prompt(const Model& model, Index token_count, std::uint64_t seed) {
  return make_seeded_tokens(token_count, std::max<Index>(1, model.vocabulary_size - model.padding_row_count),
                            seed);
}

Case truncate_prompt(Case test_case, Index max_token_count) {
  test_case.tokens.resize(std::min(max_token_count, std::ssize(test_case.tokens)));
  return test_case;
}

void scale_tensor(Checkpoint& checkpoint, const std::string& name, int exponent) {
  Tensor& tensor = checkpoint.tensors.at(name);
  const Matrix values = tensor.read();
  tensor = Tensor::from_matrix(
      name, tensor.shape,
      Matrix::generate(values.format(), values.rows(), values.cols(),
                       [&](Index r, Index c) { return values.get(r, c) * power_of_two(exponent); }));
}

}  // namespace ulpgate
