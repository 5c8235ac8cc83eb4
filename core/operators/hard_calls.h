#pragma once

#include "core/operators/table.h"

namespace ulpgate {

// x and the weight of a linear map whose sums, rounded to `result`, show the pattern.
OperatorCall make_hard_linear(Pattern pattern, Format format, Format result, Index rows, Index outputs,
                              Index depth, Random& random);

// The hard inputs of the operator table's rows.
std::vector<OperatorCall> make_linear_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                            Random& random);
std::vector<OperatorCall> make_norm_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                          Random& random);
std::vector<OperatorCall> make_softmax_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                             Random& random);
std::vector<OperatorCall> make_attention_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                               Random& random);
std::vector<OperatorCall> make_rope_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                          Random& random);
std::vector<OperatorCall> make_recurrence_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                                Random& random);
std::vector<OperatorCall> make_row_calls(const OperatorSpec& spec, Format format, Pattern pattern,
                                         Random& random);

}  // namespace ulpgate
