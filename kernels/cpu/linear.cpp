// Chooses the first tier of a linear map.

#include "core/float_environment.h"
#include "kernels/cpu/linear_bf16.h"
#include "kernels/cpu/linear_tiers.h"

namespace ulpgate {
namespace {

constexpr Index kTokensAtOnce = 512;
// Encoding a row as digits takes about as long as multiplying it by this many others.
constexpr Index kMinIntegerRowCount = 12;

bool has_16_bit_tiers(Format format, const Matrix& weight) {
  return is_16_bit(format) && weight.format() == format && weight.cols() <= kernels::kMax16BitDepth;
}

}  // namespace

bool Kernels::takes_bf16_dot(Format format, const Matrix& weight) const {
  return path_ == Path::avx512_bf16 && format == Format::bf16 && has_16_bit_tiers(format, weight);
}

PackedGemv Kernels::prepare_weight(Format format, const Matrix& weight) const {
  return takes_bf16_dot(format, weight) ? kernels::prepare_weight_bf16(engine_, weight) : nullptr;
}

Matrix Kernels::linear(Format format, const Matrix& x, const Matrix& weight) const {
  if (x.cols() == 0) return Matrix::zeros(format, x.rows(), weight.rows());
  Matrix y(format, x.rows(), weight.rows());
  const DefaultFloatEnvironment environment;
  const auto choose_tier = [&](Index token_count) {
    if (x.format() != format || !has_16_bit_tiers(format, weight)) return kernels::linear_fp64;
    if (takes_bf16_dot(format, weight)) return kernels::linear_bf16;
    if (token_count < kMinIntegerRowCount) return kernels::linear_fp32;
    return engine_->simd.digits != nullptr && weight.rows() >= kMinIntegerRowCount ? kernels::linear_integer
                                                                                   : kernels::linear_fp64;
  };
  for_each_block({0, x.rows()}, kTokensAtOnce, [&](Range tokens) {
    choose_tier(tokens.size())(*engine_, x.slice_rows(tokens), weight, y.slice_rows(tokens));
  });
  return y;
}

}  // namespace ulpgate
