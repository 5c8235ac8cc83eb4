#include "ulpgate/format.h"

#include "core/text.h"

namespace ulpgate {

std::string format_hex_bits(Format format, double value) {
  return format_text("0x{:0{}x}", encode(format, value), 2 * get_storage(format).byte_count);
}

std::string describe_bits(Format format, double value) {
  return format_text("{} ({:.9g})", format_hex_bits(format, value), value);
}

}  // namespace ulpgate
