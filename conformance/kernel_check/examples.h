#pragma once

#include "ulpgate/operators.h"

namespace ulpgate {

// Calls whose widths and head sizes stand in for a user's own: those of real models, and sizes around those
// of vectors and tiles. They have no optional input, and no values that mean anything.
std::vector<OperatorCall> make_builtin_examples(const std::string& name, Format format,
                                                const OperatorOptions& options);

// The call with its last optional inputs removed, or constant ones added.
OperatorCall with_input_count(OperatorCall call, std::size_t input_count);

// The inputs that a kernel is taken to have unless it says otherwise: the required ones, and a norm's
// parameters.
std::size_t count_usual_inputs(const std::string& name);

}  // namespace ulpgate
