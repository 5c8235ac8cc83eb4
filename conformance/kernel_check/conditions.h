#pragma once

#include "conformance/kernel_check/trials.h"

namespace ulpgate {

struct TrialOutcome {
  std::string pattern;
  Index width;   // of a row or a head; K for a linear map
  Index length;  // of the longer of the tokens and the keys
  bool is_wrong;
};

// What sets the wrong trials apart from the others, such as "only where the width is not a multiple of 32".
std::vector<std::string> list_failure_conditions(std::span<const TrialOutcome> outcomes,
                                                 std::string_view width_name);

}  // namespace ulpgate
