#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "conformance/results/json.h"
#include "conformance/results/ranges.h"
#include "ulpgate/report.h"

// What the JSON results of all commands share. docs/formats.md describes them.
namespace ulpgate {

ResultJson make_result_header(std::string_view kind, Outcome outcome, const Provenance& provenance);
// The bits as hex, and the value as text, since JSON has no infinity or NaN.
ResultJson make_bits_json(Format format, double value);
ResultJson make_overflow_json(const std::optional<Overflow>& overflow);
ResultJson make_range_json(const StageRange& range);
inline ResultJson to_text_or_null(const std::string& text) {
  return text.empty() ? ResultJson() : ResultJson(text);
}

// A number that is not finite is written as null.
std::string to_text(const ResultJson& result);

}  // namespace ulpgate
