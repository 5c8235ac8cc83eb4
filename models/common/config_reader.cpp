#include "models/common/config_reader.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/text.h"

namespace ulpgate {
namespace {

bool is_integer_in(const Json& value, Index minimum, Index maximum) {
  const double number = value.is_number() ? value.get<double>() : kNaN;
  return number == std::floor(number) && number >= static_cast<double>(minimum) &&
         number <= static_cast<double>(maximum);
}

}  // namespace

const Json* ConfigReader::find(std::string_view field) const {
  const Json* value = checkpoint_.config.get();
  while (true) {
    const std::size_t dot = field.find('.');
    const auto member = value->find(std::string(field.substr(0, dot)));
    if (member == value->end() || member->is_null()) return nullptr;
    value = &*member;
    if (dot == std::string_view::npos) return value;
    field.remove_prefix(dot + 1);
  }
}

const Json* ConfigReader::require_field(std::string_view field) {
  const Json* value = find(field);
  require(value != nullptr, field, "is required, and must not be null, NaN or infinite", "config-missing");
  return value;
}

Index ConfigReader::read_integer(std::string_view field, Index minimum, Index maximum,
                                 std::optional<Index> fallback) {
  const Json* value = fallback ? find(field) : require_field(field);
  if (value != nullptr && is_integer_in(*value, minimum, maximum)) return value->get<Index>();
  require(value == nullptr, field, format_text("must be a whole number from {} to {}", minimum, maximum));
  return fallback.value_or(std::clamp<Index>(1, minimum, maximum));
}

double ConfigReader::read_number(std::string_view field, std::optional<double> fallback) {
  const Json* value = fallback ? find(field) : require_field(field);
  if (value != nullptr && value->is_number() &&
      std::abs(value->get<double>()) <= get_max_finite(Format::fp32)) {
    return value->get<double>();
  }
  require(value == nullptr, field, "must be a number that is finite in fp32");
  return fallback.value_or(1);
}

bool ConfigReader::read_flag(std::string_view field, std::optional<bool> fallback) {
  const Json* value = fallback ? find(field) : require_field(field);
  if (value != nullptr && value->is_boolean()) return value->get<bool>();
  require(value == nullptr, field, "must be true or false");
  return fallback.value_or(false);
}

std::string ConfigReader::read_choice(std::string_view field, std::initializer_list<std::string_view> choices,
                                      const char* rule) {
  const Json* value = require_field(field);
  // No temporary string is compared: GCC 16.2 then takes an equal one to be short, and overruns its buffer.
  const auto* text = value == nullptr ? nullptr : value->get_ptr<const std::string*>();
  if (text != nullptr && std::ranges::contains(choices, std::string_view(*text))) return *text;
  require(value == nullptr, field, format_text("must be \"{}\"", join(choices, "\" or \"")), rule);
  return std::string(*choices.begin());
}

std::vector<Index> ConfigReader::read_integers(std::string_view field, Index minimum, Index maximum) {
  const Json* list = require_field(field);
  const auto fits = [&](const Json& item) { return is_integer_in(item, minimum, maximum); };
  if (list != nullptr && list->is_array() && std::all_of(list->begin(), list->end(), fits)) {
    return list->get<std::vector<Index>>();
  }
  require(list == nullptr, field,
          format_text("must be a list of whole numbers from {} to {}", minimum, maximum));
  return {};
}

void ConfigReader::require(bool condition, std::string_view field, std::string_view constraint,
                           const char* rule) {
  const auto concerns_field = [&](const Problem& problem) { return problem.subject == field; };
  if (condition || std::any_of(problems_.begin(), problems_.end(), concerns_field)) return;
  const Json* value = find(field);
  problems_.push_back({rule, checkpoint_.config_file, std::string(field),
                       value == nullptr ? std::string(constraint)
                                        : format_text("is {}, but {}", format_excerpt(*value), constraint)});
}

}  // namespace ulpgate
