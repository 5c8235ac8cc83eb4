#include <cmath>

#include "core/layout.h"
#include "core/parallel.h"
#include "core/text.h"
#include "tools/testing/testing.h"

namespace ulpgate::testing {
namespace {

TEST(Format, EncodesEveryPatternThatItDecodes) {
  for (const Format format : {Format::bf16, Format::fp16}) {
    for (std::uint64_t bits = 0; bits < 65536; ++bits) {
      const double value = decode(format, bits);
      ASSERT_EQ(encode(format, value),
                std::isnan(value) ? (format == Format::bf16 ? 0x7fc0U : 0x7e00U) : bits);
    }
  }
  EXPECT_EQ(encode(Format::fp32, -kNaN), 0x7fc00000U);
}

TEST(Format, HasExpectedLimits) {
  EXPECT_EQ(decode(Format::fp16, 0x7bff), 65504);
  EXPECT_EQ(decode(Format::fp16, 0x0001), 0x1p-24);
  EXPECT_EQ(decode(Format::bf16, 0x8001), -0x1p-133);
  EXPECT_EQ(get_max_finite(Format::fp16), 65504);
  EXPECT_EQ(get_ulp(Format::bf16, 1.5), 0x1p-7);
  EXPECT_EQ(get_ulp(Format::fp16, 0), 0x1p-24);
  EXPECT_EQ(truncate_to(Format::bf16, -1.999), -1.9921875);
}

TEST(Matrix, CanonicalizesNans) {
  const std::array<std::uint16_t, 3> bits = {0xffc1, 0x3f80, 0x7f81};
  const Matrix elements = canonicalize_nans(Matrix::view(Format::bf16, 1, 3, bits.data()));
  EXPECT_THAT(std::vector(elements.at<std::uint16_t>(0), elements.at<std::uint16_t>(1)),
              ::testing::ElementsAre(0x7fc0, 0x3f80, 0x7fc0));
}

TEST(Layout, MovesElements) {
  const Matrix x = make_row(Format::fp16, {1, 2, 3, 4});
  EXPECT_TRUE(has_same_bits(make_row(Format::fp16, {1, 2, 1, 2, 3, 4, 3, 4}), repeat_blocks(x, 2, 2)));
  EXPECT_TRUE(has_same_bits(make_row(Format::fp16, {2, 1, 4, 3}), swap_column_pairs(x, 1)));
  EXPECT_TRUE(has_same_bits(make_row(Format::fp16, {2, 0, 0, 4, 0, 0}), remap_key_range(x, {5, 7}, {6, 9})));
  const Matrix tall = Matrix::generate(
      Format::bf16, 75, 21, [](Index r, Index c) { return static_cast<double>((r * 21 + c) % 251); });
  EXPECT_TRUE(
      has_same_bits(Matrix::generate(Format::bf16, 21, 75, [&](Index r, Index c) { return tall.get(c, r); }),
                    transpose_matrix(tall)));
}

TEST(Parallel, PropagatesExceptions) {
  EXPECT_EQ(get_error_message([] {
              parallel_for_each(100, 1, [](Index i) {
                if (i == 63) fail("at {}", i);
              });
            }),
            "at 63");
}

TEST(Text, QuotesForTheShell) {
  EXPECT_EQ(quote_for_shell("a/b-c.json"), "a/b-c.json");
  EXPECT_EQ(quote_for_shell("it's $(here)"), "'it'\\''s $(here)'");
}

}  // namespace
}  // namespace ulpgate::testing
