#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>

#include "conformance/validate/approximation.h"
#include "conformance/validate/difference.h"
#include "conformance/validate/equalization.h"
#include "conformance/validate/pairing.h"
#include "conformance/validate/relation.h"
#include "files/quantized/quantization.h"
#include "kernels/rounding.h"

// An export's tensors against its source's.
namespace ulpgate {
namespace {

Shape squeeze(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

bool has_same_bytes(const Tensor& a, const Tensor& b) {
  bool is_same = a.dtype == b.dtype;
  for_each_block({0, a.bytes()}, 1 << 22, [&](Range bytes) {
    is_same = is_same && std::ranges::equal(a.fetch(bytes).span, b.fetch(bytes).span);
  });
  return is_same;
}

bool is_integer(const Tensor& tensor) {
  return !tensor.quantization && tensor.dtype.find_first_of("IU") == 0;
}

class SourceComparison {
 public:
  SourceComparison(const Inspection& exported, const Inspection& source, Validation& result)
      : exported_(exported),
        source_(source),
        tensors_(exported.checkpoint.tensors),
        result_(result),
        pairing_(pair_tensors(exported, source)) {}

  void run(const Progress& progress) {
    for (const auto& [name, original] : pairing_.counterparts) {
      progress("comparing " + name,
               static_cast<double>(relations_.size()) / static_cast<double>(tensors_.size()));
      relations_[name] = relate_pair(name, tensors_.at(name), original);
    }
    const auto may_be_equalized = [](const Tensor& tensor) {
      return tensor.quantization && !tensor.quantization->method.empty() &&
             tensor.quantization->method != "bitsandbytes";
    };
    if (std::ranges::any_of(std::views::values(tensors_), may_be_equalized)) {
      for (const auto& [root, group] : list_equalization_groups(exported_)) try_equalization(root, group);
    }
    remove_explained_findings();
    describe_differences();
    for (const auto& [name, relation] : relations_) judge_relation(name, tensors_.at(name), relation);
    report_unpaired();
    compare_auxiliary_tensors();
    count_uncompared();
    result_.relations.assign_range(relations_);
  }

 private:
  void report(const char* rule, const Tensor& tensor, std::string message) const {
    result_.findings.push_back(make_finding(rule, tensor, std::move(message)));
  }

  [[nodiscard]] TensorRelation relate_pair(const std::string& name, const Tensor& tensor,
                                           const Tensor& original) const {
    const auto differ = [](std::string detail) {
      return TensorRelation{.relation = Relation::different, .detail = std::move(detail)};
    };
    if (is_undecodable(tensor) || is_undecodable(original)) return {};
    if (squeeze(tensor.shape) != squeeze(original.shape)) {
      const bool is_transposed = std::ranges::equal(tensor.shape, std::views::reverse(original.shape));
      return differ(format_text("has shape {}, but the source has {}{}", describe(tensor.shape),
                                describe(original.shape), is_transposed ? ": it is transposed" : ""));
    }
    if (!tensor.format() || !original.format()) {
      if (has_same_bytes(tensor, original) ||
          (is_integer(tensor) && is_integer(original) && tensor.read_integers() == original.read_integers()))
        return {Relation::identical};
      // Integers may be the codes of a quantization that ulpgate does not know.
      if (tensor.dtype != original.dtype && tensors_.contains(name) &&
          (is_derived_buffer(tensors_, name) ||
           !get_quantization_settings(*exported_.checkpoint.config).is_null()))
        return {};
      return differ(tensor.dtype == original.dtype
                        ? "has other bytes than the source"
                        : format_text("has dtype {}, but the source has {}", tensor.dtype, original.dtype));
    }
    if (source_.has_folded_scales && !exported_.has_folded_scales && exported_.read_scale(name))
      return relate(original, tensor, exported_.read_scale(name));
    const double offset = source_.get_implicit_offset(name) - exported_.get_implicit_offset(name);
    if (offset == 0) return relate(tensor, original, source_.read_scale(name));
    // A converter adds the offset in fp32 or in the source's format.
    const Tensor& stored = offset > 0 ? original : tensor;
    for (const Format format : {Format::fp32, *stored.format()}) {
      const Tensor sum = transform_tensor(stored, [=](Index, float value) {
        return static_cast<float>(
            kernels::round_nearest(std::min(format, Format::fp32), value + std::abs(offset)));
      });
      if (relate(offset > 0 ? tensor : original, sum).relation == Relation::identical)
        return {Relation::folded};
    }
    return {Relation::different};
  }

  // The source's tensor as the export's format would store it.
  [[nodiscard]] Tensor get_expected(const std::string& name) const {
    if (equalized_.contains(name)) return equalized_.at(name);
    const Tensor& original = pairing_.counterparts.at(name);
    const double offset = source_.get_implicit_offset(name) - exported_.get_implicit_offset(name);
    const double factor =
        std::ldexp(1.0, source_.get_stored_halving_count(name) - exported_.get_stored_halving_count(name));
    if (offset == 0 && factor == 1) return original;
    return transform_tensor(original,
                            [=](Index, float value) { return static_cast<float>(factor * value + offset); });
  }

  [[nodiscard]] bool differs(const std::string& name) const {
    return relations_.at(name).relation == Relation::different || relations_.at(name).exponent != 0;
  }

  // Equalization is accepted if it leaves fewer tensors unexplained, and a matrix that reads a changed
  // vector is nearer its source for it.
  void try_equalization(const std::string& root, const std::vector<std::string>& group) {
    const auto is_comparable = [&](const std::string& name) {
      const Shape& shape = exported_.table.at(name).shape;
      return relations_.contains(name) && tensors_.at(name).format() && tensors_.at(name).shape == shape &&
             pairing_.counterparts.at(name).format() && pairing_.counterparts.at(name).shape == shape;
    };
    if (!std::ranges::all_of(group, is_comparable)) return;
    const auto differing_count =
        std::ranges::count_if(group, std::bind_front(&SourceComparison::differs, this));
    if (differing_count == 0) return;
    Tensors expected = equalize_source(exported_, pairing_.counterparts, group);
    std::map<std::string, TensorRelation> found;
    Index unexplained_count = 0;
    bool is_root_explained = !differs(root);
    for (const std::string& name : group) {
      const std::optional<double> error = measure_approximation(tensors_.at(name), expected.at(name));
      unexplained_count += error ? 0 : 1;
      found[name] = {error ? Relation::equalized : Relation::different, 0, {}, error.value_or(0)};
      if (exported_.table.at(name).upstream_name == root && error &&
          (differs(name) || *error < relations_.at(name).relative_error))
        is_root_explained = true;
    }
    if (!is_root_explained || unexplained_count >= differing_count) return;
    for (const auto& [name, relation] : found) relations_[name] = relation;
    equalized_.merge(expected);
  }

  // What the source shares is not the export's fault; nor do tensors that follow the source break the config.
  void remove_explained_findings() const {
    std::set<std::string> faithful;
    for (const auto& [name, relation] : relations_) {
      if (relation.relation != Relation::different && relation.relation != Relation::unchecked)
        faithful.insert(tensors_.at(name).name);
    }
    const bool is_config_changed = std::ranges::contains(result_.findings, "config-changed", &Problem::rule);
    std::erase_if(result_.findings, [&](const Problem& finding) {
      if (finding.rule.starts_with("all-zero")) return faithful.contains(finding.subject);
      if (finding.rule == "tensor-missing")
        return is_config_changed && !source_.checkpoint.tensors.contains(finding.subject);
      return is_config_changed && (finding.rule == "tensor-shape" || finding.rule == "tensor-unexpected") &&
             faithful.contains(finding.subject);
    });
  }

  [[nodiscard]] bool has_reported_parameter(const Tensor& tensor) const {
    return tensor.quantization &&
           std::ranges::any_of(tensor.quantization->parameters, [&](const Tensor& parameter) {
             return std::ranges::contains(result_.findings, parameter.name, &Problem::subject);
           });
  }

  void describe_differences() {
    constexpr std::size_t kMaxExplainedCount = 100;
    std::vector<std::string> names;
    for (const auto& [name, relation] : relations_) {
      if (relation.relation != Relation::different) continue;
      if (has_reported_parameter(tensors_.at(name))) reported_elsewhere_.insert(name);
      if (relation.detail.empty()) names.push_back(name);
    }
    std::map<std::string, std::string> origins;
    for (const auto& [index, name] : std::views::enumerate(names)) {
      const Tensor& tensor = tensors_.at(name);
      const bool is_explained = std::cmp_less(index, kMaxExplainedCount) || pairing_.guessed.contains(name);
      const Difference difference = describe_difference(tensor, get_expected(name), is_explained);
      TensorRelation& relation = relations_.at(name);
      relation.relative_error = difference.relative_error;
      relation.detail = difference.description;
      // An unknown converter may transform a tensor on purpose.
      if (difference.is_transformation && pairing_.guessed.contains(name))
        relation.relation = Relation::unchecked;
      if (difference.is_transformation || !is_explained) continue;
      if (const std::string origin = find_origin(name); !origin.empty()) {
        origins[name] = origin;
        relation.detail = "has the values of the source's " + pairing_.counterparts.at(origin).name;
      }
    }
    for (const auto& [name, origin] : origins) {
      if (origin > name || !origins.contains(origin) || origins.at(origin) != name) continue;
      relations_.at(name).detail += ": the two are swapped";
      reported_elsewhere_.insert(origin);
    }
  }

  // Another tensor whose values this one has; empty if there is none.
  [[nodiscard]] std::string find_origin(const std::string& name) const {
    const Tensor& tensor = tensors_.at(name);
    for (const auto& [other, original] : pairing_.counterparts) {
      if (other != name && original.format() && original.shape == tensor.shape && tensor.size() > 1 &&
          measure_approximation(tensor, original).value_or(1) < 0.5)
        return other;
    }
    return "";
  }

  void judge_relation(const std::string& name, const Tensor& tensor, const TensorRelation& found) const {
    const Relation relation = found.relation;
    if (relation == Relation::unchecked || reported_elsewhere_.contains(name)) return;
    if (relation == Relation::different) {
      const auto original = pairing_.counterparts.find(name);
      const bool is_reversed =
          !tensor.quantization && original != pairing_.counterparts.end() && original->second.quantization;
      return report(
          "source-differs", tensor,
          (is_reversed ? "only the source is quantized, so the two may be exchanged; " : "") + found.detail);
    }
    if (source_.get_implicit_offset(name) != exported_.get_implicit_offset(name)) return;
    if (relation == Relation::truncated)
      return report("source-truncated", tensor,
                    format_text("is the source's tensor cut to {}, not rounded", tensor.dtype));

    const std::optional<double> scale = (exported_.has_folded_scales ? source_ : exported_).read_scale(name);
    const bool needs_fold = exported_.has_folded_scales != source_.has_folded_scales && scale;
    // A scale that is a power of two, 1 included, folds as a mere scaling does.
    if (needs_fold && (relation == Relation::folded ||
                       kernels::round_nearest(Format::bf16, *scale) == std::ldexp(1.0, found.exponent)))
      return;
    if (needs_fold)
      return report("fold-mismatch", tensor, "has lost its scale, which was dropped but not folded in");
    if (relation == Relation::folded)
      return report("fold-mismatch", tensor,
                    "has its scale folded in, and the scale is still there to be applied again");

    const int expected = source_.get_stored_halving_count(name) - exported_.get_stored_halving_count(name);
    if (found.exponent != expected) {
      const int by_inference = expected - exported_.get_halving_count(name);
      const bool is_after_inference =
          found.exponent == by_inference || found.exponent == expected - source_.get_halving_count(name);
      if (is_after_inference)
        return report("saved-after-inference", tensor,
                      format_text("is already divided by {}, and would be divided twice",
                                  std::ldexp(1.0, expected - found.exponent)));
      return report("source-scaled", tensor,
                    format_text("is the source's tensor times 2^{}{}", found.exponent,
                                expected == 0 ? "" : format_text(", where its format needs 2^{}", expected)));
    }

    // llama.cpp runs each tensor in the format that it is stored in.
    const std::optional<Format> loaded =
        exported_.checkpoint.gguf ? std::nullopt : exported_.get_load_format(name);
    if (!found.cast || !loaded || are_equal_in_format(tensor, pairing_.counterparts.at(name), *loaded))
      return;
    report(get_value_set(*found.cast).precision < get_value_set(*loaded).precision ? "downcast"
                                                                                   : "cast-loses-bits",
           tensor,
           format_text("was rounded to {}, which changes the values that a run in {} loads",
                       get_name(*found.cast), get_name(exported_.dtype)));
  }

  void report_unpaired() const {
    std::set<std::string> missing = pairing_.only_in_source;
    // A tensor that the model needs, or that a damaged file lost, has been reported already.
    std::erase_if(missing, [&](const std::string& name) {
      return exported_.checkpoint.lost.contains(name) || exported_.get_load_format(name);
    });
    if (pairing_.is_across_formats || has_unknown_quantization()) {
      if (const auto count = std::ssize(pairing_.only_exported) + std::ssize(missing); count > 0) {
        result_.gaps.push_back(
            format_text("{} could not be paired with the source's, such as {}", format_count(count, "tensor"),
                        missing.empty() ? *pairing_.only_exported.begin() : *missing.begin()));
      }
      return;
    }
    for (const std::string& name : pairing_.only_exported) {
      if (exported_.table.empty() || exported_.table.contains(name))
        report("source-tensor-absent", tensors_.at(name), "is not in the source");
    }
    for (const std::string& name : missing)
      result_.findings.push_back(
          {"source-tensor-missing", exported_.checkpoint.path, name, "is in the source, but not here"});
  }

  // Its tensors are then codes and scales, under names of its own.
  [[nodiscard]] bool has_unknown_quantization() const {
    return exported_.table.empty() && !get_quantization_settings(*exported_.checkpoint.config).is_null() &&
           std::ranges::none_of(std::views::values(tensors_),
                                [](const Tensor& tensor) { return tensor.quantization && tensor.format(); });
  }

  void compare_auxiliary_tensors() const {
    for (const auto& [name, tensor] : exported_.checkpoint.auxiliary) {
      const auto original = source_.checkpoint.auxiliary.find(name);
      if (original == source_.checkpoint.auxiliary.end()) continue;
      const TensorRelation relation = relate_pair(name, tensor, original->second);
      if (relation.relation != Relation::different && relation.exponent == 0) continue;
      report("source-differs", tensor,
             relation.detail.empty() ? describe_difference(tensor, original->second, true).description
                                     : relation.detail);
    }
  }

  void count_uncompared() const {
    Index balance = 0;  // compared values, less the others
    std::string transformed;
    for (const auto& [name, relation] : relations_) {
      const Index size = std::max(tensors_.at(name).size(), pairing_.counterparts.at(name).size());
      balance += relation.relation == Relation::unchecked ? -size : size;
      if (relation.relation == Relation::unchecked && !relation.detail.empty())
        transformed = format_text("{} {}", name, relation.detail);
    }
    if (!transformed.empty())
      result_.gaps.push_back(format_text("{}, which its converter may intend", transformed));
    if (balance <= 0 && result_.gaps.empty())
      result_.gaps.emplace_back("most values could not be compared with the source's");
  }

  const Inspection& exported_;
  const Inspection& source_;
  const Tensors& tensors_;
  Validation& result_;
  Pairing pairing_;
  std::map<std::string, TensorRelation> relations_;
  Tensors equalized_;
  std::set<std::string> reported_elsewhere_;
};

}  // namespace

void compare_tensors(const Inspection& exported, const Inspection& source, const Progress& progress,
                     Validation& result) {
  SourceComparison(exported, source, result).run(progress);
}

}  // namespace ulpgate
