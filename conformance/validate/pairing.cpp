#include "conformance/validate/pairing.h"

#include <nlohmann/json.hpp>
#include <ranges>

#include "conformance/validate/relation.h"
#include "files/gguf.h"

namespace ulpgate {
namespace {

// A name as from_pretrained matches it: with or without the base model's prefix, and with old names replaced.
std::string normalize_name(std::string name, const std::string& model_type) {
  constexpr auto kBasePrefixes =
      std::to_array<std::string_view>({"model", "transformer", "backbone", "bert", "roberta", "vit"});
  const std::string prefix = name.substr(0, name.find('.'));
  if (prefix != name && (std::ranges::contains(kBasePrefixes, prefix) ||
                         model_type.starts_with(prefix + "_") || model_type == prefix))
    name.erase(0, prefix.size() + 1);
  for (const auto& [old_suffix, suffix] :
       {std::pair<std::string_view, const char*>("LayerNorm.gamma", "LayerNorm.weight"),
        {"LayerNorm.beta", "LayerNorm.bias"},
        {".weight_g", ".parametrizations.weight.original0"},
        {".weight_v", ".parametrizations.weight.original1"}}) {
    if (name.ends_with(old_suffix)) name.replace(name.size() - old_suffix.size(), old_suffix.size(), suffix);
  }
  return name;
}

bool may_be_tied(const std::string& name) {
  static const std::vector<std::string> patterns = {
      "*embed*", "*embd*", "*head*", "*wte*", "*shared*", "*predictions*", "*proj_out*", "output.weight"};
  return matches_any(patterns, name);
}

class Pairer {
 public:
  Pairer(const Inspection& exported, const Inspection& source)
      : exported_(exported),
        source_(source),
        tensors_(exported.checkpoint.tensors),
        originals_(source.checkpoint.tensors) {
    pairing_.only_exported = std::ranges::to<std::set<std::string>>(std::views::keys(tensors_));
    pairing_.only_in_source = std::ranges::to<std::set<std::string>>(std::views::keys(originals_));
    pairing_.is_across_formats = (exported.is_unconverted() || source.is_unconverted()) &&
                                 !(exported.is_unconverted() && source.is_unconverted());
  }

  Pairing pair() && {
    pair_by_key([](const std::string& name, const Tensor&) { return name; }, false);
    if (exported_.table.empty() && !pairing_.is_across_formats) {
      const Json type = exported_.checkpoint.config->value("model_type", Json());
      pair_by_key(
          [&](const std::string& name, const Tensor&) {
            return normalize_name(name, type.is_string() ? type.get<std::string>() : "");
          },
          false);
    }
    if (pairing_.is_across_formats) {
      pair_by_key([](const std::string&, const Tensor& tensor) { return tensor.name; }, false);
      // GGUF's names for norms mean different things in different architectures.
      pair_by_key(
          [](const std::string& name, const Tensor& tensor) {
            const std::string mapped = tensor.shape.size() == 2 ? map_gguf_decoder_name(name) : "";
            return mapped.empty() ? name : mapped;
          },
          true);
      pair_by_value();
    }
    pair_tied_tensors();
    std::erase_if(pairing_.only_exported,
                  [&](const std::string& name) { return is_optional(exported_, source_, name); });
    std::erase_if(pairing_.only_in_source,
                  [&](const std::string& name) { return is_optional(source_, exported_, name); });
    return std::move(pairing_);
  }

 private:
  void add_pair(const std::string& name, const std::string& source_name, bool is_guess) {
    pairing_.counterparts[name] = originals_.at(source_name);
    if (is_guess) pairing_.guessed.insert(name);
    pairing_.only_in_source.erase(source_name);
    pairing_.only_exported.erase(name);
  }

  void pair_by_key(const std::function<std::string(const std::string&, const Tensor&)>& get_key,
                   bool is_guess) {
    std::map<std::string, std::string> source_names;
    for (const std::string& name : pairing_.only_in_source)
      source_names[get_key(name, originals_.at(name))] = name;
    for (const std::string& name : auto(pairing_.only_exported)) {
      if (auto match = source_names.extract(get_key(name, tensors_.at(name))))
        add_pair(name, match.mapped(), is_guess);
    }
  }

  static bool is_export_of(const Tensor& tensor, const Tensor& original) {
    if (!tensor.format() || !original.format() || tensor.size() != original.size()) return false;
    const TensorRelation found = relate(tensor, original);
    return found.exponent == 0 && found.relation != Relation::different &&
           found.relation != Relation::truncated;
  }

  // Among the tensors of the same layer.
  void pair_by_value() {
    const auto get_key = [](const std::string& name, const Tensor& tensor) {
      return std::pair(split_layer_name(name).transform([](const LayerName& layer) { return layer.index; }),
                       tensor.size());
    };
    std::map<decltype(get_key("", {})), std::set<std::string>> candidates;
    for (const std::string& name : pairing_.only_in_source)
      candidates[get_key(name, originals_.at(name))].insert(name);
    for (const std::string& name : auto(pairing_.only_exported)) {
      std::set<std::string>& others = candidates[get_key(name, tensors_.at(name))];
      const auto match = std::ranges::find_if(others, [&](const std::string& other) {
        return is_export_of(tensors_.at(name), originals_.at(other));
      });
      if (match != others.end()) add_pair(name, others.extract(match).value(), true);
    }
  }

  // One side may store a copy of the embedding that the other leaves to tying.
  void pair_tied_tensors() {
    for (const std::string& name : auto(pairing_.only_exported)) {
      const TensorSpec* spec = source_.find_spec(name);
      if (spec != nullptr && originals_.contains(spec->tied_name)) {
        add_pair(name, spec->tied_name, false);
      } else if (const std::string* twin =
                     source_.table.empty() ? find_twin(tensors_.at(name), name) : nullptr) {
        add_pair(name, *twin, false);
      }
    }
    std::erase_if(pairing_.only_in_source, [&](const std::string& name) {
      return exported_.checkpoint.config->value("tie_word_embeddings", Json()) != false &&
             find_twin(originals_.at(name), name) != nullptr;
    });
  }

  // A paired tensor of the source that has the same values.
  [[nodiscard]] const std::string* find_twin(const Tensor& tensor, const std::string& name) const {
    if (!may_be_tied(name)) return nullptr;
    for (const auto& [other, original] : originals_) {
      if (other != name && may_be_tied(other) && !pairing_.only_in_source.contains(other) &&
          tensor.shape == original.shape && is_export_of(tensor, original))
        return &other;
    }
    return nullptr;
  }

  // Buffers, spare tensors, and scales that the other side has folded in.
  static bool is_optional(const Inspection& owner, const Inspection& other, const std::string& name) {
    const TensorSpec* spec = owner.find_spec(name);
    return is_derived_buffer(owner.checkpoint.tensors, name) ||
           (other.has_folded_scales && owner.is_scale(name)) ||
           (spec != nullptr && !spec->is_required && spec->tied_name.empty());
  }

  const Inspection& exported_;
  const Inspection& source_;
  const Tensors& tensors_;
  const Tensors& originals_;
  Pairing pairing_;
};

}  // namespace

Pairing pair_tensors(const Inspection& exported, const Inspection& source) {
  return Pairer(exported, source).pair();
}

}  // namespace ulpgate
