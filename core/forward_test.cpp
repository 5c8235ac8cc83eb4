#include "core/forward.h"

#include "tools/testing/testing.h"
#include "ulpgate/backends.h"

namespace ulpgate::testing {
namespace {

TEST(Forward, RunsAgainIfTheLossIsUndecided) {
  // Each row's loss is the tie 2^24 + 1 plus almost nothing, which fp64 cannot see.
  Model model{"test", Format::bf16, 2};
  const Matrix logits =
      Matrix::generate(Format::fp32, 200, 2, [](Index, Index c) { return c == 0 ? -1.0 : 0x1p24; });
  model.add_stage(kNoLayer, "loss", loss(model.add_stage(kNoLayer, "logits", token_rows("logits", logits))));
  const Kernels kernels;
  const Tensors trace = run_to_tensors(model, std::vector<Index>(200), kernels, {.chunk = 7});
  EXPECT_EQ(trace.at("loss").read().get(0, 0), 0x1p24 + 2);
  EXPECT_EQ(kernels.get_entry_count(Tier::loss_mpfr), 1);
}

TEST(Forward, RejectsInvalidTokens) {
  Model model{"test", Format::bf16, 61};
  model.add_stage(kNoLayer, "ids", to_fp32(token_ids()));
  EXPECT_THAT(get_error_message([&] { run_to_tensors(model, {}, Kernels()); }), HasSubstr("empty"));
  EXPECT_THAT(get_error_message([&] { run_to_tensors(model, std::vector<Index>{61}, Kernels()); }),
              HasSubstr("outside the vocabulary"));
}

}  // namespace
}  // namespace ulpgate::testing
