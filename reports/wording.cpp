#include "reports/wording.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/text.h"

namespace ulpgate {

std::string sanitize_text(std::string_view text) {
  const auto is_plain = [](unsigned char c) { return c >= 0x20 && c < 0x7f; };
  if (std::all_of(text.begin(), text.end(), is_plain)) return std::string(text);
  const auto valid = nlohmann::json::parse(
                         nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace))
                         .get<std::string>();
  std::string result;
  for (std::size_t i = 0; i < valid.size(); ++i) {
    const auto byte = static_cast<unsigned char>(valid[i]);
    const bool is_c1_control = byte == 0xc2 && static_cast<unsigned char>(valid[i + 1]) < 0xa0;
    if (is_c1_control || byte < 0x20 || byte == 0x7f) {
      result += format_text("\\x{:02x}", is_c1_control ? static_cast<unsigned char>(valid[++i]) : byte);
    } else if (valid.compare(i, 3, "\xef\xbf\xbe") == 0 || valid.compare(i, 3, "\xef\xbf\xbf") == 0) {
      // XML forbids U+FFFE and U+FFFF.
      result += valid[i + 2] == '\xbe' ? "\\ufffe" : "\\uffff";
      i += 2;
    } else {
      result += valid[i];
    }
  }
  return result;
}

std::string escape_markup(std::string_view text) {
  std::string result;
  for (const char letter : sanitize_text(text)) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    result += is_markup ? format_text("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return result;
}

std::string describe(const DeviceUsage& device) {
  return format_text("{}, which left {} to the CPU", device.name,
                     format_count(device.cpu_result_count, "result"));
}

}  // namespace ulpgate
