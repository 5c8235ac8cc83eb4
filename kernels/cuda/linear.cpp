// Linear maps, and sums as products with ones.

#include "core/error.h"
#include "kernels/cuda/engine.h"

namespace ulpgate {
namespace cuda {
namespace {

// Encoding and reading the digits of a row takes about as long as multiplying it by this many others.
constexpr Index kMinDigitRowCount = 12;
constexpr Index kMaxLevelElements = 1 << 24;

Index pad(Index count) { return ceil_div(count, kDigitAlignment) * kDigitAlignment; }

struct EncodedRows {
  EncodedRows(const Engine& engine, const Matrix& x, bool is_weight)
      : summaries(engine.allocate(Format::fp64, pad(x.rows()), kSummaryWidth)),
        digits(engine.allocate(Format::boolean, pad(x.rows()), kDigitCount * pad(x.cols()))) {
    engine.stream->launch(
        EncodeDigits{to_view(x), to_view(summaries), digits.at(0), pad(x.cols()), is_weight}, digits.rows(),
        choose_team_size(digits.rows(), x.cols() / 2));
  }

  Matrix summaries;
  Matrix digits;  // one byte each
};

void multiply_by_digits(const Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y) {
  const Index depth = pad(x.cols());
  const EncodedRows columns(engine, weight, true);
  const Index padded_cols = columns.digits.rows();
  for_each_block({0, x.rows()}, pad(std::max<Index>(1, kMaxLevelElements / padded_cols)), [&](Range block) {
    const EncodedRows rows(engine, x.slice_rows(block), false);
    const Matrix levels = engine.allocate(Format::fp32, kLevelCount * block.size(), padded_cols);  // as int32
    // The weight's digits are reversed, so each level is one product over adjacent runs of both.
    for (Index level = 0; level < kLevelCount; ++level) {
      const Range x_digits = Range{level - kDigitCount + 1, level + 1}.within({0, kDigitCount});
      engine.stream->multiply({columns.digits.at(0, (kDigitCount - 1 - level + x_digits.begin) * depth),
                               rows.digits.at(0, x_digits.begin * depth), levels.at(level * block.size()),
                               padded_cols, block.size(), x_digits.size() * depth, kDigitCount * depth});
    }
    const LinearDots dots{to_view(x.slice_rows(block)), to_view(weight), to_view(y.slice_rows(block))};
    const Matrix list = engine.allocate_list(block.size() * y.cols());
    engine.stream->launch(RoundLevels{levels.at(0), padded_cols, to_view(rows.summaries),
                                      to_view(columns.summaries), dots.y, to_list(list)},
                          block.size() * y.cols());
    const Index share_count = std::min<Index>(ceil_div(block.size() * y.cols(), 16), 8192);
    engine.stream->launch(ListedDots{dots, to_list(list), share_count}, share_count,
                          choose_team_size(share_count, depth / Packet::kLength));
  });
}

}  // namespace
}  // namespace cuda

Matrix Cuda::linear(Format format, const Matrix& x, const Matrix& weight) const {
  if (x.cols() > cuda::ExactSum::kMaxTermCount)
    fail("cuda: a sum has {} terms; expected at most {}", x.cols(), cuda::ExactSum::kMaxTermCount);
  const Matrix rows = engine_->to_device(x);
  const Matrix columns = engine_->to_device(weight);
  const Matrix y = engine_->allocate(format, x.rows(), weight.rows());
  if (x.cols() == 0) {
    y.fill_zero();
  } else if (is_16_bit(format) && std::min(y.rows(), y.cols()) >= cuda::kMinDigitRowCount &&
             x.cols() <= cuda::kMaxDigitDepth) {
    cuda::multiply_by_digits(*engine_, rows, columns, y);
  } else {
    engine_->stream->launch(cuda::LinearDots{cuda::to_view(rows), cuda::to_view(columns), cuda::to_view(y)},
                            y.size(), cuda::choose_team_size(y.size(), x.cols() / cuda::Packet::kLength));
  }
  return cuda::deliver(y, std::array{x, weight});
}

Matrix Cuda::sum(Format format, const Matrix& x, Index group) const {
  return linear(format, x.reshaped(x.size() / group, group), Matrix::of(x.format(), std::vector(group, 1.0)))
      .reshaped(x.rows(), x.cols() / group);
}

}  // namespace ulpgate
