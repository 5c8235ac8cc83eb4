#pragma once

#include "conformance/gate/check.h"
#include "conformance/gate/digests.h"

// The kinds of check that apply to every model. Each function appends to a list.
namespace ulpgate {

// Each operator on hard inputs, and each function of one 16-bit input on all of them.
void add_operator_checks(Checks& checks);

// Every value of every stage, also decoding, in chunks, and fused.
void add_whole_model_check(Checks& checks, const std::string& name, const CaseSource& source);
// The same check, given the reference's stages.
void compare_whole_model(CheckRun& run, const Case& test_case, const Tensors& expected);
// The fastest back end on the whole prompt, with the reference on a seeded sample of each stage.
void add_sampled_model_check(Checks& checks, const std::string& name, const CaseSource& source);
void add_digest_check(Checks& checks, const std::string& name, const CaseSource& source,
                      const CaseDigests& golden);

// An overflow is a property of the checkpoint and the prompt, not a fault of the kernels, so it is
// reported and fails nothing. The ranges are left in the run's result.
void track_overflow(CheckRun& run, const Case& test_case);
void add_overflow_check(Checks& checks, const std::string& name, const CaseSource& source);

// Each runs the checks above on a back end with one fault, and passes if they detect it.
void add_self_test_checks(Checks& checks);

}  // namespace ulpgate
