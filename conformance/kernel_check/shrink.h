#pragma once

#include "conformance/kernel_check/trials.h"

namespace ulpgate {

struct ShrunkCall {
  OperatorCall call;
  std::vector<std::string> conditions;  // such as "K = 32 passes and K = 33 fails"
};

// Cuts a failing call down along each of these dimensions, by bisection. `fails` is empty where the kernel
// rejects the call.
ShrunkCall shrink_call(OperatorCall call, std::span<const Dimension> dimensions, LengthRule rule,
                       const std::function<std::optional<bool>(const OperatorCall&)>& fails);

}  // namespace ulpgate
