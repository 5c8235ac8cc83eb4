#pragma once

#include "core/operators.h"

// Both products of attention as calls to an implementation's linear map: the query heads that share
// keys are the rows of one matrix, and the keys, or the transposed values, are the weights.
namespace ulpgate {

Matrix query_key_by_linear(const Operators& operators, Format format, const Matrix& q, const Matrix& k,
                           const Attention& attention);
Matrix context_by_linear(const Operators& operators, Format format, const Matrix& probs, const Matrix& v,
                         const Attention& attention);

}  // namespace ulpgate
