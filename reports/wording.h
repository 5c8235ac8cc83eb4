#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/text.h"
#include "ulpgate/report.h"

namespace ulpgate {

// Valid UTF-8 with no control character, so that nothing in it can act on a terminal or break XML.
std::string sanitize_text(std::string_view text);
// The same, with the characters of HTML and XML markup escaped.
std::string escape_markup(std::string_view text);

std::string describe(const DeviceUsage& device);

}  // namespace ulpgate
