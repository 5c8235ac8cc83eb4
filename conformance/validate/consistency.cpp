#include <nlohmann/json.hpp>
#include <ranges>

#include "conformance/validate/approximation.h"
#include "conformance/validate/inspection.h"
#include "conformance/validate/relation.h"
#include "files/gguf.h"

// The config, the tokenizer and the tensors must agree. For an architecture with no table of tensors, they
// are recognized by the names that Transformers and GGUF usually give them.
namespace ulpgate {
namespace {

struct LayerCountField {
  std::string_view name;
  std::string_view stack_word;  // that the stack's name must contain
};

constexpr auto kLayerCountFields = std::to_array<LayerCountField>({{"num_hidden_layers", ""},
                                                                   {"n_layer", ""},
                                                                   {"n_layers", ""},
                                                                   {"num_layers", ""},
                                                                   {"encoder_layers", "encoder"},
                                                                   {"decoder_layers", "decoder"},
                                                                   {"num_decoder_layers", "decoder"}});

// 0 unless it is a positive integer.
Index to_count(const Json& value) { return value.is_number_integer() && value > 0 ? value.get<Index>() : 0; }

class ConsistencyCheck {
 public:
  ConsistencyCheck(const Inspection& inspection, Problems& findings)
      : inspection_(inspection), checkpoint_(inspection.checkpoint), findings_(findings) {
    static const std::vector<std::string> patterns = {
        "*embed_tokens.weight",    "*word_embeddings.weight", "*wte.weight",
        "*embed_in.weight",        "*tok_embeddings.weight",  "*shared.weight",
        "*token_embedding.weight", "token_embd.weight",       "*.embeddings.weight"};
    for (const auto& [name, tensor] : checkpoint_.tensors) {
      if (tensor.shape.size() == 2 && matches_any(patterns, name)) embeddings_.push_back(&tensor);
    }
    for (const Tensor* embedding : embeddings_) row_count_ = std::max(row_count_, embedding->shape[0]);
  }

  void run() {
    const bool is_complete = checkpoint_.is_listed && checkpoint_.lost.empty();
    if (inspection_.table.empty() && is_complete) {
      check_layer_counts();
      check_vocabulary_size();
      check_head();
    }
    for (const auto& [name, spec] : inspection_.table) {
      if (checkpoint_.tensors.contains(name) && checkpoint_.tensors.contains(spec.tied_name))
        check_tied(checkpoint_.tensors.at(name), checkpoint_.tensors.at(spec.tied_name));
    }
    if (checkpoint_.gguf) return;
    if (row_count_ == 0) row_count_ = to_count(inspection_.get_field("vocab_size"));
    if (row_count_ > 0 && check_tokenizer_size()) check_token_ids();
  }

 private:
  void report(const char* rule, std::string subject, std::string message) const {
    findings_.push_back({rule, checkpoint_.config_file, std::move(subject), std::move(message)});
  }

  void check_layer_counts() const {
    static const std::vector<std::string> patterns = {"*layers", "*layer", "h",  "*.h",
                                                      "*blocks", "*block", "blk"};
    std::map<std::string, std::set<Index>> stacks;
    for (const std::string& name : std::views::keys(checkpoint_.tensors)) {
      const std::optional<LayerName> layer = split_layer_name(name);
      if (layer && matches_any(patterns, std::string(layer->stack)))
        stacks[std::string(layer->stack)].insert(layer->index);
    }
    if (checkpoint_.gguf)
      return check_layer_count("block_count", checkpoint_.gguf->get_parameter("block_count"), stacks);
    for (const auto& [field, word] : kLayerCountFields) {
      auto candidates = stacks;
      std::erase_if(candidates, [&](const auto& stack) { return !stack.first.contains(word); });
      check_layer_count(field, checkpoint_.config->value(field, Json()), candidates);
    }
  }

  // Some stack must have that many layers, or more for multi-token prediction. The nearest is blamed.
  void check_layer_count(std::string_view field, const Json& value,
                         const std::map<std::string, std::set<Index>>& stacks) const {
    constexpr Index kMaxLayerCount = 1 << 16;
    const Index count = std::min(to_count(value), kMaxLayerCount);
    if (count == 0 || stacks.empty()) return;
    const Index extra_count =
        std::min(kMaxLayerCount, to_count(inspection_.get_field("num_nextn_predict_layers")));
    std::string nearest;
    std::vector<Index> wrong_indices;
    for (const auto& [stack, indices] : stacks) {
      std::vector<Index> differing;
      std::ranges::set_symmetric_difference(indices, std::views::iota(Index{0}, count),
                                            std::back_inserter(differing));
      std::erase_if(differing, [&](Index index) { return index >= count && index < count + extra_count; });
      if (differing.empty()) return;
      if (nearest.empty() || differing.size() < wrong_indices.size())
        std::tie(nearest, wrong_indices) = std::pair(stack, differing);
    }
    // Layers may share their weights, or be grouped, so that far fewer or more are stored.
    const auto stored_count = std::ssize(stacks.at(nearest));
    const bool may_be_grouped = stored_count < count && count % stored_count == 0 && count > 2;
    if (may_be_grouped ||
        (2 * std::ssize(wrong_indices) > count && (stacks.size() > 1 || !inspection_.is_generative())))
      return;
    findings_.push_back({wrong_indices[0] < count ? "tensor-missing" : "tensor-unexpected", checkpoint_.path,
                         format_text("{}.{}", nearest, wrong_indices[0]),
                         format_text("{} is {}, but the layers are {}", field, count,
                                     format_ranges(std::ranges::to<std::vector>(stacks.at(nearest))))});
  }

  void check_vocabulary_size() const {
    const Index stated = to_count(inspection_.get_field("vocab_size"));
    // Some models add a few rows of padding in their code.
    const auto fits = [&](const Tensor* embedding) {
      constexpr Index kMaxPaddingRowCount = 256;
      const Index padding = embedding->shape[0] - stated;
      return padding == 0 || (padding > 0 && padding <= kMaxPaddingRowCount && embedding->shape[0] % 8 == 0 &&
                              stated > 16 * padding);
    };
    if (stated > 0 && !embeddings_.empty() && std::ranges::none_of(embeddings_, fits)) {
      report(
          "tensor-shape", "vocab_size",
          format_text("is {}, but {} has {} rows", stated, embeddings_[0]->name, embeddings_[0]->shape[0]));
    }
  }

  void check_head() const {
    if (embeddings_.size() != 1) return;
    const Tensor& embedding = *embeddings_[0];
    const Json is_tied = checkpoint_.config->value("tie_word_embeddings", Json());
    if (is_tied == true && checkpoint_.tensors.contains("lm_head.weight"))
      check_tied(checkpoint_.tensors.at("lm_head.weight"), embedding);
    const auto may_be_head = [&](const auto& entry) {
      return &entry.second != &embedding &&
             (entry.first.contains("head") || std::ranges::contains(entry.second.shape, row_count_));
    };
    if (is_tied == false &&
        format_excerpt(checkpoint_.config->value("architectures", Json())).contains("ForCausalLM") &&
        std::ranges::none_of(checkpoint_.tensors, may_be_head))
      report("tensor-missing", "lm_head.weight", "is missing, and tie_word_embeddings is false");
  }

  // Either may be the one that was quantized.
  void check_tied(const Tensor& head, const Tensor& embedding) const {
    if (!head.format() || !embedding.format() || head.shape != embedding.shape) return;
    if (are_equal_in_format(head, embedding, inspection_.dtype) ||
        (head.quantization && embedding.quantization) ||
        (head.quantization && measure_approximation(head, embedding)) ||
        (embedding.quantization && measure_approximation(embedding, head)))
      return;
    findings_.push_back(
        make_finding("tied-head-differs", head,
                     format_text("differs from {}, to which the config ties it", embedding.name)));
  }

  [[nodiscard]] bool check_tokenizer_size() const {
    if (!inspection_.vocabulary) return true;
    const auto& [last_id, last_token] = *inspection_.vocabulary->tokens.rbegin();
    if (last_id < row_count_) return true;
    findings_.push_back({"vocabulary-size", inspection_.vocabulary->file, "tokens",
                         format_text("{} has id {}, but the embedding has {} rows",
                                     format_excerpt(last_token.text), last_id, row_count_)});
    return false;
  }

  void check_token_ids() const {
    bool is_in_range = true;
    for (const auto& [file, config] : inspection_.config_files) {
      for (const std::string field :
           {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}) {
        // Iterating over a number gives that number.
        for (const Json& id : config->is_object() ? config->value(field, Json()) : Json()) {
          if (to_count(id) < row_count_) continue;
          is_in_range = false;
          findings_.push_back({"token-id", file, field,
                               format_text("is {}, but the embedding has {} rows", id.dump(), row_count_)});
        }
      }
    }
    // Generation would not stop where the tokenizer ends a text.
    const std::set<Index> end_ids = inspection_.list_end_ids();
    if (!inspection_.is_generative() || !is_in_range || end_ids.empty() || !inspection_.vocabulary) return;
    const std::optional<Index> id = inspection_.vocabulary->find_end_id();
    if (id && !end_ids.contains(*id)) {
      report("token-id", "eos_token_id",
             format_text("is {}, but the tokenizer ends a text with {}, which is {}", join(end_ids, " or "),
                         format_excerpt(inspection_.vocabulary->end_token), *id));
    }
  }

  const Inspection& inspection_;
  const Checkpoint& checkpoint_;
  Problems& findings_;
  std::vector<const Tensor*> embeddings_;
  Index row_count_ = 0;  // of the largest embedding
};

}  // namespace

bool is_layer_count_field(std::string_view field) {
  const std::string_view last_part = field.substr(field.rfind('.') + 1);
  return last_part == "block_count" ||
         std::ranges::contains(kLayerCountFields, last_part, &LayerCountField::name);
}

void check_consistency(const Inspection& inspection, Problems& findings) {
  ConsistencyCheck(inspection, findings).run();
}

}  // namespace ulpgate
