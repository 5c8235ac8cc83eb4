#include "conformance/validate/equalization.h"

#include <numeric>

#include "conformance/validate/relation.h"
#include "files/quantized/quantization.h"

namespace ulpgate {
namespace {

using Factors = std::shared_ptr<const std::vector<float>>;

// A bias is scaled as the rows of its matrix are.
std::string get_matrix_name(const std::string& name) {
  return name.ends_with(".bias") ? name.substr(0, name.size() - 4) + "weight" : name;
}

class Equalizer {
 public:
  Equalizer(const Inspection& exported, const Tensors& source, const std::vector<std::string>& group)
      : exported_(exported), source_(source) {
    for (const std::string& name : group) row_factors_[exported.table.at(name).upstream_name];
  }

  Tensor equalize(const std::string& name) {
    return scale_source(name, get_row_factors(get_matrix_name(name)));
  }

 private:
  Tensor scale_source(const std::string& name, const Factors& rows) {
    const TensorSpec& spec = exported_.table.at(name);
    const Factors divisors = spec.upstream_name.empty() ? nullptr : get_row_factors(spec.upstream_name);
    return transform_tensor(source_.at(name), [=, width = count_elements(spec.shape) / spec.shape[0],
                                               offset = static_cast<float>(spec.implicit_offset)](
                                                  Index i, float value) {
      return (value + offset) * (rows ? (*rows)[i / width] : 1) / (divisors ? (*divisors)[i % width] : 1) -
             offset;
    });
  }

  // By least squares, which for a vector is the ratio. Null unless the tensor is upstream of another.
  Factors get_row_factors(const std::string& name) {
    const auto known = row_factors_.find(name);
    if (known == row_factors_.end()) return nullptr;
    if (known->second) return known->second;
    const TensorSpec& spec = exported_.table.at(name);
    const Tensor unscaled = scale_source(name, nullptr);
    const Index width = unscaled.size() / spec.shape[0];
    std::vector<float> factors;
    for (Index row = 0; row < spec.shape[0]; ++row) {
      const std::vector<float> actual =
          read_floats(exported_.checkpoint.tensors.at(name), get_block(row, width));
      double product = 0;
      double square = 0;
      for (Index i = 0; const float value : read_floats(unscaled, get_block(row, width))) {
        product += (actual[i++] + spec.implicit_offset) * (value + spec.implicit_offset);
        square += (value + spec.implicit_offset) * (value + spec.implicit_offset);
      }
      factors.push_back(square > 0 ? static_cast<float>(product / square) : 1);
    }
    return known->second = std::make_shared<std::vector<float>>(std::move(factors));
  }

  const Inspection& exported_;
  const Tensors& source_;
  std::map<std::string, Factors> row_factors_;
};

}  // namespace

std::map<std::string, std::vector<std::string>> list_equalization_groups(const Inspection& exported) {
  std::map<std::string, std::vector<std::string>> groups;
  for (const auto& [name, spec] : exported.table) {
    const TensorSpec* root = exported.find_spec(get_matrix_name(name));
    while (root != nullptr && !root->upstream_name.empty()) root = exported.find_spec(root->upstream_name);
    if (root != nullptr) groups[root->name].push_back(name);
  }
  std::erase_if(groups, [&](const auto& group) {
    return std::ranges::all_of(
        group.second, [&](const std::string& name) { return exported.table.at(name).upstream_name.empty(); });
  });
  return groups;
}

Tensors equalize_source(const Inspection& exported, const Tensors& source,
                        const std::vector<std::string>& group) {
  Equalizer equalizer(exported, source, group);
  Tensors equalized;
  for (const std::string& name : group) equalized[name] = equalizer.equalize(name);
  return equalized;
}

}  // namespace ulpgate
