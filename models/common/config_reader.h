#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "files/checkpoint.h"

namespace ulpgate {

inline constexpr Index kMaxLayerCount = 1024;
inline constexpr Index kMaxWidth = Index{1} << 20;
inline constexpr Index kMaxVocabularySize = Index{1} << 24;

// Typed access to a checkpoint's config. A field that is missing or wrong adds one problem and reads
// as a harmless value, so that the caller can go on to find the rest. "a.b" is the field b of object a.
// A field with a fallback may be absent or null.
class ConfigReader {
 public:
  ConfigReader(const Checkpoint& checkpoint, Problems& problems)
      : checkpoint_(checkpoint), problems_(problems), initial_problem_count_(problems.size()) {}

  // Null if the field is absent or null.
  [[nodiscard]] const Json* find(std::string_view field) const;
  // The same, but that is a problem.
  const Json* require_field(std::string_view field);

  Index read_integer(std::string_view field, Index minimum, Index maximum,
                     std::optional<Index> fallback = {});
  // A number that is finite in fp32.
  double read_number(std::string_view field, std::optional<double> fallback = {});
  bool read_flag(std::string_view field, std::optional<bool> fallback = {});
  // One of the choices.
  std::string read_choice(std::string_view field, std::initializer_list<std::string_view> choices,
                          const char* rule = "config-value");
  std::vector<Index> read_integers(std::string_view field, Index minimum, Index maximum);

  // Adds a problem unless the condition holds, or the field already has one.
  void require(bool condition, std::string_view field, std::string_view constraint,
               const char* rule = "config-value");
  // False once a problem has been added: rules that relate fields would then judge fallbacks.
  [[nodiscard]] bool is_valid() const { return problems_.size() == initial_problem_count_; }

 private:
  const Checkpoint& checkpoint_;
  Problems& problems_;
  std::size_t initial_problem_count_;
};

}  // namespace ulpgate
