#pragma once

#include <optional>

#include "conformance/results/predictions.h"
#include "conformance/results/ranges.h"
#include "core/error.h"
#include "ulpgate/report.h"

namespace ulpgate {

enum class Severity : std::uint8_t { error, warning };

constexpr std::string_view get_name(Severity severity) {
  return severity == Severity::error ? "error" : "warning";
}

// Users' scripts depend on the names, so they never change.
struct Rule {
  std::string_view name;
  Severity severity;
  std::string_view advice;
  bool is_superseded_by_source = false;  // it guesses what a comparison with the source decides
};

// How an exported tensor's values follow from its source's.
enum class Relation : std::uint8_t {
  identical,
  cast,
  truncated,
  scaled,
  folded,
  quantized,
  equalized,
  different,
  unchecked
};

inline constexpr std::array<std::string_view, 9> kRelationNames = {
    "identical", "cast", "truncated", "scaled", "folded", "quantized", "equalized", "different", "unchecked"};

constexpr std::string_view get_name(Relation relation) {
  return kRelationNames[std::to_underlying(relation)];
}

struct TensorRelation {
  Relation relation = Relation::unchecked;
  int exponent = 0;                 // the export is the source times 2^exponent
  std::optional<Format> cast = {};  // the format that the source was rounded to
  double relative_error = 0;        // RMS, if quantized or different
  std::string detail = {};          // if different, where
};

struct Validation {
  Provenance provenance;
  std::string architecture;  // empty if it is not one that ulpgate knows
  Index tensors = 0;
  Index values_scanned = 0;
  std::vector<Rule> rules;  // all that a finding can name, in the order of the report
  Problems findings;
  std::vector<std::string> unchecked;                             // in words
  std::vector<std::string> gaps;                                  // why it cannot pass, though nothing failed
  bool is_strict = false;                                         // a warning fails too
  std::vector<std::pair<std::string, TensorRelation>> relations;  // to the source
  std::optional<Ranges> ranges;                                   // of the forward pass
  std::optional<PredictionDrift> drift;                           // from the source's logits

  [[nodiscard]] const Rule& get_rule(const Problem& finding) const;
  [[nodiscard]] Index count_findings(Severity severity) const;
  [[nodiscard]] Outcome get_outcome() const;
};

}  // namespace ulpgate
