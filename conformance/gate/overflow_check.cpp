#include "conformance/gate/checks.h"
#include "conformance/range_tracker.h"

namespace ulpgate {

void track_overflow(CheckRun& run, const Case& test_case) {
  const Model model = test_case.load_model();
  const Ranges& ranges =
      run.result.ranges.emplace(track_ranges(model, test_case.tokens, run.get_fastest(), run.progress));
  run.result.summary = format_text("in {}, {}", get_name(model.dtype), describe(ranges));
  run.add_metric("least headroom, in bits", ranges.tightest().headroom_bits());
  for (const Stage& stage : model.stages) {
    const bool is_complete = stage.formula->has_key_axis() || stage.formula->is<op::Loss>() ||
                             ranges.stages[stage.index].count ==
                                 count_elements(stage.get_traced_shape(std::ssize(test_case.tokens)));
    run.expect(is_complete, "the tracker missed values of {}", stage.name);
  }
}

void add_overflow_check(Checks& checks, const std::string& name, const CaseSource& source) {
  checks.push_back(
      {"proof/overflow/" + name, [source](CheckRun& run) { track_overflow(run, source(run.seed)); }});
}

}  // namespace ulpgate
