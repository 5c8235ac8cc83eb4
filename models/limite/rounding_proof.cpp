#include <cmath>

#include "conformance/interpreters/ideal.h"
#include "core/layout.h"
#include "core/operators/hard_calls.h"
#include "core/text.h"
#include "models/limite/limite.h"

// The roundings that are fixed by the model's code, not by its config: RoPE's tables and the softmax
// round to fp32 and then again, and the loss once, to fp32.
namespace ulpgate::limite {
namespace {

// The reference takes each distinct angle once. The kernels run the model's own stages, on all channels.
// Each pair's cosine or sine for both of its channels, with the sine's sign; the other channels do not turn.
Matrix spread_over_channels(const Matrix& pairs, Scalar op, Index head_size) {
  constexpr std::uint16_t kSignBit = 0x8000;
  const auto unturned = static_cast<std::uint16_t>(encode(pairs.format(), op == Scalar::cos ? 1 : 0));
  Matrix table(pairs.format(), pairs.rows(), head_size);
  for (Index r = 0; r < table.rows(); ++r) {
    for (Index channel = 0; channel < head_size; ++channel) {
      const std::uint16_t bits =
          channel < 2 * pairs.cols() ? *pairs.at<std::uint16_t>(r, channel / 2) : unturned;
      *table.at<std::uint16_t>(r, channel) = op == Scalar::sin && channel % 2 == 1 ? bits ^ kSignBit : bits;
    }
  }
  return table;
}

void check_rope(CheckRun& run, const Case& test_case, bool is_exhaustive) {
  constexpr Index kPublishedContext = 131072;
  const Model model = test_case.load_model();
  const Config config = read_config(test_case.checkpoint);
  const Index position_count =
      std::min(config.max_position_count, is_exhaustive ? Index{1} << 24 : kPublishedContext);
  const Matrix frequencies =
      evaluate_fixed(run.reference, make_rope_frequencies(config.rope_base, config.rope_pair_count));
  const Expr angles = rope_angles(literal("frequencies", frequencies));
  Index rounded_twice_differs = 0;
  for_each_block({0, position_count}, 4096, [&](Range rows) {
    run.progress("", static_cast<double>(rows.begin) / static_cast<double>(position_count));
    const Matrix angle = evaluate_fixed(run.reference, angles, rows);
    for (const Scalar op : {Scalar::cos, Scalar::sin}) {
      const Matrix twice = run.reference.cast(model.dtype, run.reference.apply(op, Format::fp32, angle));
      rounded_twice_differs += count_differences(twice, run.get_fastest().apply(op, model.dtype, angle));
      const Matrix expected = spread_over_channels(twice, op, config.head_size);
      const Stage& stage = model.get_stage(op == Scalar::cos ? "rope.cos" : "rope.sin");
      for (const auto& backend : run.use_all_backends()) {
        std::optional<Mismatch> mismatch = find_first_mismatch(
            stage.name, expected,
            evaluate_fixed(*backend, inline_stages(model, stage.formula, select_all_stages), rows));
        if (mismatch) mismatch->index[0] += rows.begin;
        run.record(mismatch, expected.size(), backend.get());
      }
    }
  });
  run.add_count("positions", position_count);
  run.add_count("entries that one rounding would change", rounded_twice_differs);
  run.result.summary = format_text(
      "RoPE's tables are right at all {} positions; rounding once, not through fp32, would change {} of {} "
      "entries",
      position_count, rounded_twice_differs, 2 * position_count * config.rope_pair_count);
}

// The softmax of (x, 0) is (sigmoid(x), sigmoid(-x)), which gives an independent value for every x.
void check_softmax(CheckRun& run, const Case& test_case) {
  const Rounding b{test_case.load_model().get_stage("layers.0.attn.probs").format()};
  const Matrix all = enumerate_values(b.format).reshaped(65536, 1);
  const Matrix finite = Matrix::generate(b.format, all.rows(), 1, [&](Index r, Index) {
    return std::isfinite(all.get(r, 0)) ? all.get(r, 0) : 0;
  });
  const Expr x = token_rows("x", finite);
  const Matrix twice = evaluate_fixed(run.reference, b(to_fp32(sigmoid(x))), {0, all.rows()});
  run.expect_values("softmax", slice(b(softmax(concat({x, zeros(b.format, x->shape)}, 1))), 1, {0, 1}),
                    twice);

  // About one probability in 130,000 lands on a tie in fp32, and then rounds the other way.
  constexpr Index kRows = 1 << 17;
  constexpr Index kKeys = 16;
  Random random(run.seed, "softmax");
  const Matrix scores = generate_matrix(Pattern::normal, b.format, kRows, kKeys, random);
  const Matrix wide = Ideal().operators().softmax(b.format, scores, Attention::unordered(kRows, kKeys));
  const Matrix through_fp32 = run.get_fastest().cast(b.format, run.get_fastest().cast(Format::fp32, wide));
  Index decisive = 0;
  for_each_difference(through_fp32, run.get_fastest().cast(b.format, wide), [&](Index r, Index) {
    ++decisive;
    run.expect_values("softmax", b(softmax(token_rows("scores", scores.slice_rows({r, r + 1})))),
                      through_fp32.slice_rows({r, r + 1}));
  });
  run.expect(decisive > 0, "no input tells two roundings from one");
  run.add_count("probabilities searched", scores.size());
  run.add_count("probabilities that one rounding would change", decisive);
}

void check_loss(CheckRun& run, const Case& test_case) {
  const Model model = test_case.load_model();
  const auto expect = [&](const Matrix& row, double expected) {
    const Expr formula =
        model.get_stage("loss").formula.with_arg(0, token_rows("logits", stack_rows(std::array{row, row})));
    run.record(find_first_mismatch("loss", Matrix::scalar(Format::fp32, expected),
                                   run.compare_formula("loss", formula, 2)),
               1, nullptr);
  };
  // The target is token 0. Equal logits give ln V; 2^24 + 1 is a tie, which the logarithm's tiny part breaks.
  expect(Matrix::zeros(Format::fp32, 1, model.vocabulary_size),
         static_cast<float>(std::log(static_cast<double>(model.vocabulary_size))));
  expect(Matrix::of(Format::fp32, std::array{-1.0, 0x1p24}), 0x1p24 + 2);
  expect(Matrix::of(Format::fp32, std::array{-1.0, 1000.0}), 1001);
}

}  // namespace

void add_fixed_roundings_proof(Checks& checks, const CaseSource& source, bool is_exhaustive) {
  checks.push_back({"proof/rope", [=](CheckRun& run) { check_rope(run, source(run.seed), is_exhaustive); }});
  checks.push_back({"proof/softmax", [=](CheckRun& run) { check_softmax(run, source(run.seed)); }});
  checks.push_back({"proof/loss", [=](CheckRun& run) { check_loss(run, source(run.seed)); }});
}

}  // namespace ulpgate::limite
