#pragma once

#include <string>

#include "ulpgate/report.h"

namespace ulpgate {

// The names of a page's series, in the order in which they took their colours.
using Palette = std::vector<std::string>;

std::string to_svg(const Plot& plot, Palette& palette);
std::string to_svg(const HeatMap& map);

}  // namespace ulpgate
