#include "reports/json_parts.h"

#include <cmath>

#include "core/text.h"

namespace ulpgate {
namespace {

ResultJson to_json_object(const std::vector<std::pair<std::string, std::string>>& pairs) {
  ResultJson object = ResultJson::object();
  for (const auto& [key, value] : pairs) object[key] = value;
  return object;
}

}  // namespace

ResultJson make_result_header(std::string_view kind, Outcome outcome, const Provenance& provenance) {
  return {{"format_version", kResultFormatVersion},
          {"kind", kind},
          {"verdict", get_name(outcome)},
          {"version", get_version()},
          {"command", to_text_or_null(provenance.command)},
          {"cpu_paths", provenance.cpu_paths},
          {"device", provenance.device ? ResultJson{{"name", provenance.device->name},
                                                    {"cpu_results", provenance.device->cpu_result_count}}
                                       : ResultJson()},
          {"seed", provenance.seed ? ResultJson(*provenance.seed) : ResultJson()},
          {"inputs", to_json_object(provenance.inputs)},
          {"input_digests", to_json_object(provenance.digests)}};
}

ResultJson make_bits_json(Format format, double value) {
  return {{"format", get_name(format)},
          {"bits", format_hex_bits(format, value)},
          {"value", format_text("{}", value)}};
}

ResultJson make_overflow_json(const std::optional<Overflow>& overflow) {
  if (!overflow) return {};
  return {{"stage", overflow->stage},
          {"token", overflow->token},
          {"channel", overflow->channel},
          {"value", std::isnan(overflow->value) ? "nan" : format_text("{:+}", overflow->value)}};
}

ResultJson make_range_json(const StageRange& range) {
  return {{"name", range.name},
          {"format", get_name(range.format)},
          {"values", range.count},
          {"largest", range.largest},
          {"headroom_bits", range.headroom_bits()},
          {"subnormals", range.subnormals},
          {"underflows", range.underflows},
          {"infinities", range.infinities},
          {"nans", range.nans}};
}

std::string to_text(const ResultJson& result) {
  return result.dump(2, ' ', true, ResultJson::error_handler_t::replace) + "\n";
}

}  // namespace ulpgate
