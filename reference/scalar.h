#pragma once

#include "core/operators.h"

namespace ulpgate::reference {

// op(a) or op(a, b), correctly rounded.
double evaluate(Scalar op, Format format, double a, double b = 0);

}  // namespace ulpgate::reference
