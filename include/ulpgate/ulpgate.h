#pragma once

// The C++ library, which docs/gating-a-kernel.md describes.

#include "ulpgate/backends.h"   // Kernels, Reference
#include "ulpgate/formula.h"    // Expr, Rounding
#include "ulpgate/judge.h"      // judge_call, judge_formula, check_kernel
#include "ulpgate/matrix.h"     // Matrix, Format
#include "ulpgate/operators.h"  // OperatorCall, run_operator
#include "ulpgate/report.h"     // to_document, to_terminal, to_json
