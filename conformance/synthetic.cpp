#include "conformance/synthetic.h"

#include <nlohmann/json.hpp>
#include <ranges>

#include "core/float_environment.h"
#include "core/parallel.h"
#include "core/random.h"
#include "core/text.h"

namespace ulpgate {
namespace {

Tensor make_seeded_tensor(const TensorSpec& spec, std::uint64_t seed) {
  const auto generate = [spec, stream = Random(seed, spec.name)](Range elements) {
    Matrix values(spec.published, 1, elements.size());
    parallel_for(elements.size(), 1 << 16, [&](Range part) {
      Random random = stream;
      random.skip(elements.begin + part.begin);
      for (Index i = part.begin; i < part.end; ++i)
        values.set(0, i, spec.mean + spec.deviation * random.normal());
    });
    return values;
  };
  return Tensor::from_generator(spec.name, spec.shape, spec.published, generate);
}

std::vector<Preset> list_presets() {
  return list_families() | std::views::transform(&Family::list_presets) | std::views::join |
         std::ranges::to<std::vector>();
}

}  // namespace

Checkpoint make_synthetic_checkpoint(const std::string& name, const Json& config, std::uint64_t seed,
                                     std::optional<Format> stored_format) {
  const DefaultFloatEnvironment environment;
  Checkpoint checkpoint;
  checkpoint.path = checkpoint.config_file = name;
  checkpoint.config = std::make_shared<Json>(config);
  checkpoint.is_listed = true;
  const Family* family = find_family(checkpoint);
  if (family == nullptr) fail("{}: model_type: is unknown", name);

  Problems problems;
  for (TensorSpec spec : family->read_inventory(checkpoint, {}, problems).tensors) {
    spec.published = stored_format.value_or(spec.published);
    if (spec.is_required) checkpoint.tensors[spec.name] = make_seeded_tensor(spec, seed);
  }
  fail_on_first(problems);
  return checkpoint;
}

std::vector<std::string> list_preset_names() {
  return list_presets() | std::views::transform(&Preset::name) | std::ranges::to<std::vector>();
}

Json make_preset_config(const std::string& name, Index layer_count) {
  return list_presets()[find_name_index("model", name, list_preset_names())].make_config(layer_count);
}

}  // namespace ulpgate
